"""An attempt's output: spooled here, so that no outage holds the guest up, and shipped from the spool."""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import SpooledTemporaryFile

from sandfleet.models.results import PAST_THE_LOG_LIMIT
from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.units import MIB
from sandfleet_store.ledger.leases.attempts import Attempts, Claim
from sandfleet_store.log_format import NOTICE, SEGMENT, STDERR, STDOUT, frames, segment_key
from sandfleet_store.objects import ObjectStore
from sandfleet_store.runtime.retries import retry_while_unavailable

from ...masking import Maskers, Masks
from ..host_state import OutputState

TAIL = 4096
# Output gathers for this long before it goes to Redis. A job that ends sooner never writes there.
_GATHER = 0.04


class JobOutput:
    def __init__(
        self, claim: Claim[JobSpec], store: ObjectStore, ledger: Attempts, spool: Path, limit: int
    ) -> None:
        self._claim, self._store, self._ledger, self._limit = claim, store, ledger, limit
        self._spool = SpooledTemporaryFile(SEGMENT, dir=str(spool))  # noqa: SIM115
        self._sizes = {STDOUT: 0, STDERR: 0}
        self._tails = {STDOUT: b"", STDERR: b""}
        self._truncated = False
        self._maskers = Maskers(Masks())
        self._known = not claim.log_size  # the sizes and tails, which a suspended job has in its snapshot
        self._grown = asyncio.Event()
        # After a suspension the log goes on in its last segment, and the spool starts with that.
        self._start = claim.log_size - claim.log_size % SEGMENT
        self._stored = self.size = claim.log_size

    async def reopen(self) -> None:
        """Read the segment that a suspension left unfinished. Call before the first write."""
        if self._start < self.size:
            key = segment_key(self._claim.prefix, self._start)
            data = await retry_while_unavailable("reading the log", lambda: self._store.get_bytes(key))
            self._spool.write(data[: self.size - self._start])
            self._stored = self._start

    def state(self) -> OutputState:
        return OutputState(
            sizes=self._sizes, tails=self._tails, truncated=self._truncated, maskers=self._maskers.save()
        )

    def begin(self, masks: Masks, state: OutputState | None) -> None:
        """Before the first write. A suspended job has its `state`."""
        self._maskers = Maskers(masks, state.maskers if state else None)
        if state is None:
            return
        self._sizes, self._tails, self._truncated = dict(state.sizes), dict(state.tails), state.truncated
        self._known = True
        if self._truncated:  # what follows a gap could be the rest of a secret
            self._limit = min(self._limit, max(self._sizes.values()))

    def close(self) -> None:
        with suppress(OSError):  # flushing to a full disk what nobody will read
            self._spool.close()

    def write(self, stream: int, data: bytes) -> None:
        if self._sizes[stream] < self._limit:
            data = self._maskers.feed(stream, data)
        self._keep(stream, data)

    def end(self) -> None:
        """Add what was held back because a secret starts like it."""
        for stream, data in self._maskers.flush():
            self._keep(stream, data)

    def _keep(self, stream: int, data: bytes) -> None:
        """Each stream has its own limit, so that a flood on one leaves room for the error on the other."""
        kept = data[: max(self._limit - self._sizes[stream], 0)]
        self._append(stream, kept)
        self._sizes[stream] += len(kept)
        self._tails[stream] = (self._tails[stream] + kept[-TAIL:])[-TAIL:]
        if len(kept) < len(data) and not self._truncated:
            self._truncated = True
            self.notice(f"{PAST_THE_LOG_LIMIT} of {self._limit // MIB} MiB; the rest is dropped")

    def notice(self, line: str) -> None:
        with suppress(OSError):
            self._append(NOTICE, line.encode(errors="replace"))

    def _append(self, stream: int, data: bytes) -> None:
        for frame in frames(stream, data):
            self._spool.seek(self.size - self._start)
            self._spool.write(frame)
            self.size += len(frame)
            self._grown.set()

    def _read(self, start: int, end: int) -> bytes:
        self._spool.seek(start - self._start)
        return self._spool.read(min(end, self.size) - start)

    def summary(self) -> dict[str, object]:
        if not self._known:
            return {}
        return {
            "stdout": self._tails[STDOUT].decode(errors="replace"),
            "stderr": self._tails[STDERR].decode(errors="replace"),
            "stdout_size": self._sizes[STDOUT],
            "stderr_size": self._sizes[STDERR],
            "truncated": self._truncated,
        }

    async def ship(self) -> None:
        """Keep the live log up to date, until cancelled or until the ledger says the attempt is over."""
        sent: int | None = 0  # of the open segment
        while sent is not None:
            if self._stored + sent == self.size:
                self._grown.clear()
                await self._grown.wait()
                await asyncio.sleep(_GATHER)
            if self.size - self._stored >= SEGMENT:
                await self._store_segment()
                sent = await self._append_live(0, b"")
            else:
                sent = await self._append_live(sent, self._read(self._stored + sent, self.size))

    async def _append_live(self, offset: int, data: bytes) -> int | None:
        append = partial(
            self._ledger.append_log, self._claim.job, self._claim.token, self._stored, offset, data
        )
        return await retry_while_unavailable("the live log", append)

    async def _store_segment(self) -> None:
        data = self._read(self._stored, self._stored + SEGMENT)
        key = segment_key(self._claim.prefix, self._stored)
        await retry_while_unavailable("storing the log", lambda: self._store.put_bytes(key, data))
        self._stored += len(data)

    async def store(self) -> None:
        """Store the rest. Shipping must have stopped."""
        while self._stored < self.size:
            await self._store_segment()
