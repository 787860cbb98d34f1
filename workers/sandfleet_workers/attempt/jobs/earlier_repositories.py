"""Clears the way for a checkout's `.git`.

A checkout removes only the files that an earlier one brought. But what commands have since left in `.git`,
such as tags, hooks and commit graphs, would be taken for a part of the new repository.
"""

import posixpath
from collections.abc import Iterable
from contextlib import closing

from sandfleet.models.spec.inputs import Input

from ...guest import Guest, GuestContext, GuestError


async def remove_earlier_repositories(guest: Guest, inputs: Iterable[Input], job: GuestContext) -> None:
    # A service's paths may be relative to its container's folder. The job's own folder may not exist yet.
    root = GuestContext("" if job.service else "/", "0", job.service)
    folders = (item.path for item in inputs if item.repository and not item.read_only)
    for path in sorted({posixpath.normpath(posixpath.join(job.cwd, each, ".git")) for each in folders}):
        found = await guest.stat(root, path)
        if found and found.kind != "file":  # unpacking replaces a file
            await _remove(guest, root, path)


async def _remove(guest: Guest, root: GuestContext, path: str) -> None:
    with closing(await guest.spawn(root, ["rm", "-rf", "--", path], env={}, pids=1)) as process:
        async for _ in process.output():
            pass
    if await guest.stat(root, path):
        raise GuestError(f"cannot replace {path}: it is read-only, or the image has no `rm`")
