"""Runs a file operation in a child of the agent, and passes on the JSON lines that it writes.

A pattern or a file system can block for ever, and a folder can be of any size. So the child is a command like
any other: it has a cgroup among theirs, and a cancel kills it.
"""

import errno
import gc
import json
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial

from .. import messages
from ..commands.cgroups import CommandCgroups
from ..files.writing import enter_context, write_all
from ..server import AgentCall, CallRefused, Request, Server
from ..system.users import GuestUser, load_names
from . import editing, listing, searching, watching
from .walking import Record

_OPERATIONS: dict[str, Callable[[Request], Iterator[Record | None]]] = {  # None sends what has gathered
    "entry": listing.entry,
    "list": listing.entries,
    "mkdir": editing.make_folder,
    "move": editing.move,
    "remove": editing.remove,
    "search": searching.search,
    "watch": watching.watch,
}
_SEND_FROM = 32 * 1024
_REMEMBERED = 256
_LOOK_AGAIN = 0.05

# By key, the changes that are made (True) or under way (False). They are here and not on the host so that
# a snapshot has both a change and the knowledge of it, or neither.
Changes = dict[str, bool]


class FileOperation(AgentCall):
    """One with a `key` is a change: a cancel lets it go on, and a repeat only waits for its end."""

    def __init__(self, cgroups: CommandCgroups, changes: Changes, server: Server, number: int) -> None:
        super().__init__(server, number)
        self._cgroups, self._changes, self._loop = cgroups, changes, server.loop
        self._key: str | None = None
        self._pipe: int | None = None
        self._status: int | None = None

    def start(self, request: Request) -> None:
        self.subject = f"{request['do']} {request['path']}"
        if self.number not in self.server.calls:
            return
        is_made = self._changes.get(request.get("key", ""))
        if is_made is False:
            self._loop.later(_LOOK_AGAIN, partial(self.run_step, self.start, request))
            return
        pid = self._fork(request | {"repeat": is_made}, enter_context(request))
        self.view = nullcontext  # no later step needs a container's files
        if not is_made and (key := request.get("key")):
            self._key, self._changes[key] = key, False
        pidfd = os.pidfd_open(pid)
        self._loop.watch(pidfd, partial(self.run_step, self._reap, pid, pidfd))
        self.on_credit()

    def _fork(self, request: Request, account: GuestUser) -> int:
        self._pipe, theirs = os.pipe()
        try:
            os.set_blocking(self._pipe, False)
            return start_child(self._cgroups, self.number, request, account, theirs)
        finally:
            os.close(theirs)

    def on_credit(self) -> None:
        if self._pipe is not None:
            self._loop.watch(self._pipe, partial(self.run_step, self._forward, self._pipe))

    def _forward(self, pipe: int) -> None:
        if not self.may_send:
            self._loop.unwatch(pipe)
            return
        with suppress(BlockingIOError):
            if data := os.read(pipe, messages.MAX_CHUNK):
                self.send(messages.DATA, data)
            else:
                self._close_pipe()
                self._conclude()

    def _reap(self, pid: int, pidfd: int) -> None:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if not ended:
            return
        self._loop.unwatch(pidfd)
        os.close(pidfd)
        self._status = status
        if self._key:
            del self._changes[self._key]
            if not status:
                self._changes[self._key] = True
            for old in [key for key, is_made in self._changes.items() if is_made][:-_REMEMBERED]:
                del self._changes[old]
        self._release()
        self._conclude()

    def _conclude(self) -> None:
        if self._pipe is None and self._status is not None:
            if os.waitstatus_to_exitcode(self._status) not in (0, 1):
                raise CallRefused("its process was killed, perhaps for lack of memory")
            self.finish()

    def abandon(self) -> None:
        self._close_pipe()
        if not self._key and self._status is None:
            self._cgroups.kill(self.number)
            self._release()

    def _release(self) -> None:
        self._cgroups.release(self.number)
        self._loop.later(0.05, self._cgroups.tidy)

    def _close_pipe(self) -> None:
        if self._pipe is not None:
            self._loop.unwatch(self._pipe)
            os.close(self._pipe)
            self._pipe = None


def start_child(cgroups: CommandCgroups, number: int, request: Request, account: GuestUser, pipe: int) -> int:
    """Returns its process id."""
    cgroups.enter(number, 1)
    try:
        if not (pid := os.fork()):
            try:
                os._exit(_serve(request | {"account": account}, account, pipe))
            finally:
                os._exit(2)
        return pid
    finally:
        cgroups.leave(number, 1)


def _serve(request: Request, account: GuestUser, pipe: int) -> int:
    """In the child. Returns its exit code, which is 1 where the last line is an error."""
    gc.freeze()  # the agent's garbage would close descriptors whose numbers are in use again
    os.closerange(0, pipe)
    os.closerange(pipe + 1, os.sysconf("SC_OPEN_MAX"))
    pending, code = bytearray(), 0
    try:
        load_names()
        if not request.get("as_root"):
            os.setgroups(account.groups)
            os.setresgid(account.gid, account.gid, account.gid)
            os.setresuid(account.uid, account.uid, account.uid)
        os.chdir("/")  # or a watch would not hear that the working folder is removed
        for record in _OPERATIONS[request["do"]](request):
            if record:
                pending += json_line(record)
            if not record or len(pending) >= _SEND_FROM:
                write_all(pipe, pending)
                pending.clear()
    except Exception as error:
        pending += json_line({"error": _describe(error)})
        code = 1
    with suppress(BrokenPipeError):  # a change whose call was cancelled counts all the same
        write_all(pipe, pending)
    return code


def json_line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _describe(error: Exception) -> Record:
    if not isinstance(error, OSError):
        return {"code": "", "cause": str(error) or repr(error)}
    path = error.filename if isinstance(error.filename, str) and not error.filename2 else ""
    code = errno.errorcode.get(error.errno or 0, "")
    return {"code": code, "cause": str(error.strerror), "path": path[: messages.MAX_PATH]}
