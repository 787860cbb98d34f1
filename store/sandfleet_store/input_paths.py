"""Whether a job's inputs and files can all be placed, as far as their paths alone tell."""

import posixpath
from bisect import bisect_left
from collections.abc import Iterable

from sandfleet.models.spec.machine import MachineSpec

# Stands for the template's folder, which the server does not know. No absolute path leads into it.
_UNKNOWN = "/\0" * 16


def absolute_path(path: str, cwd: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(cwd, path)).lstrip("/")


def path_conflict(spec: MachineSpec, cwd: str | None = None) -> str | None:
    """The cause if they cannot. `cwd` is the absolute working folder, where that is known."""
    cwd = cwd or posixpath.join(_UNKNOWN, spec.cwd or ".")
    known = [item for item in spec.inputs if not item.job]  # an artifact may be a file or a folder
    folders = [item.path for item in known if item.archive or item.source.endswith("/")]
    files = [item.path for item in known if not (item.archive or item.source.endswith("/"))]
    files += spec.files
    fixed = [item.path for item in spec.inputs if item.read_only]
    writable = [*(item.path for item in spec.inputs if not item.read_only), *spec.files]
    if any(absolute_path(path, cwd) == "/" for path in fixed):
        return "a read-only input cannot be placed at /"
    if found := _nested(fixed, writable, cwd):
        return f"the input at {found[1]} would be hidden by the read-only one at {found[0]}"
    for path in files:
        if posixpath.basename(path) in ("", ".", ".."):
            return f"{path} is a folder, so no file can be written there"
    if found := _nested(files, [".", *folders, *map(posixpath.dirname, files)], cwd):
        return f"{found[0]} cannot be both a file and a folder"
    return None


def _nested(outer: Iterable[str], inner: Iterable[str], cwd: str) -> tuple[str, str] | None:
    """One of `outer`, and one of `inner` that is at its place or beneath it."""
    places = sorted((absolute_path(path, cwd) + "/", path) for path in inner)
    for path in outer:
        start = absolute_path(path, cwd) + "/"
        if (at := bisect_left(places, (start, ""))) < len(places) and places[at][0].startswith(start):
            return path, places[at][1]
    return None
