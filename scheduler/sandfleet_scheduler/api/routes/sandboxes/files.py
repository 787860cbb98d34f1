"""Lists, changes, searches and watches the files of a sandbox. Each route resumes a frozen one."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Response
from fastapi.responses import StreamingResponse

from sandfleet.models.guest.files import (
    WATCHER_ID,
    FileEntry,
    FilePage,
    FileQuery,
    ListQuery,
    MakeFolder,
    Move,
    NewWatcher,
    Remove,
    SandboxUser,
    SearchPage,
    SearchQuery,
    TakeEvents,
    UserQuery,
    WatcherStatus,
    WatchQuery,
    readable,
)

from ...sandbox_proxy import Proxy
from ...streams import NDJSON, streaming

router = APIRouter(prefix="/sandboxes/{sandbox_id}", tags=["sandbox files"])

WatcherId = Annotated[str, Path(pattern=WATCHER_ID)]


@router.get("/entry", response_model=FileEntry)
async def get_entry(where: Annotated[FileQuery, Query()], sandbox: Proxy) -> Response:
    """What is at a path, as a listing shows it."""
    return await sandbox.call("entry", options=where)


@router.get("/list", response_model=FilePage)
async def list_files(what: Annotated[ListQuery, Query()], sandbox: Proxy) -> Response:
    """What is in a folder, in the order of the names. Read on while `next` is set."""
    await sandbox.audit_file("sandbox.list", what)
    return await sandbox.call("entries", options=what)


@router.post("/mkdir", response_model=FileEntry)
async def make_folder(change: MakeFolder, sandbox: Proxy) -> Response:
    """Make a folder, with any that are missing above it."""
    await sandbox.audit_file("sandbox.mkdir", change, as_root=change.as_root or None)
    return await sandbox.call("mkdir", body=change)


@router.post("/move", response_model=FileEntry)
async def move_file(change: Move, sandbox: Proxy) -> Response:
    """Give a file or folder another path. It replaces a file there, and missing folders are made."""
    await sandbox.audit_file(
        "sandbox.move", change, target=readable(change.target), as_root=change.as_root or None
    )
    return await sandbox.call("move", body=change)


@router.post("/remove", status_code=204)
async def remove_file(change: Remove, sandbox: Proxy) -> None:
    """Remove a file, a link or a folder. No link in it is followed."""
    await sandbox.audit_file("sandbox.remove", change)
    await sandbox.call("remove", body=change)


@router.get("/search", response_model=SearchPage)
async def search_files(what: Annotated[SearchQuery, Query()], sandbox: Proxy) -> Response:
    """The lines that match, in a text file or in all beneath a folder. Read on while `next` is set."""
    sandbox.hold_open()
    await sandbox.audit_file("sandbox.search", what)
    return await sandbox.call("search", options=what)


@router.get("/watch", **streaming(NDJSON))
async def watch_files(what: Annotated[WatchQuery, Query()], sandbox: Proxy) -> StreamingResponse:
    """One JSON line for each change in a folder, from the line `ready` on.

    If the last line is not `end`, as after a freeze, ask again and then list the folder.
    """
    sandbox.hold_open()
    await sandbox.audit_file("sandbox.watch", what)
    return await sandbox.stream("watch", NDJSON, options=what)


@router.post("/watchers", response_model=WatcherStatus)
async def start_watcher(new: NewWatcher, sandbox: Proxy) -> Response:
    """Watch a folder with no open request. Its events wait in the sandbox, also through a freeze."""
    await sandbox.audit_file("sandbox.watch", new)
    return await sandbox.call("start_watcher", body=new)


@router.post("/watchers/{watcher_id}/take", response_model=WatcherStatus)
async def take_watcher_events(
    watcher_id: WatcherId, sandbox: Proxy, taking: TakeEvents | None = None
) -> Response:
    """The events since the last such request. This does not wait for any."""
    return await sandbox.call("take_events", id=watcher_id, body=taking or TakeEvents())


@router.delete("/watchers/{watcher_id}", status_code=204)
async def stop_watcher(watcher_id: WatcherId, sandbox: Proxy) -> None:
    """End it, and discard its events."""
    await sandbox.call("stop_watcher", id=watcher_id)


@router.get("/user", response_model=SandboxUser)
async def get_sandbox_user(who: Annotated[UserQuery, Query()], sandbox: Proxy) -> Response:
    """A user's numbers and home folder."""
    return await sandbox.call("user", options=who)
