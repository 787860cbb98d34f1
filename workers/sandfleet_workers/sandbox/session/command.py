"""One process of a sandbox, from its start until its output has been collected."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from sandfleet.errors import InvalidRequest
from sandfleet.models.guest.processes import ProcessStatus, Terminal
from sandfleet_store.log_format import STDERR

from ...guest import Exit, Guest, GuestError, GuestProcess
from ...host.lease_gate import LeaseGate
from ...masking import Maskers, Masks
from .inbox import Inbox
from .notifier import ChangeNotifier
from .outbox import Outbox
from .state import CommandState

# Takes a time on the monotonic clock, and says what the network has refused the sandbox since then.
DeniedSince = Callable[[float], list[str]]

_KILL_GRACE = 15.0
_PID_WITHIN = 10.0
_STEP = 0.25  # in which a timeout is used up, and so the most that one freeze adds to it
_CANNOT_RUN = 126


class SessionCommand:
    def __init__(
        self,
        state: CommandState,
        guest: Guest,
        gate: LeaseGate,
        masks: Masks,
        denied_since: DeniedSince,
        process: GuestProcess | None = None,
    ) -> None:
        self.facts = state.facts
        self.inbox, self.outbox = Inbox(state.inbox), Outbox(state.outbox)
        self._gate, self._masks, self._tells_pid = gate, masks, guest.tells_pids
        self._denied_since, self._began = denied_since, time.monotonic()
        self._maskers = Maskers(masks, state.maskers)
        self._process = process or (None if self.outbox.over else guest.process(self.facts.number))
        self._change = ChangeNotifier()

    @property
    def running(self) -> bool:
        return self.facts.finished_at is None

    @property
    def status(self) -> ProcessStatus:
        return ProcessStatus(
            **dict(self.facts),
            running=self.running,
            input_open=self.inbox.is_open,
            output_size=self.outbox.end,
            dropped=self.outbox.start,
        )

    def save(self) -> CommandState:
        sent = self._process.input_offset if self._process else 0
        return CommandState(
            facts=self.facts,
            inbox=self.inbox.save(sent),
            outbox=self.outbox.save(),
            maskers=self._maskers.save(),
        )

    async def await_pid(self) -> None:
        """For one that was started in the background."""

        async def note(process: GuestProcess) -> None:
            self.facts.pid = await process.pid()
            if not self.facts.pid:
                await self._change.until(lambda: not self.running)

        if self._process and self._tells_pid and not self.facts.pid:
            await self._gate.limit(_PID_WITHIN, note(self._process), self._process.starved)

    async def run(self) -> None:
        """Return when it has ended and the guest has handed over all its output."""
        assert self._process
        async with asyncio.TaskGroup() as group:
            feeding = group.create_task(self.inbox.feed(self._process))
            timing = group.create_task(self._enforce_timeout())
            group.create_task(self._await_exit(self._process))
            await self._collect(self._process)
            feeding.cancel()
            timing.cancel()

    async def _collect(self, process: GuestProcess) -> None:
        try:
            async for stream, data in process.output():
                self.outbox.append(stream, self._maskers.feed(stream, data))
                await self.outbox.room()
            self._ended(await process.wait())
        except GuestError as error:
            if self.running:
                self.outbox.append(STDERR, self._masks.text(f"{error}\n").encode())
                self._ended(Exit(_CANNOT_RUN, reason=str(error)))
        for stream, data in self._maskers.flush():
            self.outbox.append(stream, data)
        self.outbox.finish()

    async def _await_exit(self, process: GuestProcess) -> None:
        """The end is known before the output is collected, where a reader holds that back."""
        with suppress(GuestError):
            self._ended(await process.wait())

    def _ended(self, end: Exit) -> None:
        if self.running:
            facts = self.facts
            facts.finished_at, facts.exit_code = datetime.now(UTC), end.code
            facts.signal, facts.env = end.signal, None
            facts.denied = self._denied_since(self._began) if end.code else []
            facts.reason = facts.reason or (end.reason and self._masks.text(end.reason))
            self.inbox.abandon()
            self._change.announce()

    async def _enforce_timeout(self) -> None:
        facts = self.facts
        if facts.time_left is None:
            return
        assert self._process
        while facts.time_left > 0:
            step, was_starved = min(facts.time_left, _STEP), self._process.starved()
            if await self._change.until(lambda: not self.running, step):
                return
            if self._gate.is_open:
                facts.time_left -= max(step - (self._process.starved() - was_starved), 0)
        if self.running:
            facts.timed_out, facts.reason = True, "the command ran past its timeout"
            await self.kill()

    async def kill(self) -> None:
        """Kill it with all that it started. A guest that does not comply cannot keep it running here."""
        if not (self._process and self.running):
            return
        if not await self._gate.limit(_KILL_GRACE, self._kill(), self._process.starved):
            self._ended(Exit(128 + signal.SIGKILL, reason="the guest did not confirm that it was killed"))
            self._process.close()

    async def _kill(self) -> None:
        assert self._process
        with suppress(GuestError):
            await self._process.kill()
        await self._change.until(lambda: not self.running)

    async def signal(self, number: int) -> None:
        if self._process and self.running:
            await self._process.signal(number)

    async def resize(self, size: Terminal) -> None:
        if not self.facts.terminal:
            raise InvalidRequest(f"process {self.facts.id} has no terminal")
        if self._process and self.running:
            await self._process.resize(size.rows, size.cols)
