"""The process in the guest that runs one context's cells."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from sandfleet_store.log_format import STDERR, STDOUT
from sandfleet_templates.interpreter import KernelCommand

from ...guest import Guest, GuestContext, GuestError, GuestProcess
from ..session.notifier import ChangeNotifier
from ..session.state import KernelState
from .framing import Message, Splitter, new_mark


class KernelProcess:
    def __init__(self, state: KernelState, process: GuestProcess) -> None:
        self.state, self.process = state, process
        self._splitters = {each: Splitter(state.mark, state.splitters.get(each)) for each in (STDOUT, STDERR)}
        self._change = ChangeNotifier()

    @classmethod
    async def start(
        cls, guest: Guest, where: GuestContext, command: KernelCommand, env: Mapping[str, str], pids: int
    ) -> Self:
        process = await guest.spawn(
            where, command.argv, env={**env, **command.env}, pids=pids, interactive=True
        )
        return cls(KernelState(number=process.number, user=where.user, mark=new_mark()), process)

    @property
    def _unsent(self) -> bytes:
        state = self.state
        return state.pending[len(state.pending) - (state.input_size - self.process.input_offset) :]

    def save(self) -> KernelState:
        splitters = {stream: splitter.save() for stream, splitter in self._splitters.items()}
        return self.state.model_copy(update={"pending": self._unsent, "splitters": splitters})

    def send(self, line: bytes) -> None:
        self.state.pending = self._unsent + line
        self.state.input_size += len(line)
        self._change.announce()

    async def feed(self) -> None:
        """Pass the requests on, until cancelled."""
        with suppress(GuestError):  # whoever reads its output hears of it
            while True:
                await self._change.until(lambda: self._unsent)
                await self.process.write(self._unsent)

    def split(self, stream: int, data: bytes) -> list[bytes | Message]:
        return self._splitters[stream].feed(data)
