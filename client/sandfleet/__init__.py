"""Run untrusted code in microVMs, through a queue.

with Client() as fleet:
    print(fleet.run(["python3", "-c", "print(6 * 7)"]).stdout)
"""

import importlib as _importlib
import typing as _typing

from .errors import (
    Conflict,
    Forbidden,
    HostError,
    InvalidRequest,
    InvalidWebhook,
    NotFound,
    Pending,
    QuotaExceeded,
    RateLimited,
    SandfleetError,
    TooLarge,
    Unauthorized,
    Unavailable,
    Undelivered,
    WaitTimeout,
)

if _typing.TYPE_CHECKING:
    from .async_client import AsyncClient, AsyncJob
    from .async_sandboxes import AsyncProcess, AsyncSandbox
    from .client import Client, Job
    from .models.batches import BatchStatus
    from .models.processes import ExecResult, FileStatus, ProcessStatus
    from .models.results import (
        Artifact,
        EndedAttempt,
        JobStatus,
        LogChunk,
        NetworkDecision,
        NetworkReport,
        Package,
        Result,
        SkippedArtifact,
    )
    from .models.sandboxes import SandboxRollback, SandboxStatus, Snapshot
    from .models.secrets import Closed, Secret
    from .models.space import Pruned
    from .models.webhooks import WebhookEvent, verify_webhook
    from .sandboxes import Process, Sandbox
    from .transport.forward import Forward

__version__ = "0.1.0"
__all__ = [
    "Artifact",
    "AsyncClient",
    "AsyncJob",
    "AsyncProcess",
    "AsyncSandbox",
    "BatchStatus",
    "Client",
    "Closed",
    "Conflict",
    "EndedAttempt",
    "ExecResult",
    "FileStatus",
    "Forbidden",
    "Forward",
    "HostError",
    "InvalidRequest",
    "InvalidWebhook",
    "Job",
    "JobStatus",
    "LogChunk",
    "NetworkDecision",
    "NetworkReport",
    "NotFound",
    "Package",
    "Pending",
    "Process",
    "ProcessStatus",
    "Pruned",
    "QuotaExceeded",
    "RateLimited",
    "Result",
    "Sandbox",
    "SandboxRollback",
    "SandboxStatus",
    "SandfleetError",
    "Secret",
    "SkippedArtifact",
    "Snapshot",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "Undelivered",
    "WaitTimeout",
    "WebhookEvent",
    "verify_webhook",
]

# Where the other names are, cheapest first. They load on first use, so the command line starts sooner.
_MODULES = (
    *("models.results", "models.batches", "models.webhooks", "models.secrets", "models.sandboxes"),
    *("models.processes", "models.space", "transport.forward", "sandboxes", "client"),
    *("async_sandboxes", "async_client"),
)

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        for module in _MODULES if name in __all__ else ():
            if found := getattr(_importlib.import_module(f".{module}", __name__), name, None):
                return globals().setdefault(name, found)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
