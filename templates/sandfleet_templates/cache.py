"""The cache of built kits and images, which many processes share.

    FAMILY/KEY/        a finished entry; it appears by one rename, and never changes
    FAMILY/KEY.N/      the Nth refresh of it. The newest counts, and the others go once nobody holds them
    FAMILY/.lock       held by whoever builds in that family
    FAMILY/.scratch-*  a build under way, or leftovers if nobody holds the lock
    .refresh/          a cache of its own, in which a refresh builds

All locks are flocks, which the kernel drops when their holder dies.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sandfleet.errors import HostError
from sandfleet_templates.models import Progress
from sandfleet_templates.progress import heartbeat, silent

FORMAT = 1
_MANIFEST = "manifest.json"
_SCRATCH = ".scratch-"

Build = Callable[[Path, Path, Progress], Mapping[str, str]]
"""Fills its first folder, may use its second for temporary files, and returns facts for the manifest."""

_held: dict[Path, int] = {}  # the shared lock on each entry that this process was given
_held_guard = threading.Lock()


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    facts: Mapping[str, str]

    def file(self, name: str) -> Path:
        """One of the files that went through `stamp`."""
        return self.path / _stamped(name, self.facts["digest"])


@dataclass(frozen=True)
class CacheSlot:
    """The place of one entry. An entry that it returns stays on disk for as long as this process lives."""

    family: Path
    key: str
    title: str  # for messages, such as "the guest kit"
    keep: int = 1  # how many superseded entries stay though no process uses them

    @property
    def path(self) -> Path:
        return self._generation(max(self._generations(), default=0))

    def _generation(self, number: int) -> Path:
        return self.family.absolute() / (f"{self.key}.{number}" if number else self.key)

    def _generations(self) -> list[int]:
        suffixes = (
            path.suffix[1:] or "0" for path in self.family.glob(f"{self.key}*") if path.stem == self.key
        )
        return [int(suffix) for suffix in suffixes if suffix.isdecimal()]

    def remove_replaced(self) -> None:
        """Remove what a refresh has replaced, unless a process holds it or the family is busy."""
        with suppress(OSError), _opened(self.family / ".lock", os.O_RDWR | os.O_CREAT) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._remove(map(self._generation, sorted(self._generations())[:-1]))

    def find(self) -> CacheEntry | None:
        """The entry, if it is there and whole."""
        try:
            _hold(path := self.path)
            manifest = json.loads((path / _MANIFEST).read_bytes())
            if manifest["format"] != FORMAT:
                return None
            if any(os.lstat(path / name).st_size != size for name, size in manifest["sizes"].items()):
                return None
            return CacheEntry(path, dict(manifest["facts"]))
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def ensure(self, build: Build, progress: Progress) -> CacheEntry:
        """The entry, built first if need be."""
        if entry := self.find():
            return entry
        with self._translated_errors(), heartbeat(progress) as report, self._build_lock(report):
            if not self.find():
                self._build(build, report)
            if not (entry := self.find()):
                raise HostError(f"Something removed {self.title} from {self.family} as it was built.")
            self._prune()
            return entry

    def _build(self, build: Build, report: Progress) -> None:
        report(f"Building {self.title}")
        self._remove_leftovers()
        try:
            scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=self.path.parent))
            scratch.chmod(0o700)  # drops a shared folder's setgid bit, which images would inherit
            out, work = scratch / "out", scratch / "work"
            out.mkdir()
            work.mkdir()
            facts = build(out, work, report)
            shutil.rmtree(work, ignore_errors=True)  # now, so that the disk need not take it along with `out`
            _write_manifest(out, facts)
            with suppress(FileNotFoundError):
                self.path.rename(scratch / "damaged")
            out.rename(self.path)
        finally:
            self._remove_leftovers()

    def _remove_leftovers(self) -> None:
        for leftover in self.family.glob(f"{_SCRATCH}*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _prune(self) -> None:
        others = [path for path in self.family.iterdir() if path != self.path and path.name[0] != "."]
        others.sort(key=lambda path: path.stat().st_mtime, reverse=True)
        self._remove(others[self.keep :])

    def _remove(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with suppress(OSError), locked(path):
                path.rename(self.family / f"{_SCRATCH}{path.name}")
        self._remove_leftovers()

    @contextmanager
    def _build_lock(self, report: Progress) -> Iterator[None]:
        self.family.mkdir(parents=True, exist_ok=True)
        with _opened(self.family / ".lock", os.O_RDWR | os.O_CREAT) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                report(f"Waiting for another build of {self.title}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                cause = f"the disk that holds {self.family} is full. Free some space"
            else:
                cause = f"{error.filename or self.family}: {error.strerror or error}. Fix that"
            raise HostError(
                f"Cannot build {self.title}: {cause}, or set SANDFLEET_CACHE to another folder."
            ) from error


def release(entry: Path) -> None:
    """This process needs that entry no more. It goes if a refresh has replaced it."""
    _let_go(entry)
    CacheSlot(entry.parent, entry.stem, entry.name).remove_replaced()


def remove_replaced(cache: Path) -> None:
    """Remove the entries that were still held when a refresh replaced them, and no longer are."""
    for entry in _entries(cache):
        if entry.suffix:
            CacheSlot(entry.parent, entry.stem, entry.name).remove_replaced()


def _entries(cache: Path) -> list[Path]:
    found = (path.parent for depth in ("*/*", "stock/*/*") for path in cache.glob(f"{depth}/{_MANIFEST}"))
    return [path for path in found if not path.name.startswith(_SCRATCH)]


@contextmanager
def staging(cache: Path) -> Iterator[Path]:
    """An empty cache on the same file system, for builds that are to be `installed`."""
    slot = CacheSlot(cache / ".refresh", "", "a refresh")
    with slot._translated_errors(), slot._build_lock(silent):
        try:
            slot._remove_leftovers()
            (folder := slot.family.absolute() / f"{_SCRATCH}cache").mkdir()
            yield folder
        finally:
            slot._remove_leftovers()


@contextmanager
def installed(staged: Path, cache: Path) -> Iterator[None]:
    """Have the entries of `staged` replace those of `cache`, unless the block raises."""
    entries = _entries(staged)
    slots = [CacheSlot(cache / entry.parent.relative_to(staged), entry.name, entry.name) for entry in entries]
    with ExitStack() as held, ExitStack() as undo:
        for entry, slot in zip(entries, slots, strict=True):
            with slot._build_lock(silent):
                with suppress(FileNotFoundError):
                    _hold(old := slot.path)  # so that it is still there if this is undone
                    held.callback(_let_go, old)
                target = entry.rename(slot._generation(max(slot._generations(), default=-1) + 1))
            undo.callback(target.rename, entry)
            _let_go(entry)
        yield
        undo.pop_all()
    for slot in slots:
        slot.remove_replaced()


def fingerprint(*inputs: object) -> str:
    """A key for whatever is built from these inputs, which need a stable `repr`."""
    return hashlib.sha256(repr((FORMAT, inputs)).encode()).hexdigest()[:16]


def stamp(*files: Path) -> dict[str, str]:
    """Take the SHA-256 over the files' bytes, put it into their names, and return it as a fact.

    A rebuild gives other bytes. With other names too, they never pass for the parents of an old snapshot.
    """
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: total)
    for path in files:
        path.rename(path.with_name(_stamped(path.name, total.hexdigest())))
    return {"digest": total.hexdigest()}


def _stamped(name: str, digest: str) -> str:
    return f"{digest[:12]}-{name}"


def _hold(path: Path) -> None:
    with _held_guard, _opened(path, os.O_RDONLY | os.O_DIRECTORY) as folder:
        if path in _held and os.path.sameopenfile(_held[path], folder):
            return
        fcntl.flock(folder, fcntl.LOCK_SH)
        if path in _held:
            os.close(_held[path])
        _held[path] = os.dup(folder)
        with suppress(OSError):  # the time of last use orders pruning, but a read-only cache must work
            os.utime(folder)


def _let_go(path: Path) -> None:
    with _held_guard:
        if path in _held:
            os.close(_held.pop(path))


def _write_manifest(folder: Path, facts: Mapping[str, str]) -> None:
    files = [path for path in folder.rglob("*") if not path.is_symlink() and path.is_file()]
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in files}
    # A power cut leaves a small new file short, which `find` notices, but an image with holes.
    for name in (name for name, size in sizes.items() if size > 2**20):
        with _opened(folder / name, os.O_RDONLY) as file:
            os.fsync(file)
    manifest = {"format": FORMAT, "facts": dict(facts), "sizes": sizes}
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if any process holds a lock on the folder."""
    with _opened(folder, os.O_RDONLY | os.O_NOFOLLOW) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
