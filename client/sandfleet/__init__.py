"""Run untrusted code in microVMs, through a queue.

with Client() as fleet:
    print(fleet.run(["python3", "-c", "print(6 * 7)"]).stdout)
"""

from ._async_client import AsyncClient, AsyncJob
from ._client import Client, Job
from ._errors import (
    Conflict,
    Forbidden,
    HostError,
    InvalidRequest,
    NotFound,
    QuotaExceeded,
    SandfleetError,
    TooLarge,
    Unauthorized,
    Unavailable,
    WaitTimeout,
)
from ._results import Artifact, EndedAttempt, JobStatus, LogChunk, Result, SkippedArtifact

__version__ = "0.1.0"
__all__ = [
    "Artifact",
    "AsyncClient",
    "AsyncJob",
    "Client",
    "Conflict",
    "EndedAttempt",
    "Forbidden",
    "HostError",
    "InvalidRequest",
    "Job",
    "JobStatus",
    "LogChunk",
    "NotFound",
    "QuotaExceeded",
    "Result",
    "SandfleetError",
    "SkippedArtifact",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "WaitTimeout",
]
