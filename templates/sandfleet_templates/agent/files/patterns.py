"""Finds what artifact patterns match. Unlike `glob`, it never follows a link, and can be interrupted."""

import os
import stat
import warnings  # noqa: F401  (`re` imports it on demand, when nothing can be imported any more)
from collections.abc import Iterator
from fnmatch import fnmatchcase


def matches(pattern: str, cwd: str) -> Iterator[str | None]:
    """Yield the absolute path of each match and of all beneath it, and None for a step without one."""
    start, parts = anchor(pattern, cwd)
    stack = [(start, 0)]
    visited = set()
    while stack:
        path, depth = step = stack.pop()
        if step in visited:  # several `**` reach a place in many ways
            continue
        visited.add(step)
        if depth == len(parts):
            yield path
            stack += [(child, depth) for child in _children(path, cwd)]
            continue
        yield None
        part = parts[depth]
        if part == "**":
            stack += [(child, depth) for child in _children(path, cwd) if _is_folder(child, cwd)]
            if _is_folder(path, cwd):
                stack.append((path, depth + 1))
        elif any(magic in part for magic in "*?["):
            stack += [(child, depth + 1) for child in _children(path, cwd) if _fits(child, part)]
        elif _is_folder(path, cwd) and os.path.lexists(child := os.path.join(path, part)):
            stack.append((child, depth + 1))


def anchor(pattern: str, cwd: str) -> tuple[str, list[str]]:
    """Split a pattern into the folder where it starts, which is taken literally, and its other parts."""
    start = "/" if pattern.startswith("/") else cwd
    parts = [part for part in os.path.normpath(pattern).split("/") if part not in ("", ".")]
    while parts and parts[0] == "..":
        start, parts = os.path.dirname(start), parts[1:]
    return start, parts


def _fits(path: str, part: str) -> bool:
    name = os.path.basename(path)
    return name == part or fnmatchcase(name, part)


def _is_folder(path: str, cwd: str) -> bool:
    """The way to the working folder is the one place where links count: the command took it too."""
    try:
        return stat.S_ISDIR(os.stat(path, follow_symlinks=f"{cwd}/".startswith(f"{path}/")).st_mode)
    except OSError:
        return False


def _children(path: str, cwd: str) -> list[str]:
    """Reversed, so that a stack gives them back in order."""
    try:
        names = os.listdir(path) if _is_folder(path, cwd) else []
    except OSError:
        return []
    return [os.path.join(path, name) for name in sorted(names, reverse=True)]
