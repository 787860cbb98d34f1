"""Remember the files and folders that a batch has uploaded, so that each is read once and not once a job."""

import functools
import hashlib
import itertools
import sys
import time
from collections.abc import Hashable, Iterable
from pathlib import Path

from . import checkout, history
from .inputs import FolderOptions
from .packing import LocalInput

_REMEMBERED, _CHECKOUTS_REMEMBERED = 4096, 16
# A file system's clock is coarse: a file written just now can change again and keep its time.
_SETTLED_NS = 2 * 10**9
# The server drops an upload that no job has used for long, so it is asked again now and then.
_TRUSTED_FOR = 3600.0


class SharedInputs:
    """What the jobs of one batch have uploaded. With `watch`, a source that has changed is read again.

    `without` are the batch's own outputs: inside an input, they would make every item new on each run.
    """

    def __init__(self, *, watch: bool, without: Iterable[Path] = ()) -> None:
        split = checkout.split if watch else functools.lru_cache(_CHECKOUTS_REMEMBERED)(checkout.split)
        archives = history.archives if watch else functools.lru_cache(_CHECKOUTS_REMEMBERED)(history.archives)
        self.folders = FolderOptions(
            touch=True, without=frozenset(path.resolve() for path in without), split=split, history=archives
        )
        self._watch = watch
        self._known: dict[Hashable, tuple[str, float]] = {}

    def key(self, local: LocalInput) -> Hashable | None:
        """None for what must be read every time."""
        if isinstance(local.content, bytes):
            return hashlib.sha256(local.content).digest()
        if isinstance(local.content, history.GitPack):
            return local.content.key
        if not isinstance(local.content, Path):
            return None
        source = local.content.absolute(), local.names, local.dated
        if not self._watch:
            return source
        state = _state(local.content, local.names)
        return state and (source, state)

    def recall(self, key: Hashable) -> str | None:
        found = self._known.pop(key, None)
        if found is None or (self._watch and time.monotonic() - found[1] > _TRUSTED_FOR):
            return None
        self._known[key] = found
        return found[0]

    def remember(self, key: Hashable, source: str) -> None:
        self._known[key] = source, time.monotonic()
        if len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]


def _state(source: Path, names: tuple[str, ...] | None) -> bytes | None:
    digest, settled = hashlib.sha256(), time.time_ns() - _SETTLED_NS
    try:
        paths = map(source.joinpath, names) if names else source.rglob("*") if source.is_dir() else ()
        inside = ((path, path.lstat()) for path in paths)
        for path, found in itertools.chain([(source, source.stat())], inside):
            # On Windows, st_ctime is when the file was made.
            changed = found.st_mtime_ns if sys.platform == "win32" else found.st_ctime_ns
            if changed > settled:
                return None
            digest.update(ascii((str(path), found.st_ino, found.st_size, changed)).encode())
    except OSError:
        return None
    return digest.digest()
