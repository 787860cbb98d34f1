"""One run of a job or a sandbox on this worker, from its claim to its commit."""

from .attempt import Attempt, Orders
from .build import BuildAttempt
from .job import JobAttempt
from .sandbox import SandboxAttempt
from .workshop import Workshop, open_workshop

__all__ = ["Attempt", "BuildAttempt", "JobAttempt", "Orders", "SandboxAttempt", "Workshop", "open_workshop"]
