"""One run of a job on this worker, from its claim to its commit."""

from .attempt import Attempt, Workshop

__all__ = ["Attempt", "Workshop"]
