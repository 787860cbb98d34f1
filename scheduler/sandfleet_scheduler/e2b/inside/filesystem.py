"""E2B's file system service. It acts as root: a user only says where home is, and who owns what is made."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from pydantic import Field

from sandfleet.errors import Conflict, InvalidRequest, NotFound

from ..errors import AlreadyExists
from ..messages import Message
from .entries import entry_info
from .rpc import Reply, RpcService
from .target import Target

service = RpcService("filesystem.Filesystem")

ROOT = "0"
_DEEPEST = 2048


class _Path(Message):
    path: str = ""


class _List(_Path):
    depth: int = Field(0, ge=0)


class _Move(Message):
    source: str = ""
    destination: str = ""


@service.unary("Stat", _Path)
async def stat(target: Target, asked: _Path) -> Reply:
    return {"entry": entry_info(await target.box.entry(await target.file_path(asked.path), user=ROOT))}


@service.listing("ListDir", _List, "entries")
async def list_folder(target: Target, asked: _List) -> AsyncGenerator[Reply, None]:
    path, depth = await target.file_path(asked.path), min(asked.depth or 1, _DEEPEST)
    async with aclosing(target.box.walk(path, depth=depth, user=ROOT)) as entries:
        async for entry in entries:
            yield entry_info(entry)


@service.unary("MakeDir", _Path)
async def make_folder(target: Target, asked: _Path) -> Reply:
    path = await target.file_path(asked.path)
    try:
        made = await target.box.mkdir(path, exist_ok=False, as_root=True, user=target.user)
    except Conflict:
        with suppress(NotFound):  # then the cause is another, such as a full disk
            found = await target.box.entry(path, user=ROOT)
            if "folder" in (found.kind, found.target_kind):
                raise AlreadyExists(f"the folder {found.path!r:.200} already exists") from None
            raise InvalidRequest(f"{found.path!r:.200} already exists, and is not a directory") from None
        raise
    return {"entry": entry_info(made)}


@service.unary("Move", _Move)
async def move(target: Target, asked: _Move) -> Reply:
    source, destination = await target.file_path(asked.source), await target.file_path(asked.destination)
    return {"entry": entry_info(await target.box.move(source, destination, as_root=True, user=target.user))}


@service.unary("Remove", _Path)
async def remove(target: Target, asked: _Path) -> Reply:
    """With all that is in it. That nothing is there is no error."""
    if not asked.path:  # which would be the user's home
        raise InvalidRequest("path: is empty")
    path = await target.file_path(asked.path)
    with suppress(NotFound):
        await target.box.remove(path, recursive=True, user=ROOT)
    return {}
