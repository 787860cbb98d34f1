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
    from .async_client import AsyncClient
    from .async_sandboxes import AsyncSandbox, Starting
    from .client import Client
    from .jobs import AsyncJob, Job
    from .keywords import BuildOptions, ImportOptions, JobFields, JobOptions, SandboxOptions, TenantOptions
    from .models.audit import AuditHead
    from .models.batches import BatchEntry, BatchStatus, Receipt, Refusal
    from .models.fleet import FleetStatus, NewToken, Pruned, TenantStatus, TokenStatus, WorkerStatus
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
    from .models.spec import JobSpec
    from .models.templates import TemplateDetails, TemplateVersion, Warmth
    from .models.webhooks import WebhookEvent, verify_webhook
    from .processes import AsyncProcess, Process
    from .sandboxes import Sandbox
    from .transfer.inputs import check_job
    from .transfer.shared_inputs import SharedInputs
    from .transport.forward import Forward

__version__ = "0.1.0"
__all__ = [
    "Artifact",
    "AsyncClient",
    "AsyncJob",
    "AsyncProcess",
    "AsyncSandbox",
    "AuditHead",
    "BatchEntry",
    "BatchStatus",
    "BuildOptions",
    "Client",
    "Closed",
    "Conflict",
    "EndedAttempt",
    "ExecResult",
    "FileStatus",
    "FleetStatus",
    "Forbidden",
    "Forward",
    "HostError",
    "ImportOptions",
    "InvalidRequest",
    "InvalidWebhook",
    "Job",
    "JobFields",
    "JobOptions",
    "JobSpec",
    "JobStatus",
    "LogChunk",
    "NetworkDecision",
    "NetworkReport",
    "NewToken",
    "NotFound",
    "Package",
    "Pending",
    "Process",
    "ProcessStatus",
    "Pruned",
    "QuotaExceeded",
    "RateLimited",
    "Receipt",
    "Refusal",
    "Result",
    "Sandbox",
    "SandboxOptions",
    "SandboxRollback",
    "SandboxStatus",
    "SandfleetError",
    "Secret",
    "SharedInputs",
    "SkippedArtifact",
    "Snapshot",
    "Starting",
    "TemplateDetails",
    "TemplateVersion",
    "TenantOptions",
    "TenantStatus",
    "TokenStatus",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "Undelivered",
    "WaitTimeout",
    "Warmth",
    "WebhookEvent",
    "WorkerStatus",
    "check_job",
    "verify_webhook",
]

# The other names load on first use, so that the command line starts sooner.
_LAZY = {
    "async_client": "AsyncClient",
    "async_sandboxes": "AsyncSandbox Starting",
    "client": "Client",
    "jobs": "AsyncJob Job",
    "keywords": "BuildOptions ImportOptions JobFields JobOptions SandboxOptions TenantOptions",
    "models.audit": "AuditHead",
    "models.batches": "BatchEntry BatchStatus Receipt Refusal",
    "models.fleet": "FleetStatus NewToken Pruned TenantStatus TokenStatus WorkerStatus",
    "models.processes": "ExecResult FileStatus ProcessStatus",
    "models.results": "Artifact EndedAttempt JobStatus LogChunk NetworkDecision NetworkReport Package Result "
    "SkippedArtifact",
    "models.sandboxes": "SandboxRollback SandboxStatus Snapshot",
    "models.secrets": "Closed Secret",
    "models.spec": "JobSpec",
    "models.templates": "TemplateDetails TemplateVersion Warmth",
    "models.webhooks": "WebhookEvent verify_webhook",
    "processes": "AsyncProcess Process",
    "sandboxes": "Sandbox",
    "transfer.inputs": "check_job",
    "transfer.shared_inputs": "SharedInputs",
    "transport.forward": "Forward",
}

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        for module, names in _LAZY.items():
            if name in names.split():
                return globals().setdefault(
                    name, getattr(_importlib.import_module(f".{module}", __name__), name)
                )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
