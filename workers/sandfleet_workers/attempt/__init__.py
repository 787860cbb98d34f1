"""One run of a job or a sandbox on this worker, from its claim to its commit."""

from .attempt import Attempt, Orders
from .job import JobAttempt
from .sandbox import SandboxAttempt
from .workshop import Workshop, open_workshop

__all__ = ["Attempt", "JobAttempt", "Orders", "SandboxAttempt", "Workshop", "open_workshop"]
