"""Does on the host what the agent of revision 0 cannot. Snapshots of 0.1.0 have it in their memory."""

import posixpath
import re
from contextlib import closing
from typing import TYPE_CHECKING

from sandfleet_templates.agent.files.writing import kept_mode
from sandfleet_workers.guest.context import GuestContext
from sandfleet_workers.guest.errors import GuestError

if TYPE_CHECKING:
    from sandfleet_workers.guest.guest import Guest

_ROOT = GuestContext("/", "0")
_LONGEST_ANSWER = 100


async def keep_attributes(
    guest: "Guest", context: GuestContext, path: str, mode: int, *, keep_mode: bool, keep_owner: bool
) -> tuple[GuestContext, str, int]:
    """The context, path and mode with which a write leaves a file's mode and owner as they are."""
    found = await guest.stat(context, path)
    if not found or found.kind != "file":
        return context, path, mode
    if keep_mode:
        mode = kept_mode(found.mode, mode)
    if keep_owner:
        path = posixpath.join(context.cwd, path)
        context = GuestContext("/", await _owner(guest, path))
    return context, path, mode


async def _owner(guest: "Guest", path: str) -> str:
    """That agent tells no file's owner, so the image's own program has to."""
    output = b""
    with closing(await guest.spawn(_ROOT, ["stat", "-Lc", "%u:%g", path], env={}, pids=1)) as process:
        async for _, data in process.output():
            if len(output := output + data) > _LONGEST_ANSWER:
                break
    if not re.fullmatch(rb"\d+:\d+\n", output):
        raise GuestError(
            f"cannot write {path}: its owner is unknown, as the image has no `stat`; give a user"
        )
    return output.decode().strip()
