"""Watches that gather their events until somebody asks. They are in the guest so that a snapshot has them."""

import os
import socket
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial

from .. import messages
from ..commands.cgroups import CommandCgroups
from ..files.writing import enter_context
from ..loop import Loop
from ..server import AgentCall, Request, Server
from .call import json_line, start_child

MOST_WATCHERS = 16  # each takes about 2 MiB, and the smallest guests have room for few more
# Then its child has to wait, and so the kernel's queue fills. An answer stays within a call's first credit.
_FULL_AT = 256 * 1024
_CAUGHT_UP = b'{"caught_up": '


def _error(code: str, cause: str) -> bytes:
    return json_line({"error": {"code": code, "cause": cause}})


class WatcherChild:
    """Its first line is `ready`, or an error."""

    def __init__(self, cgroups: CommandCgroups, loop: Loop, number: int, request: Request) -> None:
        self._cgroups, self._loop, self._number = cgroups, loop, number
        account = enter_context(request)
        self._socket, theirs = socket.socketpair()
        with theirs:
            request = request | {"do": "watch", "control": theirs.fileno()}
            pid = start_child(cgroups, number, request, account, theirs.fileno())
        self._socket.setblocking(False)
        self.first, self.has_ended = b"", False
        self.waiting: dict[int, Callable[[], None]] = {}  # by call
        self._lines, self._rest = bytearray(), b""
        self._asked = self._answered = 0
        self._last_key, self._last_answer = "", b""
        pidfd = os.pidfd_open(pid)
        loop.watch(pidfd, partial(self._reap, pid, pidfd))
        loop.watch(self._socket.fileno(), self._read)

    @property
    def has_begun(self) -> bool:
        return self.first.startswith(b'{"event"')

    def ask(self) -> int:
        """Returns a number for `has_caught_up`."""
        with suppress(OSError):
            self._asked += self._socket.send(b"?")
        return self._asked

    def has_caught_up(self, asked: int) -> bool:
        return self._answered >= asked or self.has_ended or len(self._lines) >= _FULL_AT

    def take(self, key: str) -> bytes:
        """A repeat of the last `key` gets the same."""
        if key != self._last_key:
            ending = json_line({"event": {"kind": "end"}}) if self.has_ended else b""
            self._last_key, self._last_answer = key, self.first + self._lines + ending
            self._lines.clear()
            if not self.has_ended:
                self._loop.watch(self._socket.fileno(), self._read)
        return self._last_answer

    def stop(self) -> None:
        if not self.has_ended:
            self._cgroups.kill(self._number)
            self._end()
            self._notify()

    def _read(self) -> None:
        if self.has_ended:
            return
        try:
            data = self._socket.recv(messages.MAX_CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if not self.first:
                self.first = line + b"\n"
            elif line.startswith(_CAUGHT_UP):
                self._answered += int(line[len(_CAUGHT_UP) : -1])
            else:
                self._lines += line + b"\n"
        if not data:
            self._end()
        elif len(self._lines) >= _FULL_AT:
            self._loop.unwatch(self._socket.fileno())
        self._notify()

    def _end(self) -> None:
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        self.has_ended = True
        self.first = self.first or _error("", "its process was killed, perhaps for lack of memory")

    def _notify(self) -> None:
        for look_again in list(self.waiting.values()):
            look_again()

    def _reap(self, pid: int, pidfd: int) -> None:
        if os.waitpid(pid, os.WNOHANG)[0]:
            self._loop.unwatch(pidfd)
            os.close(pidfd)
            self._cgroups.release(self._number)
            self._loop.later(0.05, self._cgroups.tidy)


class WatcherCall(AgentCall):
    """Starts, reads or stops the watcher `id`. It answers in JSON lines, as a file operation does."""

    _watcher: WatcherChild | None = None
    _id = ""

    def __init__(
        self, cgroups: CommandCgroups, watchers: dict[str, WatcherChild], server: Server, number: int
    ) -> None:
        super().__init__(server, number)
        self._cgroups, self._watchers = cgroups, watchers

    def start(self, request: Request) -> None:
        self.subject = f"{request['do']} a watcher"
        id, watchers = request["id"], self._watchers
        self._id = id
        if request["do"] == "start" and id not in watchers:
            if len(watchers) >= MOST_WATCHERS:
                return self._answer(_error("EMFILE", f"the sandbox has {MOST_WATCHERS} watchers; stop one"))
            watchers[id] = WatcherChild(self._cgroups, self.server.loop, self.number, request)
        self.view = nullcontext  # no later step needs a container's files
        if not (watcher := watchers.get(id)):
            return self._answer(_error("ENOENT", "the sandbox has no such watcher"))
        if request["do"] == "stop":
            watchers.pop(id).stop()
            return self.finish()
        if request["do"] == "start":
            look = partial(self.run_step, self._await_start, watcher)
        else:
            look = partial(self.run_step, self._await_events, watcher, watcher.ask(), request["key"])
        self._watcher, watcher.waiting[self.number] = watcher, look
        return look()

    def _await_start(self, watcher: WatcherChild) -> None:
        if watcher.first:
            self._answer(watcher.first)

    def _await_events(self, watcher: WatcherChild, asked: int, key: str) -> None:
        if watcher.has_caught_up(asked):
            self._answer(watcher.take(key))

    def _answer(self, lines: bytes) -> None:
        self.abandon()
        if self.number in self.server.calls:
            for start in range(0, len(lines), messages.MAX_CHUNK):
                self.send(messages.DATA, lines[start : start + messages.MAX_CHUNK])
            self.finish()

    def abandon(self) -> None:
        """A watcher that has not begun goes with the last call that waits for it, or it would stay."""
        if watcher := self._watcher:
            watcher.waiting.pop(self.number, None)
            if not (watcher.has_begun or watcher.waiting) and self._watchers.get(self._id) is watcher:
                self._watchers.pop(self._id).stop()
