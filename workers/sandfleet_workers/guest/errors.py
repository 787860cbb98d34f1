"""Failures that are the job's own. Their messages are fit for users."""


class GuestLost(Exception):
    """The guest panicked, rebooted, powered off, went silent or broke the protocol under a healthy VMM."""


class GuestError(Exception):
    """The guest refused one request, and goes on serving others."""

    @property
    def subcode(self) -> str | None:
        """As a `SandfleetError`'s. An agent gives only words, and those in snapshots can never give more."""
        if str(self).endswith(": No space left on device"):
            return "disk_full"
        is_account = ": the image has no " in str(self) and str(self).endswith("that it has, or a number")
        return "no_user" if is_account else None


def violation(cause: object) -> GuestLost:
    return GuestLost(f"the guest broke the protocol: {cause}")


def printable(text: str, limit: int = 1000) -> str:
    """Make a guest's text safe for a log or a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])[:limit]
