"""Turn what a caller wrote into a job that the server accepts, and the uploads that it needs."""

import io
import os
import posixpath
import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from ..errors import InvalidRequest
from ..models.spec.inputs import JOB, S3, UPLOAD, default_path
from ..models.spec.job import JobSpec
from ..models.spec.machine import MachineSpec
from ..models.volumes import with_mounts
from . import checkout
from .history import GitPack, archives, parse_depth
from .packing import LocalInput

# Text up to this many characters in all travels inside the job, and so through Redis. More is uploaded.
_INLINE = 64 * 1024
_STAND_IN = UPLOAD + "0" * 64


class FolderOptions(NamedTuple):
    """How folders are read. A batch needs the same hash for the same content, from one run to the next."""

    touch: bool = False  # for the inputs that do not say
    without: frozenset[Path] = frozenset()
    split: Callable[[Path, frozenset[Path]], list[tuple[str, ...]]] = checkout.split
    history: Callable[[Path, float], tuple[bytes | GitPack, ...]] = archives


def draft(
    fields: Mapping[str, Any], folders: FolderOptions | None = None, kind: type[MachineSpec] = JobSpec
) -> tuple[dict[str, Any], list[LocalInput]]:
    """Check the job before anything is read or sent. Each `LocalInput` must then get its entry's `source`."""
    if not isinstance(fields, Mapping):
        raise InvalidRequest(f"a job is a mapping of fields, not {type(fields).__name__}")
    job = with_mounts(fields)
    uploads: list[LocalInput] = []
    _draft_command(job, uploads, folders or FolderOptions())
    if (grade := job.get("grade")) is not None:
        job["grade"] = dict(grade) if isinstance(grade, Mapping) else {"command": grade}
        try:
            _draft_command(job["grade"], uploads, folders or FolderOptions())
        except InvalidRequest as error:
            raise InvalidRequest(f"grade: {error}") from None
    stdin = job.get("stdin")
    if isinstance(stdin, bytes | bytearray | io.IOBase) or (isinstance(stdin, str) and len(stdin) > _INLINE):
        job["stdin"] = {"source": _STAND_IN}
        uploads.append(LocalInput("stdin", _content("stdin", stdin), job["stdin"]))
    kind.parse(job)
    return job, uploads


def _draft_command(fields: dict[str, Any], uploads: list[LocalInput], folders: FolderOptions) -> None:
    """What a job and its grader both have."""
    inputs = fields.get("inputs") or []
    if isinstance(inputs, str | os.PathLike | Mapping):
        inputs = [inputs]
    if not isinstance(inputs, list | tuple):
        raise InvalidRequest("inputs: must be a list")
    fields["inputs"] = [entry for item in inputs for entry in _entries(item, uploads, folders)]
    if isinstance(fields.get("files"), Mapping):
        fields["files"] = _files(fields["files"], fields["inputs"], uploads)
    if isinstance(fields.get("command"), list | tuple):
        fields["command"] = [
            os.fspath(part) if isinstance(part, os.PathLike) else part for part in fields["command"]
        ]


def check_job(job: Mapping[str, Any]) -> None:
    """Raise `InvalidRequest` if a job's fields are wrong, without a request or an upload."""
    draft(job)


def as_bytes(name: str, data: object) -> bytes:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if not isinstance(data, str):
        raise InvalidRequest(f"{name}: must be bytes or text, not {type(data).__name__}")
    try:
        return data.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{name}: is not valid UTF-8; pass bytes") from None


def _content(name: str, value: Any) -> Any:
    if isinstance(value, io.TextIOBase):
        raise InvalidRequest(f"{name}: open the file in binary mode")
    return value if isinstance(value, io.IOBase) else as_bytes(name, value)


def _files(files: Mapping[Any, Any], inputs: list[Any], uploads: list[LocalInput]) -> dict[Any, Any]:
    inline, room = {}, _INLINE
    for path, content in files.items():
        if isinstance(content, bytes | bytearray) or (isinstance(content, str) and len(content) > room):
            inputs.append({"source": _STAND_IN, "path": path})
            uploads.append(LocalInput(f"file {path}", _content(f"files.{path}", content), inputs[-1]))
        else:
            inline[path] = content
            room -= len(content) if isinstance(content, str) else 0
    return inline


def _take_flag(entry: dict[str, Any], name: str, default: bool) -> bool:
    """A job file gives it as text."""
    if (given := entry.pop(name, None)) is None:
        return default
    try:
        return TypeAdapter(bool).validate_python(given)
    except ValidationError:
        raise InvalidRequest(f"inputs: `{name}` must be true or false") from None


def _as_entry(source: object) -> dict[str, Any]:
    """Text such as `job://ID/PATH:DEST` says where it goes. In a mapping, PATH may hold a colon."""
    if isinstance(source, str) and source.startswith(JOB) and ":" in source.removeprefix(JOB):
        source, _, path = source.rpartition(":")
        return {"source": source, "path": path}
    return {"source": source}


def _entries(item: object, uploads: list[LocalInput], folders: FolderOptions) -> list[dict[str, Any]]:
    """A checkout becomes several archives, so that a small change is a small upload."""
    entry: dict[str, Any] = dict(item) if isinstance(item, Mapping) else _as_entry(item)
    depth = entry.pop("history", None)
    if str(entry.get("source")).startswith(UPLOAD) or not _take_flag(entry, "checkout", False):
        if depth is not None:
            raise InvalidRequest("inputs: `history` needs a local folder with `checkout: true`")
        return [_input(entry, uploads, folders)]
    whole: list[LocalInput] = []
    source = entry.get("source")
    _input(entry, whole, folders)
    if not (whole and isinstance(folder := whole[0].content, Path) and folder.is_dir()):
        raise InvalidRequest(f"checkout {source} is not a local folder")
    parts = [
        LocalInput(f"checkout {source}", folder, {**entry, "touch": True, "checkout": True}, names)
        for names in folders.split(folder, folders.without)
    ]
    if not parts:
        raise InvalidRequest(f"checkout {source} is empty, or git ignores all that is in it")
    if depth is not None:
        parts += [
            LocalInput(f"the history of {source}", archive, {**parts[0].entry, "repository": True})
            for archive in folders.history(folder, parse_depth(depth))
        ]
    uploads += parts
    return [part.entry for part in parts]


def _input(entry: dict[str, Any], uploads: list[LocalInput], folders: FolderOptions) -> dict[str, Any]:
    if not isinstance(entry.get("source"), str | os.PathLike) or not entry["source"]:
        raise InvalidRequest(
            "inputs: each needs a `source`, which is a file, a folder, or an s3:// or job:// address"
        )
    source = entry["source"] = os.fspath(entry["source"])
    if source.startswith(UPLOAD):
        return entry
    if source.startswith(JOB):  # only the fleet will know whether it is a file
        _place(entry, default_path(source), single_file=False)
        return entry
    if source.startswith(S3):
        _place(entry, posixpath.basename(source.rstrip("/")), single_file=not source.endswith("/"))
        return entry
    try:
        local = Path(source).expanduser()
        mode = local.stat().st_mode
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidRequest(f"input {source}: {getattr(error, 'strerror', error)}") from None
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        raise InvalidRequest(f"input {source} is neither a file nor a folder")
    if stat.S_ISDIR(mode):
        entry["archive"] = True
        if _take_flag(entry, "touch", folders.touch):
            entry["touch"] = True
    else:
        entry.setdefault("executable", bool(mode & stat.S_IXUSR))
    _place(entry, default_path(source), single_file=stat.S_ISREG(mode))
    entry["source"] = _STAND_IN
    uploads.append(
        LocalInput(f"input {source}", local, entry, dated="touch" not in entry, without=folders.without)
    )
    return entry


def _place(entry: dict[str, Any], name: str, *, single_file: bool) -> None:
    """Like `cp`: with no path the source keeps its name, and a file sent to a folder goes inside it."""
    path = entry.get("path") or name
    if isinstance(path, str | os.PathLike):
        path = os.fspath(path)
        if single_file and not entry.get("archive") and posixpath.basename(path) in ("", ".", ".."):
            path = posixpath.join(path, name)
    entry["path"] = path
