"""What a server can ask of a session. Each answers with a document, or with a stream of bytes."""

import asyncio
import base64
import json
import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass

from pydantic import BaseModel

from sandfleet.errors import Conflict, Forbidden, InvalidRequest, NotFound
from sandfleet.models.guest.files import (
    FileQuery,
    ListQuery,
    MakeFolder,
    Move,
    NewWatcher,
    Remove,
    SearchQuery,
    TakeEvents,
    UserQuery,
    WatchQuery,
)
from sandfleet.models.guest.processes import (
    ConnectionSpec,
    FileStatus,
    InputQuery,
    OutputQuery,
    PathQuery,
    ProcessList,
    ProcessSpec,
    ReadQuery,
    Signal,
    Terminal,
    UploadQuery,
)

from ...guest import GuestContext
from ...masking import Masker, Masks
from .command import SessionCommand
from .outbox import Outbox
from .session import SandboxSession
from .state import OutputPiece
from .tunnel import READER

_STREAMS = {1: "stdout", 2: "stderr"}


@dataclass(frozen=True)
class ActionRequest:
    session: SandboxSession
    id: str  # of the process or connection
    query: Mapping[str, str]
    body: bytes
    chunks: AsyncIterator[bytes]  # in place of the body, for the action that streams it


@dataclass(frozen=True)
class EventStream:
    """JSON lines. A client tells from the last one whether it has them all."""

    lines: AsyncGenerator[bytes, None]


Answer = BaseModel | EventStream | AsyncGenerator[bytes, None] | None


def _line(stream: str, cursor: int, **fields: object) -> bytes:
    return json.dumps({"stream": stream, "cursor": cursor, **fields}).encode() + b"\n"


def output_line(piece: OutputPiece) -> bytes:
    return _line(_STREAMS[piece.stream], piece.end, data=base64.b64encode(piece.data).decode())


async def output_events(
    id: str,
    outbox: Outbox,
    reading: OutputQuery,
    conclude: Callable[[], Mapping[str, object]],
    render: Callable[[OutputPiece], bytes] = output_line,
) -> AsyncGenerator[bytes, None]:
    cursor = reading.cursor
    async with aclosing(outbox.read(reading)) as batches:
        async for batch in batches:
            if not batch:
                yield _line("alive", cursor, id=id)
                continue
            dropped = batch[0].start - cursor
            lines = [_line("dropped", batch[0].start, size=dropped)] if dropped else []
            lines += map(render, batch)
            cursor = batch[-1].end
            yield b"".join(lines)
    yield (
        _line("end", cursor, **conclude()) if outbox.over and cursor == outbox.end else _line("pause", cursor)
    )


def _output(command: SessionCommand, reading: OutputQuery) -> EventStream:
    def conclude() -> Mapping[str, object]:
        command.facts.delivered = True
        return {"process": command.status.model_dump(mode="json")}

    return EventStream(output_events(command.facts.id, command.outbox, reading, conclude))


async def start(asked: ActionRequest) -> Answer:
    reading = OutputQuery.parse(asked.query)
    command = await asked.session.start(ProcessSpec.model_validate_json(asked.body), background=True)
    if reading.hold:
        command.outbox.hold(reading.reader, 0, reading.hold)
    await command.await_pid()
    return command.status


async def execute(asked: ActionRequest) -> Answer:
    reading = OutputQuery.parse(asked.query)
    return _output(await asked.session.start(ProcessSpec.model_validate_json(asked.body)), reading)


async def processes(asked: ActionRequest) -> Answer:
    return ProcessList(processes=[command.status for command in asked.session.commands.values()])


async def process(asked: ActionRequest) -> Answer:
    return asked.session.command(asked.id).status


async def output(asked: ActionRequest) -> Answer:
    return _output(asked.session.command(asked.id), OutputQuery.parse(asked.query))


async def write_input(asked: ActionRequest) -> Answer:
    return await asked.session.command(asked.id).inbox.put(InputQuery.parse(asked.query), asked.body)


async def kill(asked: ActionRequest) -> Answer:
    command = asked.session.command(asked.id)
    await command.kill()
    return command.status


async def signal(asked: ActionRequest) -> Answer:
    command = asked.session.command(asked.id)
    await command.signal(Signal.model_validate_json(asked.body).number)
    return command.status


async def resize(asked: ActionRequest) -> Answer:
    command = asked.session.command(asked.id)
    await command.resize(Terminal.model_validate_json(asked.body))
    return command.status


async def connect(asked: ActionRequest) -> Answer:
    spec = ConnectionSpec.model_validate_json(asked.body)
    await asked.session.connect(spec)
    return spec


async def send(asked: ActionRequest) -> Answer:
    tunnel = asked.session.tunnel(asked.id)
    with tunnel.used():
        return await tunnel.inbox.put(InputQuery.parse(asked.query), asked.body)


async def receive(asked: ActionRequest) -> Answer:
    tunnel = asked.session.tunnel(asked.id)
    reading = OutputQuery.parse(asked.query).model_copy(update={"reader": READER, "hold": math.inf})
    if reading.cursor < tunnel.outbox.start:
        raise Conflict(f"connection {asked.id} has been read past the cursor {reading.cursor}")

    async def lines() -> AsyncGenerator[bytes, None]:
        events = output_events(asked.id, tunnel.outbox, reading, lambda: {"error": tunnel.failure})
        with tunnel.used():
            async with aclosing(events):
                async for line in events:
                    yield line

    return EventStream(lines())


async def disconnect(asked: ActionRequest) -> Answer:
    asked.session.tunnel(asked.id).close()
    return None


def _context(session: SandboxSession, where: PathQuery) -> GuestContext:
    return session.defaults.in_service(where.service).context(user=where.user)


async def _stat(session: SandboxSession, where: PathQuery) -> FileStatus:
    found = await session.guest.stat(_context(session, where), where.path)
    if found is None:
        raise NotFound(f"the sandbox has no file or folder {where.path!r:.200}")
    return FileStatus(kind=found.kind, size=found.size, mode=found.mode)


async def stat(asked: ActionRequest) -> Answer:
    return await _stat(asked.session, PathQuery.parse(asked.query))


async def read(asked: ActionRequest) -> Answer:
    session, what = asked.session, ReadQuery.parse(asked.query)
    wanted = "folder" if what.archive else "file"
    if (await _stat(session, what)).kind != wanted:
        raise InvalidRequest(f"{what.path!r:.200} in the sandbox is not a {wanted}")
    guest, context, masks = session.guest, _context(session, what), session.masks

    def chunks(margin: int = 0) -> AsyncGenerator[bytes, None]:
        if what.archive:
            return guest.pack(context, what.path)
        start = max(what.offset - margin, 0)
        length = None if what.length is None else what.offset - start + what.length + margin
        return guest.read_file(context, what.path, start, length)

    if not masks:
        return chunks()
    # Read twice: once an answer has begun, a refusal could only cut it off, with no word of the cause.
    # A range may hold just a part of a secret, which line breaks can make three times as long.
    async for _ in _without_secrets(chunks(3 * masks.longest), masks, what.path):
        pass
    return _without_secrets(chunks(), masks, what.path)


async def _without_secrets(
    chunks: AsyncGenerator[bytes, None], masks: Masks, path: str
) -> AsyncGenerator[bytes, None]:
    masker = Masker(masks)
    async with aclosing(chunks):
        async for chunk in chunks:
            clean = masker.feed(chunk)
            if masker.found:
                break
            yield clean
    rest = masker.flush()
    if masker.found:
        raise Forbidden(f"{path!r:.200} in the sandbox contains a secret, so it is withheld")
    yield rest


async def write(asked: ActionRequest) -> Answer:
    guest, what = asked.session.guest, UploadQuery.parse(asked.query)
    context = _context(asked.session, what)
    if what.archive:
        await guest.unpack(context, what.path, asked.chunks, keep_owner=not what.user)
    else:
        keep = {"keep_mode": not what.mode, "keep_owner": not what.user}
        mode, xattrs = int(what.mode or "644", 8), json.loads(what.xattrs or "{}")
        await guest.write_file(context, what.path, asked.chunks, mode=mode, xattrs=xattrs, **keep)
    return None


async def entry(asked: ActionRequest) -> Answer:
    return await asked.session.files.entry(FileQuery.parse(asked.query))


async def entries(asked: ActionRequest) -> Answer:
    return await asked.session.files.entries(ListQuery.parse(asked.query))


async def mkdir(asked: ActionRequest) -> Answer:
    return await asked.session.files.change("mkdir", MakeFolder.model_validate_json(asked.body))


async def move(asked: ActionRequest) -> Answer:
    change = Move.model_validate_json(asked.body)
    return await asked.session.files.change("move", change, target=change.target)


async def remove(asked: ActionRequest) -> Answer:
    return await asked.session.files.change("remove", Remove.model_validate_json(asked.body))


async def search(asked: ActionRequest) -> Answer:
    return await asked.session.files.search(SearchQuery.parse(asked.query))


async def watch(asked: ActionRequest) -> Answer:
    async def lines() -> AsyncGenerator[bytes, None]:
        async with aclosing(asked.session.files.watch(WatchQuery.parse(asked.query))) as events:
            async for event in events:
                yield event.model_dump_json(exclude_defaults=True).encode() + b"\n"

    return EventStream(lines())


async def start_watcher(asked: ActionRequest) -> Answer:
    return await asked.session.files.start_watcher(NewWatcher.model_validate_json(asked.body))


async def take_events(asked: ActionRequest) -> Answer:
    return await asked.session.files.take_events(asked.id, TakeEvents.model_validate_json(asked.body).key)


async def stop_watcher(asked: ActionRequest) -> Answer:
    await asked.session.files.stop_watcher(asked.id)
    return None


async def user(asked: ActionRequest) -> Answer:
    return await asked.session.files.user(UserQuery.parse(asked.query))


async def stay(asked: ActionRequest) -> Answer:
    """Keep the sandbox from idling for as long as the server keeps this response open."""

    async def lines() -> AsyncGenerator[bytes, None]:
        yield _line("alive", 0)
        await asyncio.Future()

    return EventStream(lines())


ACTIONS: Mapping[str, Callable[[ActionRequest], Awaitable[Answer]]] = {
    action.__name__: action
    for action in (
        *(start, execute, processes, process, output, write_input, kill, signal, resize),
        *(connect, send, receive, disconnect),
        *(entry, entries, mkdir, move, remove, search, watch),
        *(start_watcher, take_events, stop_watcher, user),
        *(stat, read, write, stay),
    )
}
STREAMS_ITS_BODY = write.__name__
