"""A file as E2B describes it, and the metadata that it keeps in extended attributes."""

import stat
from collections.abc import Mapping
from typing import Any

from sandfleet import FileEntry
from sandfleet.models.guest.files import readable

_METADATA = "user.e2b."
_TYPES = {"file": "FILE_TYPE_FILE", "folder": "FILE_TYPE_DIRECTORY", "link": "FILE_TYPE_SYMLINK"}
_SPECIAL_BITS = {stat.S_ISUID: "u", stat.S_ISGID: "g", stat.S_ISVTX: "t"}


def xattrs_of(metadata: Mapping[str, str]) -> dict[str, str]:
    return {_METADATA + name: value for name, value in metadata.items()}


def entry_info(entry: FileEntry) -> dict[str, Any]:
    """A link has the type of what it leads to."""
    info = {
        "name": readable(entry.name) or "/",
        "path": readable(entry.path),
        "type": _TYPES.get(entry.target_kind or entry.kind, "FILE_TYPE_UNSPECIFIED"),
        "size": str(entry.size),
        "mode": entry.mode & 0o777,
        "permissions": _permissions(entry),
        "owner": readable(entry.owner),
        "group": readable(entry.group),
        "modifiedTime": entry.modified_at.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "metadata": {
            name.removeprefix(_METADATA): value
            for name, value in entry.xattrs.items()
            if name.startswith(_METADATA)
        },
    }
    if entry.kind == "link":
        info |= {"isSymlink": True, "symlinkTarget": readable(entry.real_path or entry.target or "")}
    return info


def _permissions(entry: FileEntry) -> str:
    """As Go writes a mode: the kind and the special bits are letters before the nine of `ls`."""
    letters = {"folder": "d", "link": "L"}.get(entry.kind, "")
    letters += "".join(letter for bit, letter in _SPECIAL_BITS.items() if entry.mode & bit)
    return (letters or "-") + stat.filemode(entry.mode & 0o777)[1:]
