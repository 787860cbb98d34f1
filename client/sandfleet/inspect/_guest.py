"""Commands and files of one sandbox, with the results and errors that Inspect expects."""

import asyncio
import errno
import json
import os
import posixpath
import secrets
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUserUnsupportedError,
)

from .. import (
    AsyncSandbox,
    Conflict,
    FileStatus,
    Forbidden,
    InvalidRequest,
    LogChunk,
    NotFound,
    TooLarge,
    Undelivered,
)
from ..models.guest import processes

# Below the 128 commands that a sandbox runs at once.
MOST_COMMANDS = 100
# A longer command travels as a file, since the server limits the size of a request.
_LONGEST_INLINE = 256 * 1024
_FILE_TIMEOUT = 600
_CANNOT_RUN = 126
# The image's PATH may lead to folders that an untrusted user can write to.
_SYSTEM = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}
_READ = 'exec cat -- "$1"'
_WRITE = '[ -d "$2" ] || mkdir -p -- "$2" && exec tee -- "$1" > /dev/null'
_ERRNO_OF = {os.strerror(number): number for number in errno.errorcode}


class Place(NamedTuple):
    """Where an environment's commands run. `cwd` and `user` replace those of the service's container."""

    service: str | None = None
    cwd: str = ""
    user: str | None = None


class _Tail:
    """The last `limit` bytes of a stream."""

    def __init__(self, limit: int) -> None:
        self._limit, self._data, self._cut = limit, bytearray(), False

    def add(self, data: bytes) -> None:
        self._data += data
        if len(self._data) > self._limit:
            del self._data[: -self._limit]
            self._cut = True

    def text(self) -> str:
        whole = self._data.lstrip(bytes(range(0x80, 0xC0))) if self._cut else self._data  # no half character
        return whole.decode(errors="replace")


def _os_error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _failed(message: str) -> ExecResult[str]:
    return ExecResult(success=False, returncode=_CANNOT_RUN, stdout="", stderr=f"{message}\n")


def _refuse_nul(*texts: str) -> None:
    """In the words of Python's own error, which Inspect passes to the model instead of ending the sample."""
    if any("\0" in text for text in texts):
        raise ValueError("embedded null byte")


def _was_refused(end: processes.ExecResult) -> bool:
    """The guest did not start it. Its `reason` is only words, so another call must find the cause."""
    return end.exit_code == _CANNOT_RUN and bool(end.reason)


async def service_error(box: AsyncSandbox, service: str) -> InvalidRequest | None:
    """Why the service cannot be entered, if it cannot. Any container that runs has a root to look at."""
    try:
        await box.stat("/", service=service)
    except InvalidRequest as error:
        return error
    return None


class InspectCommands:
    """Files are read and written by a command, so that the guest's kernel enforces the user's permissions."""

    def __init__(self, box: AsyncSandbox, place: Place, turns: asyncio.Semaphore) -> None:
        """All the environments of a sandbox share its `turns`."""
        self._box, self._place, self._turns = box, place, turns

    async def exec(
        self,
        argv: list[str],
        stdin: str | bytes | None,
        cwd: str | None,
        env: dict[str, str],
        user: str | None,
        timeout: int | None,
    ) -> ExecResult[str]:
        _refuse_nul(*argv, cwd or "", *env.values())
        tails = {name: _Tail(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE) for name in ("stdout", "stderr")}
        options = {"stdin": stdin, "cwd": cwd or None, "env": env, "user": user, "timeout": timeout or None}
        try:
            if cwd and not await self._look(cwd):  # the sandbox would make it
                return _failed(f"{cwd}: {os.strerror(errno.ENOENT)}")
            command = await self._spill(argv, user) if len(json.dumps(argv)) > _LONGEST_INLINE else argv
            end = await self._run(command, lambda chunk: tails[chunk.stream].add(chunk.data), **options)
        except (InvalidRequest, TooLarge) as error:
            return _failed(f"cannot start the command: {error}")
        stdout, stderr = (tail.text() for tail in tails.values())
        if end.timed_out:
            message = f"the command did not end within {timeout} s"
            raise SandboxTimeoutError(message, stdout + stderr or None, reason="command")
        if (end.exit_code, stderr) == (_CANNOT_RUN, f"{argv[0]}: {os.strerror(errno.EACCES)}\n"):
            raise _os_error(errno.EACCES, argv[0])
        if end.reason and end.reason not in stderr:
            stderr += f"sandfleet: {end.reason}\n"
        return ExecResult(success=not end.exit_code, returncode=end.exit_code, stdout=stdout, stderr=stderr)

    async def read(self, path: str, user: str | None) -> bytes:
        limit, content = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE, bytearray()
        too_large = OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)

        def keep(chunk: LogChunk) -> None:
            if chunk.stream == "stdout":
                content.extend(chunk.data)
            if len(content) > limit:  # it has grown, or has no size, as under /proc
                raise too_large

        if (found := await self._check(path, user, needs=0o444)) and found.size > limit:
            raise too_large
        await self._file_command(_READ, path, user, None, keep)
        return bytes(content)

    async def write(self, path: str, contents: str | bytes, user: str | None) -> None:
        if path.endswith("/"):
            raise _os_error(errno.EISDIR, path)
        await self._check(path, user, needs=0o222)
        await self._file_command(_WRITE, path, user, contents, lambda _: None)

    async def _look(self, path: str) -> FileStatus | None:
        try:
            return await self._box.stat(posixpath.join(self._place.cwd, path), service=self._place.service)
        except (NotFound, InvalidRequest):  # what is tried next gives the cause
            return None

    async def _check(self, path: str, user: str | None, *, needs: int) -> FileStatus | None:
        """Inspect expects a file that nobody may read or write to be refused, even where the default user is
        root. A caller who names root gets root's powers."""
        _refuse_nul(path)
        if not path:
            raise _os_error(errno.ENOENT, path)
        if found := await self._look(path):
            if found.kind == "folder":
                raise _os_error(errno.EISDIR, path)
            if user is None and not found.mode & needs:
                raise _os_error(errno.EACCES, path)
        return found

    async def _file_command(
        self,
        script: str,
        path: str,
        user: str | None,
        stdin: str | bytes | None,
        on_output: Callable[[LogChunk], None],
    ) -> None:
        if user == "":
            raise SandboxUserUnsupportedError("the user's name is empty")
        operand = posixpath.join(".", path)  # or "-" would be standard input
        argv = ["/bin/sh", "-c", script, "sh", operand, posixpath.dirname(operand)]
        end = await self._run(argv, on_output, stdin=stdin, env=_SYSTEM, user=user, timeout=_FILE_TIMEOUT)
        if end.timed_out:
            raise SandboxTimeoutError(f"{path}: not done within {_FILE_TIMEOUT} s", reason="command")
        if not end.exit_code:
            return
        complaint = end.stderr[-1000:].decode(errors="replace").strip()
        if _was_refused(end):
            await self._check_user(self._place.user if user is None else user)
        if number := _ERRNO_OF.get(complaint.rpartition(": ")[2]):
            raise _os_error(number, path)
        raise OSError(f"{path}: {end.reason or complaint or f'exit code {end.exit_code}'}")

    async def _spill(self, argv: list[str], user: str | None) -> list[str]:
        script = f"/tmp/.sandfleet-command-{secrets.token_hex(16)}"
        text, place = f'/bin/rm -f "$0"\nexec {shlex.join(argv)}\n', self._place
        await self._box.write(script, text, mode=0o600, user=user or place.user, service=place.service)
        return ["/bin/sh", script]

    async def _run(
        self, argv: list[str], on_output: Callable[[LogChunk], None], **options: Any
    ) -> processes.ExecResult:
        def output(chunk: LogChunk) -> None:
            if chunk.stream == "notice":  # an error of the sample, since a gap could change its score
                raise Undelivered(f"sandbox {self._box.id}: {chunk.data.decode()}")
            on_output(chunk)

        place = self._place
        options["cwd"] = posixpath.join(place.cwd, options.get("cwd") or "") or None
        options["user"] = place.user if options["user"] is None else options["user"]
        try:
            async with self._turns:
                end = await self._box.exec(argv, on_output=output, service=place.service, **options)
        except Forbidden as error:
            raise PermissionError(errno.EACCES, str(error)) from None
        if _was_refused(end) and place.service and (cause := await service_error(self._box, place.service)):
            raise Conflict(str(cause))
        return end

    async def _check_user(self, user: str | None) -> None:
        try:
            await self._box.user(user, service=self._place.service)
        except InvalidRequest as error:
            if error.subcode == "no_user":
                raise SandboxUserUnsupportedError(str(error)) from None
