"""Incremental archives, in which a folder may list the names that it has. Others in it have been deleted."""

import tarfile
from collections.abc import Iterable, Iterator

from sandfleet.errors import InvalidRequest
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.nodes import Names, split

_LISTED_FOLDER = b"D"
_LONGEST_NAME = 255

Entry = tuple[tarfile.TarInfo, Iterator[bytes]]


def pruning(entries: Iterable[Entry], names: Names, budget: Budget) -> Iterator[Entry]:
    """The same entries as those of a plain archive. What a folder does not list is removed from `names`."""
    for info, content in entries:
        if info.issparse():  # it could stand for any number of zeros
            raise InvalidRequest(f"{info.name!r:.200} is stored as a sparse file.")
        if info.type == _LISTED_FOLDER:
            if (folder := names.find(split(info.name), follow=False)) and (had := folder.children):
                folder.children = {name: had[name] for name in _names_in(content, budget) if name in had}
            info.type = tarfile.DIRTYPE
        yield info, content


def _names_in(listing: Iterator[bytes], budget: Budget) -> Iterator[bytes]:
    rest = b""
    for chunk in listing:
        budget.text(len(chunk))
        *names, rest = (rest[: _LONGEST_NAME + 1] + chunk).split(b"\0")
        yield from names
    yield rest
