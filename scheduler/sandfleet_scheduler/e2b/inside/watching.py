"""The watches of E2B's file system service: as a stream, and as a watcher that is asked for its events."""

import posixpath
import time
from collections.abc import AsyncGenerator, Iterator

from pydantic import Field
from starlette.requests import ClientDisconnect

from sandfleet import FileEvent
from sandfleet.errors import NotFound, SandfleetError
from sandfleet.models.guest.files import readable

from ...api.middleware.calls import current
from ..errors import DeadlineExceeded
from ..messages import Message
from .entries import entry_info
from .filesystem import ROOT
from .rpc import Reply, RpcService
from .target import Target

service = RpcService("filesystem.Filesystem")

_LONGEST_TIMEOUT = 86400
_TYPES = {
    "created": ["CREATE"],
    "modified": ["WRITE"],
    "attributes": ["CHMOD"],
    "moved": ["RENAME"],
    "removed": ["REMOVE"],
    # We rename a finished file into place. E2B opens it there, gives it its owner, and writes it.
    "new": ["CREATE", "CHMOD", "WRITE"],
    "replaced": ["CHMOD", "WRITE"],
}


class _Watch(Message):
    path: str = ""
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False  # we watch any file system


class _OfWatcher(Message):
    watcher_id: str = Field("", max_length=256)


@service.streaming("WatchDir", _Watch, {"keepalive": {}})
async def watch(target: Target, asked: _Watch, timeout: float | None) -> AsyncGenerator[Reply, None]:
    """A longer timeout than a watch can have is left to the client."""
    path, began = await target.file_path(asked.path), time.monotonic()
    timeout = timeout if timeout and timeout <= _LONGEST_TIMEOUT else None
    starting = target.box.watch(
        path, recursive=asked.recursive, entries=asked.include_entry, timeout=timeout, user=ROOT
    )
    async with await starting as changes:
        yield {"start": {}}
        async for change in changes:
            for event in _events(change, changes.path):
                yield {"filesystem": event}
    if timeout and time.monotonic() - began >= timeout:
        raise DeadlineExceeded("the watch ran past its timeout")


@service.unary("CreateWatcher", _Watch)
async def create_watcher(target: Target, asked: _Watch) -> Reply:
    path = await target.file_path(asked.path)
    new = await target.box.start_watcher(
        path, recursive=asked.recursive, entries=asked.include_entry, user=ROOT
    )
    return {"watcherId": new.id}


@service.unary("GetWatcherEvents", _OfWatcher)
async def get_watcher_events(target: Target, asked: _OfWatcher) -> Reply:
    """The events of a poll that fails come with the next, also those around changes that were missed."""
    polls, which = target.session.front.services.ledger.polls, (target.box.id, asked.watcher_id)
    poll = await polls.begin(*which)
    try:
        watcher = await target.box.take_events(asked.watcher_id, key=poll.key)
    except NotFound:
        await polls.end(*which)
        raise
    if current.get().gone:
        raise ClientDisconnect
    changes = [each for each in watcher.events if each.kind != "missed"]
    if len(changes) < len(watcher.events) and not poll.gap_is_told:
        await polls.note_gap_told(*which, poll)
        raise _missed(watcher.path)
    await polls.end(*which)
    return {"events": [event for change in changes for event in _events(change, watcher.path)]}


@service.unary("RemoveWatcher", _OfWatcher)
async def remove_watcher(target: Target, asked: _OfWatcher) -> Reply:
    await target.box.stop_watcher(asked.watcher_id)
    return {}


def _missed(folder: str) -> SandfleetError:
    """E2B has no such event."""
    return SandfleetError(f"some changes in {folder!r:.200} were missed; list it to learn what is there")


def _events(change: FileEvent, folder: str) -> Iterator[Reply]:
    if change.kind == "missed":
        raise _missed(folder)
    name = readable(posixpath.relpath(posixpath.join("/", change.path), posixpath.join("/", folder)))
    entry = {"entry": entry_info(change.entry)} if change.entry else {}
    for kind in _TYPES[change.written or change.kind]:
        yield {"name": name, "type": f"EVENT_TYPE_{kind}", **entry}
