"""Copies from a tree of names, in an image or in a tar, into an image that is being made."""

import os
import stat
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Protocol

from sandfleet.errors import InvalidRequest
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.builder import ImageBuilder
from sandfleet_templates.rootfs.nodes import Names, Node, Parts, walk
from sandfleet_templates.rootfs.tar import Section, chunks, members
from sandfleet_templates.rootfs.unpack import unpack


class ReadableTree(Protocol):
    names: Names

    def content(self, node: Node) -> Iterator[bytes]: ...


def _offset(info: tarfile.TarInfo, content: Iterator[bytes]) -> int:
    """The `Store` that leaves content where it is."""
    if info.issparse():
        raise InvalidRequest(f"{info.name!r:.200} is stored as a sparse file. Pack it without --sparse.")
    return info.offset_data


class Listing:
    """The files of an uncompressed tar, by name. It reads the file once, which must then stay open."""

    def __init__(self, file: IO[bytes], budget: Budget, what: str, now: int = 0) -> None:
        file.flush()
        self._file = file
        self.names = Names(budget, now)
        whole = Section(file, 0, os.fstat(file.fileno()).st_size)
        unpack(members(whole, budget, what), self.names, _offset, budget)

    def content(self, node: Node) -> Iterator[bytes]:
        return chunks(Section(self._file, node.start, node.size))


def copy_tree(builder: ImageBuilder, place: Parts, tree: ReadableTree, top: Node) -> None:
    """Put `top` and all beneath it at `place`, as they are."""
    builder.names.begin_layer(whiteouts=False)
    copies: dict[Node, Node] = {}  # so that hard links stay such
    for parts, node in ((), top), *walk(top):
        if node not in copies:
            copies[node] = copy = replace(node, children=None if node.children is None else {})
            if stat.S_ISREG(node.mode):
                builder.fill(copy, tree.content(node))
        builder.put([*place, *parts], copies[node])


def head(tree: ReadableTree, node: Node | None, limit: int) -> bytes:
    """The start of a file, or nothing if it is no file."""
    data = b""
    for chunk in tree.content(node) if node and node.size else ():
        if len(data := data + chunk) >= limit:
            break
    return data[:limit]
