"""The values of RUN's --mount and --device."""

import csv
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass

from ...errors import InvalidRequest
from ..spec.validation import suggest
from .remote import parse_bool
from .words import MalformedText

StageSource = int | str
"""An earlier stage's number, or the name of a template or an image."""

MOUNT_TYPES = ("bind", "cache", "tmpfs", "secret", "ssh")
_ALIASES = {"src": "source", "dst": "target", "destination": "target", "readonly": "ro", "readwrite": "rw"}
_SWITCHES = ("ro", "rw", "required")
_OWNED = ("cache", "secret", "ssh")
_TYPES_WITH = {
    **dict.fromkeys(("type", "target", "id", "ro", "rw", "env"), MOUNT_TYPES),
    **dict.fromkeys(("mode", "uid", "gid"), _OWNED),
    "from": ("bind", "cache", "tmpfs"),
    "source": ("bind", "cache", "tmpfs", "secret"),
    "required": ("secret", "ssh"),
    "sharing": ("cache",),
    "size": ("tmpfs",),
}


@dataclass(frozen=True)
class BindMount:
    target: str
    origin: StageSource | None  # None for the context
    source: str
    writable: bool


@dataclass(frozen=True)
class CacheMount:
    target: str
    id: str
    origin: StageSource | None  # what it starts with; None for nothing
    source: str
    writable: bool
    mode: int
    uid: int
    gid: int


@dataclass(frozen=True)
class TmpfsMount:
    target: str
    size: int  # bytes; 0 for the kernel's default
    writable: bool


@dataclass(frozen=True)
class SecretMount:
    target: str  # empty if it is only a variable
    id: str
    variable: str
    required: bool
    mode: int
    uid: int
    gid: int


RunMount = BindMount | CacheMount | TmpfsMount | SecretMount


def fields(text: str) -> list[tuple[str, str | None]]:
    """Each key under its main name, and its value if it has one."""
    try:
        row = next(csv.reader([text], strict=True), [])
    except csv.Error as error:
        raise MalformedText(f"{text!r:.100} is not like KEY=VALUE,KEY=VALUE: {error}") from None
    pairs = [field.partition("=") for field in row]
    return [
        (_ALIASES.get(key.lower(), key.lower()), value if equals else None) for key, equals, value in pairs
    ]


def parse_mount(
    text: str, expand: Callable[[str], str], workdir: str, origin: StageSource | None
) -> RunMount | None:
    """`origin` is what its `from` names. None is a mount of an SSH agent, which no build has."""
    given = _checked(text, expand)
    kind, target, source = given["type"], given.get("target", ""), given.get("source", "")
    place = target and absolute(workdir, target)
    required = parse_bool("required", given.get("required", "false"))
    owner = [_number(given, "uid", 10, 0), _number(given, "gid", 10, 0)]
    if kind == "ssh":
        if required:
            raise InvalidRequest("a build has no SSH agent to mount; pass the key as a secret")
        return None
    if kind == "secret":
        if not (name := source or given.get("id") or posixpath.basename(target)):
            raise InvalidRequest("a secret's mount needs an id or a target")
        if "env" not in given:
            place = place or f"/run/secrets/{posixpath.basename(name)}"
        variable = given["env"] or name if "env" in given else ""
        return SecretMount(place, name, variable, required, _number(given, "mode", 8, 0o400), *owner)
    if (place := place or absolute(workdir, ".")) == "/":
        raise InvalidRequest("a mount needs a target other than /")
    writable = parse_bool("rw", given.get("rw", str(kind != "bind")))
    if kind == "tmpfs":
        return TmpfsMount(place, _size(given.get("size", "0")), writable)
    if kind == "bind":
        return BindMount(place, origin, absolute("/", source), writable)
    if given.get("sharing", "shared").lower() not in ("shared", "private", "locked"):
        raise InvalidRequest("sharing takes shared, private or locked")
    name, mode = given.get("id") or posixpath.normpath(target), _number(given, "mode", 8, 0o755)
    return CacheMount(place, name, origin, absolute("/", source), writable, mode, *owner)


def check_device(text: str) -> None:
    """As under BuildKit, a device that the builder lacks is left out unless it is required."""
    if any(key == "required" and parse_bool(key, value or "true") for key, value in fields(text)):
        raise InvalidRequest("a build's VM has none of the host's devices")


def absolute(workdir: str, path: str) -> str:
    return "/" + posixpath.normpath(posixpath.join("/", workdir, path)).lstrip("/")


def _checked(text: str, expand: Callable[[str], str]) -> dict[str, str]:
    given = {"type": "bind"}
    for key, written in fields(text):
        if key not in _TYPES_WITH:
            raise MalformedText(f"a mount has no key {key!r:.70}; {suggest(key, _TYPES_WITH)}")
        if written is None and key not in _SWITCHES:
            raise MalformedText(f"a mount's {key} takes a value, as in {key}=VALUE")
        value = "true" if written is None else expand(written)
        given |= {"rw": str(not parse_bool(key, value))} if key == "ro" else {key: value}
    if (kind := given["type"].lower()) not in MOUNT_TYPES:
        raise InvalidRequest(f"there is no type of mount {kind!r:.70}; there are {', '.join(MOUNT_TYPES)}")
    if wrong := [key for key in given if kind not in _TYPES_WITH[key]]:
        raise InvalidRequest(f"a mount of type {kind} takes no {wrong[0]}")
    return given | {"type": kind}


def _number(given: dict[str, str], key: str, base: int, default: int) -> int:
    if key not in given:
        return default
    most = 0o7777 if base == 8 else 2**32 - 2
    if not re.fullmatch(f"[0-{base - 1}]{{1,10}}", given[key]) or int(given[key], base) > most:
        kind = "an octal mode" if base == 8 else "a number"
        raise InvalidRequest(f"a mount's {key} takes {kind}, not {given[key]!r:.70}")
    return int(given[key], base)


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([kmgt])i?)?b?", text.lower())):
        raise InvalidRequest(f"a mount's size takes a size such as 64m, not {text!r:.70}")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))
