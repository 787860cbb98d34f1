"""One run of a job or a sandbox on this worker, from its claim to its commit."""

from .attempt import Attempt, Orders, Workshop
from .job import JobAttempt
from .sandbox import SandboxAttempt

__all__ = ["Attempt", "JobAttempt", "Orders", "SandboxAttempt", "Workshop"]
