"""Which files of a tree a source of COPY or ADD names."""

import hashlib
import posixpath
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sandfleet.errors import InvalidRequest
from sandfleet.models.dockerfile.patterns import PathRule, PathRules, compile_glob, has_wildcards
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.nodes import Node, decode, split, walk
from sandfleet_templates.rootfs.trees import ReadableTree

_MAX_MATCHES = 100_000


class SelectedEntry(NamedTuple):
    parts: tuple[bytes, ...]
    node: Node
    is_wanted: bool  # if not, it is a folder on the way to what is


@dataclass(frozen=True)
class SourceSelection:
    """A file, or a folder with those of its entries that are copied."""

    tree: ReadableTree
    name: bytes
    top: Node
    entries: Sequence[SelectedEntry] = ()
    may_unpack: bool = False

    def identity(self) -> str:
        """A hash of all that it copies, except the times."""
        total = hashlib.sha256(repr((self.name, self.may_unpack)).encode())
        links: dict[Node, int] = {}
        for parts, node, is_wanted in (SelectedEntry((), self.top, True), *self.entries):
            device = node.start * (stat.S_ISCHR(node.mode) or stat.S_ISBLK(node.mode))
            inode = node.mode, node.uid, node.gid, node.size, node.target, node.xattrs, device
            total.update(repr((parts, is_wanted, links.setdefault(node, len(links)), *inode)).encode())
            for chunk in self.tree.content(node) if node.size else ():
                total.update(chunk)
        return total.hexdigest()


def select(
    tree: ReadableTree, source: str, excludes: Iterable[str], budget: Budget, *, parents: bool = False
) -> list[SourceSelection]:
    """With `parents`, paths keep their folders, or those that follow a `/./`."""
    found = _matches(tree, source) if not (parents and has_wildcards(source)) else []
    included = None
    if parents:
        top, pivot, rest = source.partition("/./")
        top, rest = (top, rest) if pivot else ("", source)
        found = _matches(tree, top)
        if pattern := posixpath.normpath(f"/{rest}").lstrip("/"):
            included = PathRules([PathRule(compile_glob(pattern), False)])
    excluded = PathRules(map(PathRule.parse, excludes))
    if has_wildcards(source) and not parents:  # a file that it matches is excluded by its name
        found = [
            (name, node)
            for name, node in found
            if node.children is not None
            or not excluded.selects(excluded.deciding(decode(name), PathRules.NONE))
        ]
    return [
        SourceSelection(tree, name, node, list(_entries(node, included, excluded, budget)))
        for name, node in found
    ]


def whole(tree: ReadableTree, top: Node) -> SourceSelection:
    return SourceSelection(tree, b"", top, [SelectedEntry(parts, node, True) for parts, node in walk(top)])


def _matches(tree: ReadableTree, pattern: str) -> list[tuple[bytes, Node]]:
    """Each with its own name. A link that is named is followed, within the tree."""
    paths: list[list[bytes]] = [[]]
    for part in split(pattern):
        if has_wildcards(text := decode(part)):
            fits = compile_glob(text).fullmatch
            folders = [(path, tree.names.find(path)) for path in paths]
            paths = [
                [*path, name]
                for path, folder in folders
                for name in sorted(folder.children or () if folder else ())
                if fits(decode(name))
            ]
        else:
            paths = [[*path, part] for path in paths]
        if len(paths) > _MAX_MATCHES:
            raise InvalidRequest(
                f"{pattern!r:.200} matches more than {_MAX_MATCHES} paths; copy their folder"
            )
    nodes = [(path, tree.names.find(path) or tree.names.find(path, follow=False)) for path in paths]
    found = [(path[-1] if path else b"", node) for path, node in nodes if node]
    if not found and not has_wildcards(pattern):
        raise InvalidRequest(f"there is no {pattern!r:.200} to copy, or .dockerignore excludes it")
    return found


def _entries(
    top: Node, included: PathRules | None, excluded: PathRules, budget: Budget
) -> Iterator[SelectedEntry]:
    """Sorted, each folder before its content."""
    pending: list[tuple[tuple[bytes, ...], Node, int, int]]
    pending = [((name,), node, PathRules.NONE, PathRules.NONE) for name, node in _reversed(top)]
    unsent: list[SelectedEntry] = []  # the folders above, as far as nothing in them was wanted yet
    while pending:
        budget.entry()
        budget.check()
        parts, node, including, excluding = pending.pop()
        while unsent and len(unsent[-1].parts) >= len(parts):
            unsent.pop()
        excluding = excluded.deciding(path := decode(b"/".join(parts)), excluding)
        including = included.deciding(path, including) if included else including
        if not excluded.selects(excluding) and (not included or included.selects(including)):
            yield from (*unsent, SelectedEntry(parts, node, True))
            unsent = []
        elif node.children:
            unsent.append(SelectedEntry(parts, node, False))
        if not excluded.selects_all_beneath(excluding):
            pending += [((*parts, name), child, including, excluding) for name, child in _reversed(node)]


def _reversed(folder: Node) -> list[tuple[bytes, Node]]:
    return sorted((folder.children or {}).items(), reverse=True)
