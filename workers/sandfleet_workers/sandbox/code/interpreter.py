"""The contexts and cells of one VM, in a form that can be saved with it."""

import hashlib
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from sandfleet.errors import Conflict, NotFound, QuotaExceeded
from sandfleet.models.guest.code import PROGRAMS, CellSpec, ContextSpec
from sandfleet_templates import interpreter

from ...guest import Guest
from ...host.lease_gate import LeaseGate
from ...masking import Masks
from ..session.command import DeniedSince
from ..session.ended import EndedResults
from ..session.state import CellFacts, CellState, ContextState, InterpreterState
from .cell import SessionCell
from .context import ContextHost, SessionContext
from .kernel import KernelProcess

if TYPE_CHECKING:
    from ..session.session import CommandDefaults

MOST_CONTEXTS = 16
MOST_UNFINISHED = 64

Launch = Callable[[Callable[[], Coroutine[Any, Any, None]]], None]


class Interpreter:
    def __init__(
        self,
        state: InterpreterState,
        guest: Guest,
        gate: LeaseGate,
        masks: Masks,
        defaults: Callable[[], "CommandDefaults"],
        launch: Launch,
        on_use: Callable[[], None],
        denied_since: DeniedSince,
    ) -> None:
        """`launch` runs a task for as long as the session lasts, and `on_use` hears of each cell's end."""
        self._host = ContextHost(
            guest, gate, masks, defaults, self._start_kernel, self._note_end, denied_since
        )
        self._launch, self._on_use, self._spare_is_used = launch, on_use, state.spare_is_used
        self._cells = {each.facts.id: SessionCell(each, masks) for each in state.cells}
        sizes = {id: cell.size for id, cell in self._cells.items() if cell.outbox.over}
        self._ended = EndedResults(sizes, state.forgotten, lambda id: self._cells[id].facts.delivered)
        self.contexts: dict[str, SessionContext] = {}
        for each in state.contexts:
            self._add(each)

    @property
    def numbers(self) -> set[int]:
        """Of its kernels' calls."""
        return {each.kernel.state.number for each in self.contexts.values() if each.kernel}

    @property
    def busy(self) -> bool:
        return any(each.queue for each in self.contexts.values())

    def save(self) -> InterpreterState:
        return InterpreterState(
            contexts=[each.save() for each in self.contexts.values()],
            cells=[each.save() for each in self._cells.values()],
            forgotten=list(self._ended.forgotten),
            spare_is_used=self._spare_is_used,
        )

    def context(self, id: str) -> SessionContext:
        if id not in self.contexts:
            raise NotFound(f"the sandbox has no context {id}")
        return self.contexts[id]

    def create_context(self, spec: ContextSpec) -> SessionContext:
        """Unless an earlier request with this id has."""
        if spec.id in PROGRAMS and spec.id != spec.language:
            raise Conflict(f"the context {spec.id} is kept for that language; choose another name")
        if spec.id not in self.contexts:
            if len(self.contexts) >= MOST_CONTEXTS:
                raise QuotaExceeded(f"the sandbox has {MOST_CONTEXTS} contexts already; remove one")
            self._add(ContextState(spec=spec, created_at=datetime.now(UTC)))
        if self.contexts[spec.id].spec.model_dump() != spec.model_dump():
            raise Conflict(f"the sandbox has a context {spec.id} already, with other settings")
        return self.contexts[spec.id]

    def remove_context(self, id: str) -> None:
        self.context(id).remove()
        del self.contexts[id]

    def _add(self, state: ContextState) -> None:
        context = SessionContext(state, (self._cells[id] for id in state.queue), self._host)
        self.contexts[state.spec.id] = context
        self._launch(context.run)

    async def _start_kernel(self, spec: ContextSpec) -> KernelProcess:
        defaults = self._host.defaults()
        has_spare = interpreter.MARKER in defaults.env and not self._spare_is_used
        use_spare = has_spare and spec.language == "python"
        self._spare_is_used |= use_spare
        command = interpreter.kernel_command(spec.language, use_spare=use_spare)
        where, env = defaults.context(spec.cwd, spec.user), {**defaults.env, **spec.env}
        return await KernelProcess.start(self._host.guest, where, command, env, defaults.pids)

    def cell(self, id: str) -> SessionCell:
        if id in self._cells:
            return self._cells[id]
        if id in self._ended.forgotten:
            raise NotFound(f"cell {id} has ended, and its result has made room for later ones")
        raise NotFound(f"the sandbox has no cell {id}")

    def submit(self, spec: CellSpec) -> SessionCell:
        """Queue a cell, unless an earlier request with this id has."""
        fingerprint = hashlib.sha256(spec.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:32]
        if spec.id not in self._cells and spec.id not in self._ended.forgotten:
            if len(self._cells) - len(self._ended) >= MOST_UNFINISHED:
                raise QuotaExceeded(f"the sandbox has {MOST_UNFINISHED} unfinished cells already")
            context = self._context_for(spec)
            facts = CellFacts(
                id=spec.id,
                context=context.spec.id,
                fingerprint=fingerprint,
                spec=spec,
                time_left=spec.timeout,
            )
            self._cells[spec.id] = SessionCell(CellState(facts=facts), self._host.masks)
            context.submit(self._cells[spec.id])
        cell = self.cell(spec.id)
        if cell.facts.fingerprint != fingerprint:
            raise Conflict(f"the id {spec.id} belongs to another cell of this sandbox")
        return cell

    def _context_for(self, spec: CellSpec) -> SessionContext:
        id = spec.context or spec.language
        context = self.contexts.get(id) or self.create_context(ContextSpec(id=id, language=spec.language))
        if (language := context.spec.language) != spec.language:
            raise Conflict(f"the context {id} runs {language}, not {spec.language}; give that as `language`")
        return context

    def interrupt(self, cell: SessionCell) -> None:
        if not cell.outbox.over:
            self.contexts[cell.facts.context].interrupt(cell)

    def _note_end(self, cell: SessionCell) -> None:
        for id in self._ended.add(cell.facts.id, cell.size):
            del self._cells[id]
        self._on_use()
