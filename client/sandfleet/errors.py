"""Errors of the SDK. The server sends each as a problem document whose `code` names the class."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

_NAMED = 10


class SandfleetError(Exception):
    """The base of every error that Sandfleet raises.

    `retryable` says whether the same call is safe to repeat and may then succeed.
    `retry_after` is the server's advice in seconds, where it gave any.
    `subcode` tells a few causes apart from the rest of their class: `no_template`, `no_user` and `disk_full`.
    """

    code: ClassVar[str] = "error"
    status: ClassVar[int] = 500
    retryable: bool = False
    subcode: str | None = None

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after

    def with_subcode(self, subcode: str | None) -> Self:
        """Set its `subcode`, and return it."""
        self.subcode = subcode
        return self


class InvalidRequest(SandfleetError):
    """A job, an argument or a setting is wrong. Nothing was stored or run."""

    code = "invalid"
    status = 422


class Unauthorized(SandfleetError):
    """The token is missing, unknown, expired or revoked."""

    code = "unauthorized"
    status = 401


class Forbidden(SandfleetError):
    """The token's roles or its tenant's rules do not allow this."""

    code = "forbidden"
    status = 403


class NotFound(SandfleetError):
    """No such object exists for this tenant."""

    code = "not_found"
    status = 404


class Conflict(SandfleetError):
    """The request contradicts what is stored, such as an idempotency key used for other content."""

    code = "conflict"
    status = 409


class TooLarge(SandfleetError):
    """A body or an upload is past the server's limit, or the tenant is past a quota that no wait frees."""

    code = "too_large"
    status = 413


class QuotaExceeded(SandfleetError):
    """The tenant's queue is full. The job was not accepted."""

    code = "quota_exceeded"
    status = 429
    retryable = True


class Unavailable(SandfleetError):
    """The server, its Redis or its object store cannot be reached."""

    code = "unavailable"
    status = 503
    retryable = True


class RateLimited(Unavailable):
    """The tenant makes too many requests, or has too many calls open. The SDK waits and asks again."""

    code = "rate_limited"
    status = 429


class HostError(SandfleetError):
    """A host cannot do what was asked: a system package is missing, a disk is full, a build failed."""

    code = "host"
    status = 507


class Undelivered(SandfleetError):
    """Something that was asked for did not arrive. A download raises it after writing all the rest.

    `undelivered` has a sentence for each such thing, and `written` the artifacts that did arrive.
    """

    code = "undelivered"

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message, retry_after=retry_after)
        self.undelivered = [message]
        self.written: list[Path] = []

    @classmethod
    def of(cls, undelivered: Sequence[str], written: Sequence[Path] = ()) -> Self:
        """One error for them all, whose message has the first few."""
        more = [f"and {len(undelivered) - _NAMED:,} more"] if len(undelivered) > _NAMED else []
        error = cls("; ".join([*undelivered[:_NAMED], *more]))
        error.undelivered, error.written = list(undelivered), list(written)
        return error


class InvalidWebhook(SandfleetError):
    """A request is not a webhook that the fleet has just signed. Answer it with `status`."""

    code = "invalid_webhook"
    status = 400


class WaitTimeout(SandfleetError, TimeoutError):
    """A wait ran out. The job goes on."""

    code = "wait_timeout"
    retryable = True


class Pending(SandfleetError):
    """What was asked is under way, such as a sandbox that waits for room. Ask again: the SDK does."""

    code = "pending"
    status = 503
    retryable = True


BY_CODE = {error.code: error for error in SandfleetError.__subclasses__()} | {RateLimited.code: RateLimited}
