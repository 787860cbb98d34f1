"""Decide which of a download's links would lead out of its folder."""

import os
import re
import stat
import sys
from collections.abc import Mapping
from pathlib import Path

_MOST_LINKS = 40  # as many as Linux follows in one path
_NAME_SURROGATE = 0x20000000  # marks the reparse points of Windows that lead elsewhere, such as junctions
_ABSOLUTE = re.compile(r"/" if sys.platform != "win32" else r"/|.*[\\:]", re.DOTALL)

_Place = tuple[str, ...]


def is_link(found: os.stat_result) -> bool:
    return stat.S_ISLNK(found.st_mode) or bool(getattr(found, "st_reparse_tag", 0) & _NAME_SURROGATE)


def leaving(root: Path, links: Mapping[str, str]) -> set[str]:
    """The paths of those `links` that lead out of `root`, through each other or through what is there.

    Their folders must exist. A loop counts as leading out, since nothing shows that it does not.
    """
    return {path for path in links if not _Walk(root, links).stays_inside(path)}


class _Walk:
    def __init__(self, root: Path, links: Mapping[str, str]) -> None:
        self._root, self._links, self._followed = root, links, 0

    def stays_inside(self, path: str) -> bool:
        return self._follow(tuple(path.split("/")[:-1]), self._links[path]) is not None

    def _follow(self, place: _Place, target: str) -> _Place | None:
        """Where a link in the folder `place` leads, or None if that is or may become outside."""
        self._followed += 1
        if self._followed > _MOST_LINKS or _ABSOLUTE.match(target):
            return None
        # A later download can replace a file or a link with a link, which would give a `..` after it
        # another meaning. It cannot replace a folder.
        only_folders = True
        for name in target.split("/"):
            if name == "..":
                if not (place and only_folders):
                    return None
                place = place[:-1]
            elif name not in ("", "."):
                is_folder, link = self._look((*place, name))
                only_folders &= is_folder
                if (inner := (*place, name) if link is None else self._follow(place, link)) is None:
                    return None
                place = inner
        return place

    def _look(self, place: _Place) -> tuple[bool, str | None]:
        """Whether it is a folder, and its target if it is a link, once the new links are made."""
        name = "/".join(place)
        try:
            found = os.lstat(path := os.path.join(self._root, name))
            old = os.readlink(path).replace(os.sep, "/") if is_link(found) else None
        except (OSError, ValueError):
            return False, self._links.get(name)
        if old is None and stat.S_ISDIR(found.st_mode):
            return True, None
        return False, self._links.get(name, old)
