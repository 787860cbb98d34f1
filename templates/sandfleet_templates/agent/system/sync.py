"""Writes the page cache out, so that the disk of a snapshot is whole without its memory."""

import os
from functools import partial

from ..server import AgentCall, CallRefused, Request, Server
from . import kernel

_INLINE_SYNC_KIB = 8192  # writing this much is faster than starting a process


class Sync(AgentCall):
    """With `own_disk` only that one, as another may be served by a command that is held."""

    def __init__(self, upper: int, server: Server, number: int) -> None:
        super().__init__(server, number)
        self._upper = upper

    def start(self, request: Request) -> None:
        self.subject = "write the page cache to the disk"
        sync = partial(kernel.sync_file_system, self._upper) if request.get("own_disk") else os.sync
        memory = kernel.read("/proc/meminfo")
        unwritten = kernel.counter(memory, b"Dirty:") + kernel.counter(memory, b"Writeback:")
        if (
            unwritten <= _INLINE_SYNC_KIB and len(self.server.calls) == 1
        ):  # no other call is there to be held up
            sync()
            self.finish()
            return
        # The agent must go on answering, or the host treats the guest as lost.
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.closerange(0, self._upper)  # or it would keep commands' pipes from ending
                os.closerange(self._upper + 1, os.sysconf("SC_OPEN_MAX"))
                sync()
            finally:
                os._exit(0)
        self._pidfd = os.pidfd_open(self._pid)
        self.server.loop.watch(self._pidfd, lambda: self.run_step(self._reap))

    def _reap(self) -> None:
        ended, status = os.waitpid(self._pid, os.WNOHANG)
        if ended:
            self.server.loop.unwatch(self._pidfd)
            os.close(self._pidfd)
            if status:
                raise CallRefused("its process was killed")
            self.finish()
