"""Turns a folder into an ext4 image, with any owners, and without privileges or mounts."""

import os
import stat
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from sandfleet.errors import HostError
from sandfleet_templates import process, system
from sandfleet_templates.rootfs import ImageBuilder
from sandfleet_templates.rootfs.nodes import Node
from sandfleet_templates.rootfs.tar import chunks
from sandfleet_templates.tree import Owner, Tree

_BLOCK = 4096
_INODE = 256
# Spelled out, since the host's mke2fs.conf may ask for features that the guest's kernel lacks.
_FEATURES = "none,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,large_file,huge_file,dir_nlink"


def write_template_image(tree: Tree, image: Path) -> None:
    """Write a read-only image in the layout of `rootfs`, which the templates that are built on it keep."""
    linked: dict[tuple[int, int], Node] = {}
    with ImageBuilder(image, now=int(tree.path.stat().st_mtime) * 10**9) as builder:
        for name, status in _entries(tree.path):
            if (node := linked.get(inode := (status.st_dev, status.st_ino))) is None:
                node = Node(status.st_mode, *tree.owners.get(name, Owner()), int(status.st_mtime) * 10**9)
                if stat.S_ISDIR(node.mode):
                    node.children = {}
                elif stat.S_ISLNK(node.mode):
                    node.target = os.fsencode(os.readlink(tree.path / name))
                elif stat.S_ISREG(node.mode):
                    with open(tree.path / name, "rb", buffering=0) as file:
                        builder.fill(node, chunks(file))
                else:
                    node.start = os.major(status.st_rdev) << 20 | os.minor(status.st_rdev)
                if node.children is None:
                    linked[inode] = node
            builder.put(os.fsencode(name).split(b"/"), node)
        builder.finish()


def _entries(top: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Sorted and depth first, with each folder's own entries together, as a guest tends to read them."""
    pending = [""]
    while pending:
        folder = pending.pop()
        found = [(folder + name, (top / folder / name).lstat()) for name in sorted(os.listdir(top / folder))]
        yield from found
        pending += [f"{name}/" for name, status in reversed(found) if stat.S_ISDIR(status.st_mode)]


def write_image(tree: Tree, image: Path, *, spare: int = 0) -> None:
    """Have mke2fs write a sparse image with no journal and about `spare` free bytes."""
    files = {str(path.relative_to(tree.path)): path.lstat() for path in tree.path.rglob("*")}
    inodes = len(files) + 256 + spare // 16384
    blocks = sum(status.st_size // _BLOCK + 1 for status in files.values()) + inodes * _INODE // _BLOCK
    blocks += blocks // 20 + 1024 + spare // _BLOCK
    image.touch()
    layout = ["-b", str(_BLOCK), "-I", str(_INODE), "-N", str(inodes), "-m", "0", "-O", _FEATURES]
    options = ["-q", "-F", "-t", "ext4", "-E", "root_owner=0:0,no_copy_xattrs,nodiscard"]
    process.run([system.program("mke2fs"), *options, *layout, "-d", tree.path, image, str(blocks)])
    _edit(image, ["rmdir /lost+found", *_chown_commands(files, tree.owners)])


def _chown_commands(files: Mapping[str, os.stat_result], owners: Mapping[str, Owner]) -> Iterator[str]:
    for name, status in files.items():
        owner = owners.get(name, Owner())
        if owner == (status.st_uid, status.st_gid):
            continue
        if "\n" in name or "\r" in name:
            raise HostError(f"Cannot set the owner of {name!r} in an image: its name has a line break.")
        quoted = name.replace('"', '""')
        yield f'sif "/{quoted}" uid {owner.uid}'
        yield f'sif "/{quoted}" gid {owner.gid}'


def _edit(image: Path, commands: list[str]) -> None:
    # debugfs exits with 0 whatever happens. All is well if it only names itself and echoes the commands.
    errors: list[str] = []

    def collect(line: str) -> None:
        if not line.startswith(("debugfs: ", "debugfs 1.")):
            errors.append(line)

    with tempfile.NamedTemporaryFile(dir=image.parent) as script:
        script.write(os.fsencode("\n".join([*commands, ""])))
        script.flush()
        process.run([system.program("debugfs"), "-w", "-f", script.name, image], on_line=collect)
    if errors:
        process.raise_if_disk_full(errors)
        raise HostError(f"debugfs could not edit {image.name}: {errors[0]}")
