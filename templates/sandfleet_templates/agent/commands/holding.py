"""Keeps all commands still for as long as a call is open, so that their files can be read at one instant."""

from contextlib import suppress

from .. import messages
from ..server import AgentCall, Request, Server
from ..system import kernel

# Longer than a tick of the clock that dates files, so a write after the hold is dated after all before it.
_CHECK_EVERY = 0.012


class HoldCommands(AgentCall):
    def __init__(self, cgroup: int, server: Server, number: int) -> None:
        super().__init__(server, number)
        self._cgroup = cgroup
        self._is_still = False

    def start(self, request: Request) -> None:
        self.subject = "keep the commands still"
        kernel.write("cgroup.freeze", b"1", self._cgroup)
        self._check()

    def _check(self) -> None:
        if self._is_still:
            self.send(messages.OPENED, b"")
            return
        self._is_still = bool(kernel.counter(kernel.read("cgroup.events", self._cgroup), b"frozen"))
        self.server.loop.later(_CHECK_EVERY, self._check_again)

    def _check_again(self) -> None:
        if self.number in self.server.calls:
            self.run_step(self._check)

    def abandon(self) -> None:
        with suppress(OSError):
            kernel.write("cgroup.freeze", b"0", self._cgroup)
