"""One context: it gives its cells to a kernel in turn, enforces their timeouts, and replaces a dead kernel.

A snapshot may be taken at any `await`, so each change of state is one synchronous step.
"""

import signal
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sandfleet.models.guest.code import PROGRAMS, CodeContext, ContextSpec
from sandfleet_store.log_format import STDERR, STDOUT
from sandfleet_store.runtime.aio import background, racing
from sandfleet_templates.interpreter.requests import CellRequest, cell_line, interrupt_line

from ...guest import Exit, Guest, GuestError
from ...host.lease_gate import LeaseGate
from ...masking import Masks
from ..session.command import DeniedSince
from ..session.notifier import ChangeNotifier
from ..session.state import ContextState
from .cell import SessionCell
from .framing import LOST, Message
from .kernel import KernelProcess

if TYPE_CHECKING:
    from ..session.session import CommandDefaults

_START_WITHIN = 300.0
_STOP_WITHIN = 15.0
_INTERRUPT_EVERY = 3.0  # one can come before the cell has begun, or be swallowed by a program that it ran
_STEP = 0.25
_NOT_FOUND = 127
_NEEDS = {
    "python": "`python3` with IPython (`pip install ipython`), as in the templates `code` and `data`",
    "javascript": "`node` 18 or later, as in the templates `code` and `data`",
    "typescript": "`node` 18 or later and `esbuild`, as in the template `e2b-code`",
    "bash": "`bash`, as in the template `code`",
    "r": "`Rscript`, as in the template `e2b-code`",
    "java": "a JDK of version 21 or later, as in the template `e2b-code`",
}


@dataclass(frozen=True)
class ContextHost:
    """What the contexts of a session have in common."""

    guest: Guest
    gate: LeaseGate
    masks: Masks
    defaults: Callable[[], "CommandDefaults"]
    start_kernel: Callable[[ContextSpec], Awaitable[KernelProcess]]
    on_end: Callable[[SessionCell], None]
    denied_since: DeniedSince


class SessionContext:
    def __init__(self, state: ContextState, queue: Iterable[SessionCell], host: ContextHost) -> None:
        self.spec, self._created_at, self._loss = state.spec, state.created_at, state.loss
        self.queue, self._host = deque(queue), host
        self.kernel = state.kernel and KernelProcess(state.kernel, host.guest.process(state.kernel.number))
        self._change, self._is_removed = ChangeNotifier(), False

    @property
    def status(self) -> CodeContext:
        return CodeContext(
            id=self.spec.id,
            language=self.spec.language,
            cwd=self._host.defaults().context(self.spec.cwd).cwd,
            state="busy" if self.queue else "idle" if self.kernel else "stopped",
            execution_count=self.kernel.state.execution_count if self.kernel else 0,
            created_at=self._created_at,
        )

    @property
    def _current(self) -> SessionCell | None:
        """The cell that the kernel has been given."""
        return self.queue[0] if self.queue and self.queue[0].facts.execution_count else None

    def save(self) -> ContextState:
        return ContextState(
            spec=self.spec,
            created_at=self._created_at,
            kernel=self.kernel and self.kernel.save(),
            queue=[cell.facts.id for cell in self.queue],
            loss=self._loss,
        )

    def submit(self, cell: SessionCell) -> None:
        self.queue.append(cell)
        self._advance()

    def interrupt(self, cell: SessionCell) -> None:
        """One that has not begun never does."""
        if cell.outbox.over or cell.is_stopping:
            return
        if cell is self._current and self.kernel and self.kernel.state.ready:
            cell.facts.stopping_for = 0.0
            self._change.announce()
            return
        if cell is self._current:
            self._drop_kernel()
        cell.set_error("Interrupted", "the cell was interrupted before it began")
        self._finish(cell)

    def restart(self, how: str = "restarted") -> None:
        """Kill the kernel with all that it started. The cells that it had, or was to get, fail."""
        self._drop_kernel()
        self._loss = None
        for cell in list(self.queue):
            self._fail(cell, f"its context was {how}")

    def remove(self) -> None:
        self._is_removed = True
        self.restart("removed")

    async def run(self) -> None:
        """Return when it has been removed."""
        while True:
            await self._change.until(lambda: self.kernel or self.queue or self._is_removed)
            if self._is_removed:
                return
            kernel = self.kernel = self.kernel or await self._host.start_kernel(self.spec)
            self._advance()
            dropped = self._change.until(lambda: self.kernel is not kernel)  # noqa: B023
            async with (
                background(kernel.feed()),
                racing(self._collect(kernel), self._keep_time(kernel), dropped) as tasks,
            ):
                for task in tasks:
                    if task.done():
                        task.result()

    def _advance(self) -> None:
        """Give the next cell to the kernel, if both are there."""
        self._change.announce()
        if not (self.kernel and self.queue) or self._current:
            return
        facts, kernel, defaults = self.queue[0].facts, self.kernel, self._host.defaults()
        if kernel.state.user != (self.spec.user or defaults.user):
            self._drop_kernel()
            self._loss = "its kernel ran as another user than this sandbox's"
            return
        assert facts.spec
        kernel.state.execution_count += 1
        request = CellRequest(
            mark=kernel.state.mark,
            count=kernel.state.execution_count,
            code=facts.spec.code,
            cwd=defaults.context(self.spec.cwd).cwd,
            env={**defaults.env, **self.spec.env},
            cell_env=facts.spec.env,
        )
        kernel.send(cell_line(self.spec.language, request))
        self.queue[0].began = time.monotonic()
        facts.execution_count, facts.spec = kernel.state.execution_count, None
        if self._loss:
            facts.state_lost, facts.reason = True, f"the cell ran in a new kernel, as {self._loss}"
            self._loss = None

    async def _collect(self, kernel: KernelProcess) -> None:
        try:
            async for stream, data in kernel.process.output():
                if self.kernel is not kernel:
                    return
                for part in kernel.split(stream, data):
                    self._take(kernel, stream, part)
                await self._await_reader()
            end = await kernel.process.wait()
        except GuestError as error:
            end = Exit(126, reason=str(error))
        if self.kernel is kernel:
            why = f" ({self._host.masks.text(end.reason)})" if end.reason else ""
            self._lose(kernel, f"exited with {end.code}{why}", is_missing=end.code == _NOT_FOUND)

    async def _await_reader(self) -> None:
        if (cell := self._current) and cell.outbox.is_full and not cell.is_stopping:
            async with racing(cell.outbox.room(), self._change.until(lambda: cell.is_stopping)):
                pass

    def _take(self, kernel: KernelProcess, stream: int, part: bytes | Message) -> None:
        """What it writes between cells is discarded, like the output of what a command leaves running."""
        if not (cell := self._current) or stream in cell.facts.ended_streams:
            return
        if isinstance(part, bytes):
            cell.add_output(stream, part)
        elif part == LOST:
            cell.facts.truncated = True
        elif part[0] == "ready":
            kernel.state.ready = True
        elif part[0] in ("value", "display"):
            cell.add_result(part[1:], is_value=part[0] == "value")
        elif part[0] == "end":
            if len(part) == 4:
                cell.set_error(*part[1:])
            cell.facts.ended_streams.add(stream)
            if cell.facts.ended_streams == {STDOUT, STDERR}:
                self._finish(cell)

    async def _keep_time(self, kernel: KernelProcess) -> None:
        """Only time in which the guest could run counts."""
        while self.kernel is kernel:
            if cell := self._current:
                await self._time_one_step(kernel, cell)
            else:
                await self._change.until(lambda: self._current)

    async def _time_one_step(self, kernel: KernelProcess, cell: SessionCell) -> None:
        facts, state = cell.facts, kernel.state
        if facts.stopping_for is not None and facts.stopping_for >= facts.interrupts * _INTERRUPT_EVERY:
            facts.interrupts += 1
            kernel.send(interrupt_line(self.spec.language, state.mark))
            with suppress(GuestError):
                await kernel.process.signal(signal.SIGINT)
        was_ready, was_stopping, was_starved = state.ready, cell.is_stopping, kernel.process.starved()
        step = min(_STEP, facts.time_left) if facts.time_left and was_ready and not was_stopping else _STEP
        if await self._change.until(lambda: cell.outbox.over or cell.is_stopping != was_stopping, step):
            return
        spent = max(step - (kernel.process.starved() - was_starved), 0) * self._host.gate.is_open
        if not was_ready:
            state.starting_for += spent
            if state.starting_for > _START_WITHIN and not state.ready:
                self._lose(kernel, f"was not ready within {_START_WITHIN:g} s")
        elif facts.stopping_for is not None:
            facts.stopping_for += spent
            if facts.stopping_for > _STOP_WITHIN:
                self._lose(kernel, f"was killed, {_STOP_WITHIN:g} s after the cell was interrupted in vain")
        elif facts.time_left is not None:
            facts.time_left -= spent
            if facts.time_left <= 0:
                facts.timed_out = True
                self.interrupt(cell)

    def _lose(self, kernel: KernelProcess, how: str, *, is_missing: bool = False) -> None:
        self._drop_kernel()
        cell, language = self._current, self.spec.language
        if not cell:
            self._loss = f"the last one {how}"
        elif kernel.state.ready:
            self._fail(cell, f"the kernel {how}")
        else:
            cause = cell.last_stderr if is_missing else f"{PROGRAMS[language]} {how}. {cell.last_stderr}"
            hint = f". It needs {_NEEDS[language]}" * is_missing
            cell.facts.refused = True
            cell.facts.reason = f"this sandbox cannot run {language} cells: {cause.strip('. ')}{hint}"
            self._finish(cell)

    def _drop_kernel(self) -> None:
        if self.kernel:
            self.kernel.process.close()
        self.kernel = None
        self._change.announce()

    def _fail(self, cell: SessionCell, reason: str) -> None:
        cell.facts.state_lost, cell.facts.reason = True, reason
        cell.set_error("KernelDied", reason)
        self._finish(cell)

    def _finish(self, cell: SessionCell) -> None:
        if cell is self._current and cell.facts.error:
            cell.facts.denied = self._host.denied_since(cell.began)
        self.queue.remove(cell)
        cell.finish()
        self._host.on_end(cell)
        self._advance()
