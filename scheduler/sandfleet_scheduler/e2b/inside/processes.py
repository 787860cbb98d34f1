"""E2B's process service: commands and terminals, which it knows by their process ids."""

import base64
import shlex
import signal
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Literal

from pydantic import Field

from sandfleet import AsyncProcess, ProcessStatus
from sandfleet.errors import InvalidRequest, NotFound, SandfleetError
from sandfleet_store.runtime.aio import uncancellable

from ..errors import DeadlineExceeded
from ..messages import Message
from .rpc import Reply, RpcService
from .target import Target

service = RpcService("process.Process")

_KEEP_ALIVE: Reply = {"event": {"keepalive": {}}}
_LONGEST_TIMEOUT = 30 * 86400
_NOT_FOUND = 127
_END_KEPT = timedelta(seconds=30)  # as on E2B
_AWAIT_READER = 15.0  # short, since nobody can detach from it after a pause or this server's end


class _Size(Message):
    cols: int = 80
    rows: int = 24


class _Pty(Message):
    size: _Size = _Size()


class _Config(Message):
    cmd: str
    args: list[str] = Field([])
    envs: dict[str, str] = Field({})
    cwd: str = ""


class _Start(Message):
    process: _Config
    pty: _Pty | None = None
    stdin: bool = True


class _Selector(Message):
    pid: int = 0


class _OfProcess(Message):
    process: _Selector


class _Update(_OfProcess):
    pty: _Pty | None = None


class _Bytes(Message):
    stdin: bytes = b""
    pty: bytes = b""


class _Input(_OfProcess):
    input: _Bytes = _Bytes()


class _Signal(_OfProcess):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL", 15, 9]


@service.streaming("Start", _Start, _KEEP_ALIVE)
async def start(target: Target, asked: _Start, timeout: float | None) -> AsyncGenerator[Reply, None]:
    """As on E2B, the process outlives its client's connection, but not its timeout."""
    config = asked.process
    spawn = partial(
        target.box.spawn,
        env=config.envs,
        cwd=await _folder(target, config.cwd),
        user=target.user,
        timeout=timeout and min(timeout, _LONGEST_TIMEOUT),
        interactive=asked.stdin,
        terminal=(asked.pty.size.rows, asked.pty.size.cols) if asked.pty else None,
        followed=_AWAIT_READER,
    )
    process = await spawn([config.cmd, *config.args])
    if config.cmd == "/bin/bash" and _status(process).exit_code == _NOT_FOUND and not _status(process).pid:
        process = await spawn(["/bin/sh", *config.args])  # the SDKs name bash, which not every template has
    if not (status := _status(process)).pid and not status.running:
        cause = status.reason or (await process.wait()).stderr.decode(errors="replace").strip()
        raise InvalidRequest(cause or f"{config.cmd!r:.200} could not be started")
    try:
        async with aclosing(_events(process, status, 0)) as events:
            async for event in events:
                yield event
    finally:
        if _status(process).running:
            await uncancellable(_detach(process))


@service.streaming("Connect", _OfProcess, _KEEP_ALIVE)
async def connect(target: Target, asked: _OfProcess, timeout: float | None) -> AsyncGenerator[Reply, None]:
    """Its output from now on. Of one that has just ended, how it did."""
    process, status = await _find(target, asked, or_ended=True)
    async with aclosing(_events(process, status, status.output_size)) as events:
        async for event in events:
            yield event


@service.unary("List", Message)
async def list_processes(target: Target, asked: Message) -> Reply:
    running = [each for each in await target.box.processes() if each.running and each.pid]
    return {"processes": [{"pid": each.pid, "config": _config_of(each)} for each in running]}


@service.unary("Update", _Update)
async def update(target: Target, asked: _Update) -> Reply:
    process, _ = await _find(target, asked)
    if asked.pty:
        await process.resize(asked.pty.size.rows, asked.pty.size.cols)
    return {}


@service.unary("SendInput", _Input)
async def send_input(target: Target, asked: _Input) -> Reply:
    process, status = await _find(target, asked)
    if asked.input.stdin if status.terminal else asked.input.pty:
        has, use = ("a", "`pty`") if status.terminal else ("no", "`commands`")
        raise InvalidRequest(f"process {status.pid} has {has} terminal, so send its input through {use}")
    if not status.input_open:
        raise InvalidRequest(
            f"the stdin of process {status.pid} is closed; start it with `stdin` set to true"
        )
    await process.write(asked.input.stdin or asked.input.pty)
    return {}


@service.unary("CloseStdin", _OfProcess)
async def close_stdin(target: Target, asked: _OfProcess) -> Reply:
    process, status = await _find(target, asked)
    if status.terminal:
        raise InvalidRequest(f"process {status.pid} has a terminal, so send it Ctrl-D (0x04) instead")
    await process.close_input()
    return {}


@service.unary("SendSignal", _Signal)
async def send_signal(target: Target, asked: _Signal) -> Reply:
    process, _ = await _find(target, asked)
    await (process.kill() if asked.signal in ("SIGNAL_SIGKILL", 9) else process.signal(signal.SIGTERM))
    return {}


async def _folder(target: Target, given: str) -> str:
    """The native API would make one that is missing."""
    path = await target.path(given)
    if given:
        try:
            await target.box.stat(path)
        except NotFound:
            raise InvalidRequest(f"cwd {given!r:.200} does not exist") from None
    return path


def _status(process: AsyncProcess) -> ProcessStatus:
    assert process.last_status
    return process.last_status


async def _detach(process: AsyncProcess) -> None:
    with suppress(SandfleetError):
        await process.detach()


async def _find(
    target: Target, asked: _OfProcess, *, or_ended: bool = False
) -> tuple[AsyncProcess, ProcessStatus]:
    for status in reversed(await target.box.processes()):  # the latest with this pid
        has_just_ended = status.finished_at and datetime.now(UTC) - status.finished_at < _END_KEPT
        if status.pid == asked.process.pid and (status.running or (or_ended and has_just_ended)):
            return target.box.process(status.id), status
    raise NotFound(f"process with pid {asked.process.pid} not found")


def _config_of(status: ProcessStatus) -> Reply:
    try:
        cmd, *args = shlex.split(status.command)
    except ValueError:  # it was cut short inside quotes
        cmd, *args = status.command.split(maxsplit=3)
    return {
        "cmd": cmd,
        "args": args,
        "envs": status.env or {},
        "cwd": None if status.cwd == "." else status.cwd,
    }


async def _events(process: AsyncProcess, status: ProcessStatus, cursor: int) -> AsyncGenerator[Reply, None]:
    def data(stream: str, content: bytes) -> Reply:
        return {"event": {"data": {"pty" if status.terminal else stream: base64.b64encode(content).decode()}}}

    yield {"event": {"start": {"pid": status.pid or 0}}}
    async with aclosing(process.logs(follow=True, notices=True, cursor=cursor)) as chunks:
        async for chunk in chunks:
            is_notice = chunk.stream == "notice"
            yield (
                data("stderr", b"sandfleet: %s\n" % chunk.data)
                if is_notice
                else data(chunk.stream, chunk.data)
            )
    if (end := _status(process)).timed_out:
        raise DeadlineExceeded("the command ran past its timeout, and was killed")
    if not end.signal and (notes := "".join(f"sandfleet: {each}\n" for each in _notes(end))):
        yield data("stderr", notes.encode())
    yield {"event": {"end": _ending(end)}}


def _notes(end: ProcessStatus) -> list[str]:
    """The SDKs' exception for a failed command shows only its stderr."""
    return [*([end.reason] if end.reason else []), *([denial(end.denied)] if end.denied else [])]


def denial(denied: list[str]) -> str:
    return (
        f"this sandbox was denied {', '.join(denied)}. It has no internet by default: name hosts in its "
        "`network` under `allow_out`, or ask the fleet's operator to set `e2b_allow`"
    )


def _ending(end: ProcessStatus) -> dict[str, Any]:
    if end.signal:
        text = f"signal: {(signal.strsignal(end.signal) or str(end.signal)).lower()}"
        return {"exitCode": -1, "status": text, "error": "; ".join([text, *_notes(end)])}
    text = f"exit status {end.exit_code}"
    return {
        "exitCode": end.exit_code,
        "exited": True,
        "status": text,
        "error": text if end.exit_code else None,
    }
