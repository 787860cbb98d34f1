"""Failures that are the job's own. Their messages are fit for users."""


class GuestLost(Exception):
    """The guest panicked, rebooted, powered off, went silent or broke the protocol under a healthy VMM."""


class GuestError(Exception):
    """The guest refused one request, and goes on serving others."""


def violation(cause: object) -> GuestLost:
    return GuestLost(f"the guest broke the protocol: {cause}")


def printable(text: str, limit: int = 1000) -> str:
    """Make a guest's text safe for a log or a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])[:limit]
