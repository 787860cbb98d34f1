"""Choose the objects that go to the guest, and pack them."""

import hashlib
import os
import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import HostError, InvalidRequest
from .. import checkout
from ..checkout import git
from ..notices import left_out_once
from . import settings


def lines(items: Iterable[bytes]) -> bytes:
    return b"".join(item + b"\n" for item in items)


def stored(kind: bytes, content: bytes = b"") -> bytes:
    """An object as git hashes it."""
    return b"%s %d\0%s" % (kind, len(content), content)


def object_id(algorithm: str, data: bytes) -> bytes:
    return hashlib.new(algorithm, data).hexdigest().encode()


@dataclass(frozen=True)
class Objects:
    """Objects of the repository at `folder`, and some that are `made` for the guest."""

    folder: Path
    names: Mapping[bytes, bytes]  # for each id, a path at which it occurs
    made: Mapping[bytes, bytes]
    complete: bool  # they refer to no object that is not among them


@dataclass(frozen=True)
class GitPack:
    """One upload. Its fields decide its bytes, so a batch knows it again without packing it."""

    store: Path
    algorithm: str
    git_folder: str  # in the archive
    listing: bytes
    made: tuple[bytes, ...]
    complete: bool

    @property
    def key(self) -> bytes:
        return hashlib.sha256(os.fsencode(f"{self.git_folder}\0{self.complete}\0") + self.listing).digest()

    def write(self, spool: Any) -> None:
        """Git packs in an empty repository that borrows the objects, so no setting changes the bytes."""
        with tempfile.TemporaryDirectory() as name:
            self._borrow(scratch := Path(name))
            alone = {"GIT_DIR": name, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
            options = "--quiet", "--threads=1", "--no-reuse-object", "--delta-base-offset"
            try:
                done = git(scratch, "pack-objects", *options, "pack", stdin=self.listing, env=alone)
            except InvalidRequest as error:
                raise HostError(f"cannot pack the history in {self.store}: {error}") from None
            stem = f"pack-{done.decode().strip()}"
            (scratch / f"{stem}.promisor").touch()  # tells git that what these objects refer to may be absent
            with tarfile.open(fileobj=spool, mode="w|", bufsize=256 * 1024) as tar:
                for suffix in (".pack", ".idx") if self.complete else (".pack", ".idx", ".promisor"):
                    member = tarfile.TarInfo(f"{self.git_folder}/objects/pack/{stem}{suffix}")
                    path = scratch / (stem + suffix)
                    member.size, member.mtime = path.stat().st_size, checkout.NO_TIME
                    with path.open("rb") as file:
                        tar.addfile(member, file)

    def _borrow(self, scratch: Path) -> None:
        files = {
            "HEAD": b"ref: refs/heads/main\n",
            "config": settings.render(settings.of_format(self.algorithm) | {b"core.bare": b"true"}),
            "objects/info/alternates": os.fsencode(self.store) + b"\n",
        }
        for data in self.made:
            name = object_id(self.algorithm, data).decode()
            files[f"objects/{name[:2]}/{name[2:]}"] = zlib.compress(data)
        (scratch / "refs").mkdir()
        for name, data in files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(data)


def _reached(folder: Path, starts: Iterable[bytes], *options: str) -> tuple[dict[bytes, bytes], bool]:
    """What `starts` hold, without their parents, and whether all of it is there. Nothing is fetched."""
    walk = "rev-list", "--objects", "--no-walk=unsorted", "--missing=print", "--ignore-missing"
    listed = git(folder, *walk, *options, "--stdin", stdin=lines(starts := list(starts))).split(b"\n")[:-1]
    names = {name: path for name, _, path in (line.partition(b" ") for line in listed) if name[:1] != b"?"}
    return names, len(names) == len(listed) and names.keys() >= set(starts)


def _with_staged(
    folder: Path, names: dict[bytes, bytes], complete: bool, staged: Iterable[bytes]
) -> tuple[dict[bytes, bytes], bool]:
    more, all_staged = _reached(folder, (name for name in staged if name not in names))
    if not (complete := complete and all_staged):
        left_out_once(
            f"the history of {folder} goes in without the files that this partial clone has not fetched"
        )
    return more | names, complete


def of_tree(folder: Path, commits: list[bytes], tags: list[bytes], staged: Iterable[bytes]) -> Objects:
    names, complete = _with_staged(folder, *_reached(folder, commits + tags), staged)
    return Objects(folder, names, {}, complete)


def of_subfolder(
    folder: Path, algorithm: str, commits: list[bytes], tags: list[bytes], staged: Iterable[bytes]
) -> tuple[Objects, dict[bytes, bytes]]:
    """Also gives, for each commit, one that stands for it and has the subfolder as its whole tree.

    So commits keep their ids and tags, and nothing of the rest of the repository is sent.
    """
    if not _reached(folder, commits, "--filter=blob:none")[1]:
        raise InvalidRequest(
            f"checkout {folder}: this partial clone lacks the trees that tell a subfolder's history; "
            "check out the repository's top, or clone with --filter=blob:none"
        )
    empty = object_id(algorithm, stored(b"tree"))
    found = git(folder, "cat-file", "--batch-check", stdin=lines(commit + b":./" for commit in commits))
    trees = [name if kind == b"tree" else empty for name, kind, *_ in map(bytes.split, found.splitlines())]
    made, replaced = {empty: stored(b"tree")}, {}
    for commit, tree, content in zip(commits, trees, _contents(folder, commits), strict=True):
        data = stored(b"commit", b"tree %s\n%s" % (tree, content.partition(b"\n")[2]))
        if (name := object_id(algorithm, data)) != commit:
            made[name], replaced[commit] = data, name
    names, _ = _with_staged(folder, *_reached(folder, (tree for tree in trees if tree != empty)), staged)
    names |= _reached(folder, commits + tags, "--filter=tree:0")[0]
    return Objects(folder, names, made, complete=False), replaced


def _contents(folder: Path, names: list[bytes]) -> Iterator[bytes]:
    data, end = git(folder, "cat-file", "--batch", stdin=lines(names)), -1
    for name in names:
        start = data.index(b"\n", data.index(name, end + 1)) + 1
        end = start + int(data[end + 1 : start].split()[2])
        yield data[start:end]


def split(objects: Objects, store: Path, algorithm: str, git_folder: str) -> Iterator[GitPack]:
    """The versions of a file stay together, so they compress well, and a new commit changes few packs."""
    found = git(objects.folder, "cat-file", "--batch-check=%(objectsize)", stdin=lines(objects.names))
    sizes = {
        os.fsdecode(path + b"\0" + name): int(size)
        for (name, path), size in zip(objects.names.items(), found.split(), strict=True)
    } | {f"\0{name.decode()}": len(data) for name, data in objects.made.items()}
    for part in checkout.parts(sizes):
        pairs = [os.fsencode(key).split(b"\0") for key in part]
        listing = lines(name + b" " + path for path, name in pairs)
        made = tuple(objects.made[name] for _, name in pairs if name in objects.made)
        yield GitPack(store, algorithm, git_folder, listing, made, objects.complete)
