"""Inode numbers. A node keeps the one it has, since a new one would change its folder's blocks too."""

from collections.abc import Iterable
from itertools import count

from sandfleet_templates.rootfs.nodes import Node

ROOT, FIRST_INODE = 2, 11
_UNUSED_SHARE, _UNUSED_ANYWAY = 4, 1024  # up to a quarter more numbers than nodes, or this many


class Numbering:
    def __init__(self, numbered: Iterable[Node] = ()) -> None:
        # A copy of a node has its number too, so the number alone does not show who owns it.
        self._owners = {node.number: node for node in numbered}

    def assign(self, root: Node) -> tuple[list[Node], dict[Node, Node]]:
        """Number what is new, and count links. Returns all nodes, and the parent of each folder."""
        nodes, parents = _count_links(root)
        owners = {node.number: node for node in nodes if self._owners.get(node.number) is node}
        owners[ROOT], root.number = root, ROOT
        new = []
        for node in nodes:
            if owners.get(node.number) is node:
                continue
            if node.replaces in self._owners and node.replaces not in owners:
                owners[node.replaces], node.number = node, node.replaces
            else:
                new.append(node)
        # New nodes go to the table's end, where they change one run of blocks and not many.
        first, needed = max(FIRST_INODE, max(owners) + 1), FIRST_INODE + len(nodes) - 1
        if first + len(new) > needed + max(needed // _UNUSED_SHARE, _UNUSED_ANYWAY):
            first, new = FIRST_INODE, [owners.pop(high) for high in sorted(owners) if high >= needed] + new
        for node, number in zip(new, (free for free in count(first) if free not in owners), strict=False):
            owners[number], node.number = node, number
        self._owners = owners
        return nodes, parents


def _count_links(root: Node) -> tuple[list[Node], dict[Node, Node]]:
    """Folders come first, the shallow before the deep, so that those which changes touch lie together."""
    root.links = 2
    folders, parents, files = [root], {root: root}, dict[Node, None]()
    for folder in folders:  # grows on the way
        for _, node in sorted((folder.children or {}).items()):
            if node.children is None:
                node.links = node.links + 1 if node in files else 1
                files[node] = None
            else:
                folders.append(node)
                parents[node], node.links = folder, 2
                folder.links += 1
    return [*folders, *files], parents
