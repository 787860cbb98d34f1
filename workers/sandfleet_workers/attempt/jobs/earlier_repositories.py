"""Clears the way for a checkout's `.git`.

A checkout removes only the files that an earlier one brought. But what commands have since left in `.git`,
such as tags, hooks and commit graphs, would be taken for a part of the new repository.
"""

import posixpath
from collections.abc import Iterable
from contextlib import closing

from sandfleet.models.spec import Input
from sandfleet_store.input_paths import absolute_path

from ...guest import Guest, GuestContext, GuestError

_ROOT = GuestContext("/", "0")


async def remove_earlier_repositories(guest: Guest, inputs: Iterable[Input], cwd: str) -> None:
    folders = {absolute_path(item.path, cwd) for item in inputs if item.repository and not item.read_only}
    for path in sorted(posixpath.join(folder, ".git") for folder in folders):
        found = await guest.stat(_ROOT, path)
        if found and found.kind != "file":  # unpacking replaces a file
            await _remove(guest, path)


async def _remove(guest: Guest, path: str) -> None:
    with closing(await guest.spawn(_ROOT, ["rm", "-rf", path], env={}, pids=1)) as process:
        async for _ in process.output():
            pass
    if await guest.stat(_ROOT, path):
        raise GuestError(f"cannot replace {path}: it is read-only, or the image has no `rm`")
