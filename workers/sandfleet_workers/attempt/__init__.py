"""One run of a job or a sandbox on this worker, from its claim to its commit."""

from ..sandbox.runner import SandboxAttempt
from .builds.runner import BuildAttempt
from .jobs.runner import JobAttempt
from .lifecycle import Attempt, AttemptSignals
from .workshop import Workshop, open_workshop

__all__ = [
    "Attempt",
    "AttemptSignals",
    "BuildAttempt",
    "JobAttempt",
    "SandboxAttempt",
    "Workshop",
    "open_workshop",
]
