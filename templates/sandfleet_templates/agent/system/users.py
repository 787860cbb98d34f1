"""Finds users in the image's own files. The C library's lookup would load code from the image."""

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from ..server import CallRefused

_MAX_ID = 2**32 - 2

Table = list[list[str]]


class GuestUser(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    name: str | None = None  # if the image has one for it


ROOT = GuestUser(0, 0, (0,), "/root", "root")
USER_NAMES: dict[int, str] = {}
GROUP_NAMES: dict[int, str] = {}


def find_user(user: str, added_groups: Iterable[str] = ()) -> GuestUser:
    """Resolve `name`, `uid`, or either with `:group` or `:gid`. `added_groups` are names or numbers too."""
    return resolve(user, *_tables(_version_of("/etc/passwd"), _version_of("/etc/group")), added_groups)


def load_names() -> None:
    """Fill the two tables of names by id. Only a child does, so the agent keeps none."""
    tables = _tables(_version_of("/etc/passwd"), _version_of("/etc/group"))
    for names, table in zip((USER_NAMES, GROUP_NAMES), tables, strict=True):
        names.update({0: "root"} | {int(row[2]): row[0][:256] for row in reversed(table)})


def resolve(user: str, passwd: Table, groups: Table, added_groups: Iterable[str] = ()) -> GuestUser:
    name, _, group = user.partition(":")
    if row := _find(name, passwd):
        login, uid, gid, home = row[0], int(row[2]), int(row[3]), row[5] or "/"
    elif name in ("root", "0"):
        login, uid, gid, home = "root", 0, 0, ROOT.home
    else:
        login, uid, gid, home = None, _number(name, "user"), 0, "/"
    if group:
        gid = _gid(group, groups)
    # As in a container, one who names a group has no other.
    others = {int(row[2]) for row in groups if not group and login in row[3].split(",")}
    others.update(_gid(each, groups) for each in added_groups)
    return GuestUser(uid, gid, tuple(sorted({gid} | others)), home, login)


def parse(text: str, width: int, numeric: slice) -> Table:
    rows = (line.split(":") for line in text.splitlines())
    return [row for row in rows if len(row) >= width and all(map(str.isdecimal, row[numeric]))]


@lru_cache(maxsize=16)
def _tables(*versions: object) -> tuple[Table, Table]:
    """Read again only after a change: in a fresh clone, reading takes longer than a whole command."""
    return parse(_read("/etc/passwd"), 6, slice(2, 4)), parse(_read("/etc/group"), 4, slice(2, 3))


def _find(key: str, table: Table) -> list[str] | None:
    column = 2 if key.isdecimal() else 0
    return next((row for row in table if row[column] == key), None)


def _gid(group: str, groups: Table) -> int:
    row = _find(group, groups)
    return int(row[2]) if row else 0 if group == "root" else _number(group, "group")


def _number(text: str, kind: str) -> int:
    if not text.isdecimal() or int(text) > _MAX_ID:
        raise CallRefused(f"the image has no {kind} {text!r}; use one that it has, or a number")
    return int(text)


def _version_of(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def _read(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.read(1 << 20))
