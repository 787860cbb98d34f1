"""Lets every user run git in the repositories that arrive as root's.

Git refuses another user's repository, since its hooks would run with the caller's rights. Root gains nothing
that way. A plain user would, so their repositories stay refused to others.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator

MARKERS = (".git", "HEAD")  # an entry of such a name may show a repository
MAX_MARKERS = 10_000

# Git reads the system's configuration under the prefix that it was built for.
_OTHER_PREFIXES = ("/usr/local", "/opt/conda")
_MAX_CONFIG = 1 << 20

_is_on = True


def switch_off() -> None:
    """For a build's step, whose layer would otherwise keep the list."""
    global _is_on
    _is_on = False


def trust(folders: Iterable[str]) -> None:
    # To git, a final /* stands for all beneath.
    entries = dict.fromkeys(config_entry(folder) for folder in folders if not folder.endswith("/*"))
    if not _is_on or not entries:
        return
    prefixes = [prefix for prefix in _OTHER_PREFIXES if os.path.exists(f"{prefix}/bin/git")]
    for prefix in ("", *prefixes):
        with contextlib.suppress(OSError):  # the inputs are in place, whatever the image has here
            os.makedirs(f"{prefix}/etc", exist_ok=True)
            _append(f"{prefix}/etc/gitconfig", entries)


def find(markers: Iterable[str]) -> Iterator[str]:
    """The folders that git asks about: a working tree, and when it clones one, its .git folder."""
    for marker in markers:
        folder, name = os.path.split(marker)
        if name == "HEAD" and os.path.isdir(f"{folder}/objects"):
            yield os.path.realpath(folder)
            folder, name = os.path.split(folder)
        if name == ".git":
            yield os.path.realpath(folder)


def config_entry(folder: str) -> bytes:
    quoted = os.fsencode(folder).replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
    return b'\tdirectory = "%s"\n' % quoted


def _append(path: str, entries: Iterable[bytes]) -> None:
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o644)
    try:
        present = set((config := os.read(fd, _MAX_CONFIG)).splitlines(keepends=True))
        if len(config) < _MAX_CONFIG and (new := [entry for entry in entries if entry not in present]):
            os.write(fd, b"".join([b"\n[safe]\n", *new]))
    finally:
        os.close(fd)
