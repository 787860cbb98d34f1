"""The guest's index: what is staged on the runner, without the times and inodes of the runner's files."""

import hashlib
import struct
from pathlib import Path
from typing import NamedTuple

from ..checkout import filters, git
from .packs import object_id, stored

SUBMODULE = 0o160000
# The flags of an entry, and its extended flags. See gitformat-index(5).
_ASSUME_UNCHANGED, _EXTENDED, _LONGEST_NAME = 0x8000, 0x4000, 0xFFF
_SKIP_WORKTREE, _INTENT_TO_ADD = 0x4000, 0x2000


class GitIndexEntry(NamedTuple):
    path: bytes
    mode: int
    object: bytes
    flags: int
    extended: int


def read(folder: Path, algorithm: str) -> list[GitIndexEntry]:
    """The entries beneath `folder`, with paths that start there."""
    listed = [line.split(b"\t", 1) for line in _records(folder, "ls-files", "-z", "--stage", "-v")]
    empty_tree, empty_file = (object_id(algorithm, stored(kind)) for kind in (b"tree", b"blob"))
    against_nothing = "--cached", "--ita-invisible-in-index", "--name-only", "--relative", empty_tree.decode()
    added = set(_records(folder, "diff-index", "-z", *against_nothing))
    filtered = _unchanged_and_filtered(folder, [path for about, path in listed if about[:1] not in b"Ss"])
    entries = []
    for about, path in listed:
        tag, mode, name, stage = about.split()
        flags = int(stage) << 12 | (_ASSUME_UNCHANGED if tag.islower() or path in filtered else 0)
        extended = _SKIP_WORKTREE if tag in b"Ss" else 0
        if name == empty_file and stage == b"0" and path not in added:
            extended |= _INTENT_TO_ADD
        entries.append(GitIndexEntry(path, int(mode, 8), name, flags, extended))
    return entries


def _records(folder: Path, *arguments: str) -> list[bytes]:
    return git(folder, *arguments).split(b"\0")[:-1]


def _unchanged_and_filtered(folder: Path, paths: list[bytes]) -> set[bytes]:
    """The guest lacks filters such as Git LFS, without which it would take their files for changed."""
    if not (filtered := set(filters(folder, paths))):
        return filtered
    start = len("XY ") + len(git(folder, "rev-parse", "--show-prefix").removesuffix(b"\n"))
    status = _records(folder, "status", "-z", "--no-renames", "-uno", "--ignore-submodules", ".")
    return filtered - {line[start:] for line in status if line[1:2] != b" "}


def render(entries: list[GitIndexEntry], algorithm: str) -> bytes:
    """Git compares the content of an entry that has no size, so the first `git status` is right."""
    version = 3 if any(entry.extended for entry in entries) else 2
    data = bytearray(struct.pack(">4sII", b"DIRC", version, len(entries)))
    for path, mode, name, flags, extended in entries:
        flags |= min(len(path), _LONGEST_NAME)
        record = struct.pack(">24xI12x", mode) + bytes.fromhex(name.decode())
        record += struct.pack(">HH", flags | _EXTENDED, extended) if extended else struct.pack(">H", flags)
        data += record + path + bytes(8 - (len(record) + len(path)) % 8)
    return bytes(data) + hashlib.new(algorithm, data).digest()
