"""Sign and verify the POST that reports a job's end or a sandbox's change of state (Standard Webhooks)."""

import base64
import hmac
import re
import time
from collections.abc import Mapping, Sequence
from datetime import datetime

from pydantic import Field, ValidationError

from ...errors import InvalidRequest, InvalidWebhook
from ..results import JobStatus, ResponseModel
from ..sandboxes import SandboxStatus
from ..spec.validation import describe

SECRET_PREFIX = "whsec_"
_HEADERS = ("webhook-id", "webhook-timestamp", "webhook-signature")


class WebhookBody(ResponseModel):
    type: str = Field(description="`job.` and the final state, such as `job.succeeded`")
    timestamp: datetime = Field(description="When the job ended")
    data: JobStatus


class SandboxWebhookBody(ResponseModel):
    type: str = Field(description="`sandbox.` and the new state, such as `sandbox.frozen`")
    timestamp: datetime = Field(description="When it came into that state")
    data: SandboxStatus


class WebhookEvent(ResponseModel):
    """A webhook whose signature is sound. It may arrive again, with the same `id`."""

    id: str
    type: str = Field(description="`job.` or `sandbox.` and the state, such as `job.succeeded`")
    timestamp: datetime
    data: JobStatus | SandboxStatus


class _Kind(ResponseModel):
    type: str


def signature(key: bytes, id: str, sent: int, body: bytes) -> str:
    signed = f"{id}.{sent}.".encode(errors="replace") + body
    return "v1," + base64.b64encode(hmac.digest(key, signed, "sha256")).decode()


def verify_webhook(
    body: bytes, headers: Mapping[str, str], secret: str | Sequence[str], *, tolerance: float = 300.0
) -> WebhookEvent:
    """Return the event of a request that the fleet signed, and raise `InvalidWebhook` for any other.

    `body` is the bytes as they arrived. `secret` is what `sandfleet tenant webhook-secret` prints, or
    several where one receiver serves several tenants. The request must have been signed within `tolerance`
    seconds of now, which keeps a recorded one from being replayed later.
    """
    keys = [_key(each) for each in ([secret] if isinstance(secret, str) else secret)]
    if not keys:
        raise InvalidRequest("verifying a webhook needs a secret")
    if not isinstance(body, bytes | bytearray | memoryview):
        raise InvalidRequest("pass a webhook's body as the bytes that arrived, since those are signed")
    given = {name.lower(): value for name, value in headers.items()}
    if missing := [name for name in _HEADERS if not given.get(name)]:
        raise InvalidWebhook(f"the request has no header {missing[0]}")
    id, sent, signatures = (given[name] for name in _HEADERS)
    if not re.fullmatch(r"[0-9]{1,12}", sent):
        raise InvalidWebhook("the header webhook-timestamp is not a time in whole seconds")
    expected = [signature(key, id, int(sent), bytes(body)).encode() for key in keys]
    offered = signatures.encode(errors="replace").split()
    if not any(hmac.compare_digest(ours, theirs) for ours in expected for theirs in offered):
        raise InvalidWebhook("no signature matches: the secret is another tenant's, or the body was changed")
    if not abs(age := time.time() - int(sent)) <= tolerance:
        when = f"{age:.0f} s ago" if age > 0 else f"{-age:.0f} s from now"
        raise InvalidWebhook(f"the request was signed {when}: it is a replay, or a clock is wrong")
    try:
        of_sandbox = _Kind.model_validate_json(bytes(body)).type.startswith("sandbox.")
        kind = SandboxWebhookBody if of_sandbox else WebhookBody
        return WebhookEvent(id=id, **dict(kind.model_validate_json(bytes(body))))
    except ValidationError as error:
        raise InvalidWebhook(
            f"the body is signed, but reports no job or sandbox: {describe(error.errors())}"
        ) from None


def _key(secret: str) -> bytes:
    encoded = secret.strip().removeprefix(SECRET_PREFIX).rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if not key:
        raise InvalidRequest(
            "this is not a webhook secret; `sandfleet tenant webhook-secret NAME` prints one"
        )
    return key
