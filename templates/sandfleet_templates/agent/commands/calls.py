"""Runs a command: feeds its input, sends its output, and reports how it ended."""

import fcntl
import json
import os
import termios
from contextlib import nullcontext, suppress
from functools import partial

from .. import messages
from ..boot.image import Init
from ..boot.scratch import Scratch
from ..files.writing import enter_context
from ..server import AgentCall, CallRefused, Request, Server
from ..streams import InputForwarder
from ..system.users import GuestUser
from .cgroups import CommandCgroups
from .launch import AuditLogin, default_environment, launch, launch_error
from .terminal import MAX_BUFFERED, PseudoTerminal

_FULL_BELOW = 1 << 20


class Spawn(AgentCall):
    def __init__(
        self, cgroups: CommandCgroups, init: Init, login: AuditLogin, server: Server, number: int
    ) -> None:
        super().__init__(server, number)
        self._cgroups = cgroups
        self._init = init
        self._login = login
        self._loop = server.loop
        self._pids = self._earlier_kills = 0
        self._pid: int | None = None  # until it has been reaped
        self._stdin: InputForwarder | None = None
        self._terminal: PseudoTerminal | None = None
        self._outputs: dict[int, int] = {}  # the kind of message for each pipe that is still of interest
        self._left: dict[int, int] | None = None  # once the process has ended, the bytes in each pipe

    def start(self, request: Request) -> None:
        self.subject = "start the command"
        account = enter_context(request)
        self._pids = request["pids"]
        stdio: list[int] = []
        try:
            if size := request.get("terminal"):
                device = self._open_terminal(account, *size)
            else:
                device = None
                self._open_pipes(stdio, request["stdin"])
            env = default_environment(account, login=request.get("login", False)) | request["env"]
            self._login.set(account.uid)
            self._enter_cgroup()
            try:
                start = partial(launch, request["argv"], env, account, device or stdio)
                pid = self.container.confinement.launch(start) if self.container else start()
            except OSError as error:
                code, line = launch_error(request["argv"][0], error)
                self.send(messages.DATA if device else messages.STDERR, line)
                self._report(code)
                return
            finally:
                self._cgroups.leave(self.number, self._pids)
        finally:
            for fd in stdio:
                os.close(fd)
        self._pid = pid
        if request.get("tell_pid"):
            self.server.send(messages.STARTED, self.number, self._init.inner_pid(pid).to_bytes(4, "little"))
        pidfd = os.pidfd_open(pid)
        self._loop.watch(pidfd, partial(self.run_step, self._reap, pid, pidfd))
        self.on_credit()

    def _enter_cgroup(self) -> None:
        if not self.container:
            self._cgroups.enter(self.number, self._pids)
            return
        if self.container.is_paused():  # the agent would be paused too
            raise CallRefused("its service is paused")
        self.view = nullcontext  # no later step needs the container's files
        self._cgroups.enter_beneath(self.number, self.container.cgroup)
        self._earlier_kills = self._cgroups.count(self.number, "../memory.events", b"oom_kill")

    def _open_terminal(self, account: GuestUser, rows: int, columns: int) -> str:
        self._terminal = terminal = PseudoTerminal()
        device = terminal.prepare(account, rows, columns)
        self._stdin = InputForwarder(self, terminal.descriptor())
        self._outputs[terminal.descriptor()] = messages.DATA
        return device

    def _open_pipes(self, stdio: list[int], with_input: bool) -> None:
        def keep(ours: int, theirs: int) -> int:
            stdio.append(theirs)
            os.set_blocking(ours, False)
            # Opening /dev/stdout checks this, also after `su`. Only a process that has the pipe can reach it.
            os.fchmod(theirs, 0o666)
            return ours

        if with_input:
            self._stdin = InputForwarder(self, keep(*reversed(os.pipe())))
        else:  # not an empty pipe, which programs such as ripgrep take for input that they should read
            stdio.append(os.open("/dev/null", os.O_RDONLY))
        for kind in (messages.DATA, messages.STDERR):
            self._outputs[keep(*os.pipe())] = kind

    def on_data(self, data: bytes) -> None:
        if self._terminal:
            self._terminal.note_input(data)
        if self._stdin:
            self._stdin.put(data)

    def on_end(self) -> None:
        if self._stdin:
            if self._terminal:
                self._stdin.put(self._terminal.end_of_input())
            self._stdin.end()

    def resize(self, rows: int, columns: int) -> None:
        if self._terminal:
            self._terminal.resize(rows, columns)
        elif self._pid:
            raise CallRefused("the command has none")

    def signal(self, number: int) -> None:
        if self._pid:
            with suppress(ProcessLookupError):
                os.killpg(self._pid, number)

    def disown(self) -> None:
        """Act as if it had ended well, and so leave it running."""
        if self._pid and self._left is None:
            self._report(0)

    def _close_input(self) -> None:
        if self._stdin:
            self._stdin.close()
        if self._terminal:
            self._terminal.close()
            self._terminal = None

    def on_credit(self) -> None:
        if self._left is not None:
            self._drain(self._left)
            return
        for fd in self._outputs:
            self._loop.watch(fd, partial(self._forward, fd))

    def _forward(self, fd: int) -> None:
        if not self.may_send:
            self._loop.unwatch(fd)
        elif data := self._read(fd):
            self.send(self._outputs[fd], data)

    def _read(self, fd: int) -> bytes:
        try:
            data = os.read(fd, messages.MAX_CHUNK)
        except BlockingIOError:
            return b""
        except OSError:  # a terminal's way to say that its last user has gone
            data = b""
        if not data:
            self._outputs.pop(fd, None)
            self._close(fd)
        return data

    def _reap(self, pid: int, pidfd: int) -> None:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if not ended:
            return
        self._pid = None
        self._close(pidfd)
        if self.number not in self.server.calls or self._left is not None:
            return
        if self._init.is_dying():
            return  # the host is about to hear of that instead
        code = os.waitstatus_to_exitcode(status)
        self._report(*((128 - code, -code) if code < 0 else (code, None)))

    def _report(self, code: int, signal: int | None = None) -> None:
        reason = json.dumps(self._diagnose()) if code else "null"
        body = f'{{"code":{code},"signal":{signal or "null"},"reason":{reason}}}'
        self.server.send(messages.EXIT, self.number, body.encode())
        on_terminal = self._terminal is not None
        self._close_input()
        self._release()
        # Children may hold the pipes and write on. What is in them now is all that the process wrote.
        self._left = {}
        for fd in self._outputs:
            self._loop.unwatch(fd)
            self._left[fd] = MAX_BUFFERED if on_terminal else _unread(fd)
        self._drain(self._left)

    def _drain(self, left: dict[int, int]) -> None:
        for fd, kind in self._outputs.items():
            while left[fd]:
                if not self.may_send:
                    return
                try:
                    data = os.read(fd, min(left[fd], messages.MAX_CHUNK))
                except OSError:  # a terminal does not tell how much it holds, only when it is empty
                    data = b""
                left[fd] = left[fd] - len(data) if data else 0
                if data:
                    self.send(kind, data)
        self._ignore_outputs()
        self.finish()

    def _ignore_outputs(self) -> None:
        """Discard what is written from now on: closing the pipes would kill a background server."""
        for fd in self._outputs:
            self._loop.watch(fd, partial(self._discard, fd))
        self._outputs = {}

    def _discard(self, fd: int) -> None:
        self._read(fd)

    def _diagnose(self) -> str | None:
        causes = []
        if self.container and (
            self._cgroups.count(self.number, "../memory.events", b"oom_kill") > self._earlier_kills
        ):
            causes.append("out of memory: the guest killed a process; raise the service's limit, or `memory`")
        if self._cgroups.count(self.number, "memory.events", b"oom_kill"):
            causes.append("out of memory: the guest killed a process; raise `memory`")
        if self._cgroups.count(self.number, "pids.events", b"max"):
            causes.append(f"the limit of {self._pids} processes was reached; raise `pids`")
        disk = os.statvfs("/")
        if disk.f_bavail * disk.f_frsize < _FULL_BELOW or not disk.f_favail:
            causes.append("the guest's disk is full; raise `disk`")
        return "; ".join(causes) or None

    def abandon(self) -> None:
        if self._left is None:  # what a command leaves running when it ends, lives on
            self._cgroups.kill(self.number)
        self._close_input()
        self._ignore_outputs()
        self._release()

    def _release(self) -> None:
        self._cgroups.release(self.number)
        self._loop.later(0.05, self._cgroups.tidy)

    def _close(self, fd: int) -> None:
        self._loop.unwatch(fd)
        os.close(fd)


class Prime(Spawn):
    """A command that runs only to warm the guest. Its files and its processes end with it."""

    def __init__(
        self,
        scratch: Scratch,
        cgroups: CommandCgroups,
        init: Init,
        login: AuditLogin,
        server: Server,
        number: int,
    ) -> None:
        super().__init__(cgroups, init, login, server, number)
        self._scratch = scratch

    def start(self, request: Request) -> None:
        with self._scratch.entered():
            super().start(request)
        self._cgroups.keep_to_spare_memory(self.number)


def _unread(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), "little")


class Resize(AgentCall):
    def start(self, request: Request) -> None:
        self.subject = "resize the terminal"
        if isinstance(command := self.server.calls.get(request["command"]), Spawn):
            command.resize(*request["size"])
        self.finish()


class SendSignal(AgentCall):
    def start(self, request: Request) -> None:
        self.subject = f"send signal {request['signal']}"
        if isinstance(command := self.server.calls.get(request["command"]), Spawn):
            command.signal(request["signal"])
        self.finish()


class Disown(AgentCall):
    def start(self, request: Request) -> None:
        if isinstance(command := self.server.calls.get(request["command"]), Spawn):
            command.disown()
        self.finish()


class Kill(AgentCall):
    """Kills all that a command started, and answers when it is gone."""

    def __init__(self, cgroups: CommandCgroups, server: Server, number: int) -> None:
        super().__init__(server, number)
        self._cgroups = cgroups

    def start(self, request: Request) -> None:
        self._cgroups.kill(request["command"])
        self._check(request["command"])

    def _check(self, command: int) -> None:
        if self._cgroups.is_empty(command):
            self._cgroups.tidy()
            self.finish()
        else:
            self.server.loop.later(0.005, partial(self._check, command))
