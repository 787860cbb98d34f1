"""What an attempt adds to the audit trail. Each event is in a file until the ledger has it."""

import asyncio
import fcntl
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from sandfleet_store.ledger.accounts.audit import Audit
from sandfleet_store.ledger.leases.attempts import Claim
from sandfleet_store.runtime.retries import repeat_forever, retry_while_unavailable

_BATCH_FOR = 0.05
_AT_ONCE = 200
_SWEEP_EVERY = 10.0


class AuditBuffer:
    def __init__(self, claim: Claim[Any], ledger: Audit, folder: Path) -> None:
        self._claim, self._audit, self._path = claim, ledger, folder / f"{claim.tenant}.{claim.token}"
        self._file: BinaryIO | None = None  # locked, which tells `send_unsent_events` that it is in use
        self._events: list[dict[str, Any]] = []
        self._noted = asyncio.Event()

    def note(self, event: str, /, **fields: Any) -> None:
        entry = {"event": event, "subject": self._claim.job, "attempt": self._claim.attempt, **fields}
        self._events.append(entry)
        self._noted.set()
        self._write(entry)

    def _write(self, line: dict[str, Any] | int) -> None:
        """A line is an event, or how many of the oldest have been sent."""
        with suppress(OSError):  # on a full disk, events are still sent from memory
            if not self._file:
                self._path.parent.mkdir(exist_ok=True)
                self._file = self._path.open("ab", buffering=0)
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._file.write(json.dumps(line).encode() + b"\n")

    async def ship(self) -> None:
        """Until cancelled."""
        while True:
            await self._noted.wait()
            await asyncio.sleep(_BATCH_FOR)
            self._noted.clear()
            await self._send()

    async def flush(self) -> None:
        """Once, after `ship`. If it is cancelled, the rest is left to `send_unsent_events`."""
        try:
            await self._send()
            self._path.unlink(missing_ok=True)
        finally:
            if self._file:
                self._file.close()
                self._file = None

    async def _send(self) -> None:
        while batch := self._events[:_AT_ONCE]:
            await retry_while_unavailable(
                "the audit trail", lambda: self._audit.note_all(self._claim.tenant, batch)
            )
            del self._events[: len(batch)]
            self._write(len(batch))


async def send_unsent_events(ledger: Audit, folder: Path) -> None:
    """Until cancelled, send the events of attempts that ended without Redis, or with their worker."""

    async def sweep() -> None:
        for path in list(folder.glob("*")):
            with suppress(BlockingIOError, FileNotFoundError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                events, tenant = _unsent(file), path.name.rpartition(".")[0]
                for start in range(0, len(events), _AT_ONCE):
                    await ledger.note_all(tenant, events[start : start + _AT_ONCE])
                path.unlink()
        await asyncio.sleep(_SWEEP_EVERY)

    await repeat_forever("sending audit events", sweep, longest_pause=_SWEEP_EVERY)


def _unsent(file: BinaryIO) -> list[dict[str, Any]]:
    events: list[dict[str, Any]] = []
    for text in file:
        with suppress(ValueError):  # a line that a power cut or a full disk has cut short
            if isinstance(line := json.loads(text), int):
                del events[:line]
            else:
                events.append(line | {"late": True})
    return events
