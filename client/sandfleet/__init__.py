"""Run untrusted code in microVMs, through a queue.

with Client() as fleet:
    print(fleet.run(["python3", "-c", "print(6 * 7)"]).stdout)
"""

import importlib as _importlib
import typing as _typing

from ._errors import (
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
    from ._async_client import AsyncClient, AsyncJob
    from ._async_sandbox import AsyncProcess, AsyncSandbox
    from ._batch_models import BatchStatus
    from ._client import Client, Job
    from ._forward import Forward
    from ._results import (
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
    from ._sandbox import Process, Sandbox
    from ._sandbox_models import SandboxRollback, SandboxStatus, Snapshot
    from ._secrets import Closed, Secret
    from ._space import Pruned
    from ._traffic_models import ExecResult, FileStatus, ProcessStatus
    from ._webhooks import WebhookEvent, verify_webhook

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
    *("_results", "_batch_models", "_webhooks", "_secrets", "_sandbox_models", "_traffic_models"),
    *("_space", "_forward", "_sandbox", "_client", "_async_sandbox", "_async_client"),
)

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        for module in _MODULES if name in __all__ else ():
            if found := getattr(_importlib.import_module(f".{module}", __name__), name, None):
                return globals().setdefault(name, found)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
