"""Incremental archives, in which a folder may list the names that it has. Others in it have been deleted."""

import tarfile
from collections.abc import Iterable, Iterator

from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.nodes import Names, split

_LISTED_FOLDER = b"D"

Entry = tuple[tarfile.TarInfo, Iterator[bytes]]


def pruning(entries: Iterable[Entry], names: Names, budget: Budget) -> Iterator[Entry]:
    """The same entries as those of a plain archive. What a folder does not list is removed from `names`."""
    for info, content in entries:
        if info.type == _LISTED_FOLDER:
            budget.text(info.size)
            listed = set(b"".join(content).split(b"\0"))
            if (folder := names.find(split(info.name), follow=False)) and folder.children:
                folder.children = {name: node for name, node in folder.children.items() if name in listed}
            info.type = tarfile.DIRTYPE
        yield info, content
