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


def _broken(why: str) -> SandfleetError:
    return SandfleetError(f"the audit trail is broken: {why}")


class ChainVerifier:
    """Takes a trail one line at a time. With `head`, the lines must cover all of the trail up to it."""

    def __init__(self, head: AuditHead | None = None) -> None:
        self._head, self._reached_head = head, head is None or head.seq < head.first
        self._lines, self._first, self._seq, self._hash = 0, 0, 0, GENESIS

    def add(self, line: str | bytes) -> None:
        self._lines += 1
        if not line.strip():
            return
        try:
            event = json.loads(line)
            intact = event["hash"] == digest(event)
            follows = (event["seq"], event["prev"]) == (self._seq + 1, self._hash)
            self._seq, self._hash = int(event["seq"]), event["hash"]
        except (ValueError, LookupError, TypeError):
            raise _broken(f"line {self._lines} is not an event") from None
        if not intact:
            raise _broken(f"event {self._seq} does not match its hash")
        if self._first and not follows:
            raise _broken(f"event {self._seq} does not follow the one before")
        self._first = self._first or self._seq
        if self._head and (self._seq, self._hash) == (self._head.seq, self._head.hash):
            self._reached_head = True

    def finish(self) -> AuditHead:
        """Return where the lines begin and end."""
        if self._head and self._first > self._head.first:
            raise _broken(f"the events before {self._first} are missing")
        if self._head and not self._reached_head:
            raise _broken(f"it does not lead to its head, event {self._head.seq}")
        return AuditHead(first=self._first or 1, seq=self._seq, hash=self._hash)


def verify(lines: Iterable[str | bytes], head: AuditHead | None = None) -> AuditHead:
    chain = ChainVerifier(head)
    for line in lines:
        chain.add(line)
    return chain.finish()
