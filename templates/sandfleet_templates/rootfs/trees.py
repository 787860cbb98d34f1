"""Copies from a tree of names, in an image or in a tar, into an image that is being made."""

import stat
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

from sandfleet_templates.rootfs.builder import ImageBuilder
from sandfleet_templates.rootfs.nodes import Names, Node, Parts, walk


class ReadableTree(Protocol):
    names: Names

    def content(self, node: Node) -> Iterator[bytes]: ...


def copy_tree(
    builder: ImageBuilder,
    place: Parts,
    tree: ReadableTree,
    top: Node,
    adjust: Callable[[Node], None] = lambda node: None,
) -> None:
    """Lay `top` and all beneath it over `place`. A folder at `place`, and any link to one, stays."""
    builder.names.begin_layer(whiteouts=False)
    copies: dict[Node, Node] = {}  # so that hard links stay such
    for parts, node in ((), top), *walk(top):
        path = [*place, *parts]
        old = builder.names.find(path) if node.children is not None else None
        if old and old.children is not None and not (parts and old is builder.names.find(path, follow=False)):
            continue
        if node not in copies:
            copies[node] = copy = replace(node, children=None if node.children is None else {})
            if stat.S_ISREG(node.mode):
                builder.fill(copy, tree.content(node))
            adjust(copy)
        builder.put(path, copies[node])


def head(tree: ReadableTree, node: Node | None, limit: int) -> bytes:
    """The start of a file, or nothing if it is no file."""
    data = b""
    for chunk in tree.content(node) if node and node.size else ():
        if len(data := data + chunk) >= limit:
            break
    return data[:limit]
