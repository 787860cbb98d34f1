"""The hash chain of the audit trail. Anybody with an export can check it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import Field

from ..errors import SandfleetError
from .results import ResponseModel

GENESIS = "0" * 64


class AuditHead(ResponseModel):
    """Kept apart from the events, so that a trail which was cut or rewritten does not end in it."""

    first: int = Field(1, description="The oldest event that retention has left")
    seq: int = 0
    hash: str = GENESIS


def canonical(event: Mapping[str, Any]) -> bytes:
    return json.dumps(event, sort_keys=True, separators=(",", ":")).encode()


def digest(event: Mapping[str, Any]) -> str:
    return hashlib.sha256(canonical({name: event[name] for name in event if name != "hash"})).hexdigest()


def verify(lines: Iterable[str | bytes], head: AuditHead | None = None) -> AuditHead:
    """Return where the lines begin and end. With `head`, they must cover all of the trail up to it."""
    first, seq, last, seen = 0, 0, GENESIS, head is None or head.seq < head.first
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            event = json.loads(line)
            sound, follows = event["hash"] == digest(event), (event["seq"], event["prev"]) == (seq + 1, last)
            seq, last = int(event["seq"]), event["hash"]
        except (ValueError, LookupError, TypeError):
            raise SandfleetError(f"the audit trail is broken: line {number} is not an event") from None
        if not sound:
            raise SandfleetError(f"the audit trail is broken: event {seq} does not match its hash")
        if first and not follows:
            raise SandfleetError(f"the audit trail is broken: event {seq} does not follow the one before")
        first = first or seq
        seen = seen or bool(head and (seq, last) == (head.seq, head.hash))
    if head and first > head.first:
        raise SandfleetError(f"the audit trail is broken: the events before {first} are missing")
    if head and not seen:
        raise SandfleetError(f"the audit trail is broken: it does not lead to its head, event {head.seq}")
    return AuditHead(first=first or 1, seq=seq, hash=last)
