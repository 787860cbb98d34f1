"""Describes a file, or what is in a folder."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from .. import messages
from ..server import Request
from ..system.users import GROUP_NAMES, USER_NAMES
from .walking import Record, absolute, walk

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_UNKNOWN = os.stat_result((0,) * 10)
_XATTR_BYTES = 4096


def entry(request: Request) -> Iterator[Record]:
    yield describe(path := absolute(request), os.lstat(path))


def entries(request: Request) -> Iterator[Record]:
    after = request["mark"][0]
    for visit in walk(absolute(request), request["depth"], after):
        if visit.path != after:
            yield describe(visit.path, visit.status or _UNKNOWN, visit.problem)


def describe(path: str, status: os.stat_result, problem: str | None = None) -> Record:
    uid, gid = status.st_uid, status.st_gid
    facts: Record = {
        "path": path,
        "kind": _kind(status),
        "size": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "uid": uid,
        "gid": gid,
        "owner": USER_NAMES.get(uid) or str(uid),
        "group": GROUP_NAMES.get(gid) or str(gid),
        "modified": status.st_mtime,
    }
    if problem:
        facts["unreadable"] = problem
    if facts["kind"] == "link":
        with suppress(OSError):
            facts["target"] = os.readlink(path)
            facts["target_kind"] = _kind(os.stat(path))
            facts["real_path"] = os.path.realpath(path)[: messages.MAX_PATH]
    elif xattrs := _xattrs(path):
        facts["xattrs"] = xattrs
    return {"entry": facts}


def _xattrs(path: str) -> dict[str, str]:
    """One that does not fit is left out whole, since part of a secret could not be masked."""
    found, room = {}, _XATTR_BYTES
    with suppress(OSError):
        for name in map(os.fsencode, sorted(os.listxattr(path))):
            if name.startswith(b"user.") and (size := len(name + (value := os.getxattr(path, name)))) <= room:
                found[name.decode(errors="replace")], room = value.decode(errors="replace"), room - size
    return found


def _kind(status: os.stat_result) -> str:
    return _KINDS.get(stat.S_IFMT(status.st_mode), "other")
