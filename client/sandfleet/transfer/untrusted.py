"""Keep work that a stranger describes, such as a pull request's from a fork, away from the tenant's own."""

import hashlib
import os
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from ..errors import Forbidden, InvalidRequest
from ..models.spec.machine import MachineSpec
from ..models.volumes import VolumeMount
from .inputs import FolderOptions
from .notices import left_out_once

Spec = TypeVar("Spec", bound=MachineSpec)

_LONGEST_NAME, _LONGEST_ORIGIN = 256, 128


def _shortened(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return text[: most - 32] + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def scoped(origin: str, name: str) -> str:
    """The name among those of one origin. No colon is left in the origin, so none can pass for another."""
    prefix = f"untrusted:{_shortened(quote(origin, safe='/#@', errors='replace'), _LONGEST_ORIGIN)}:"
    return _shortened(prefix + name.removeprefix(prefix), _LONGEST_NAME)


def confine(origin: str, spec: Spec) -> Spec:
    """The spec, such that it saves no volume, and can neither cancel nor hold up another origin's jobs."""
    names = {field: getattr(spec, field, None) for field in ("group", "idempotency_key")}
    changed: dict[str, Any] = {field: scoped(origin, name) for field, name in names.items() if name}
    if spec.volumes:
        changed["volumes"] = [_never_saved(origin, mount) for mount in spec.volumes]
    return spec.model_copy(update=changed)


def _never_saved(origin: str, mount: VolumeMount) -> VolumeMount:
    if not mount.is_saved:
        return mount
    if mount.mode == "exclusive":  # unlike a cache's, its changes cannot be dropped without harm
        raise InvalidRequest(
            f"{origin} is not trusted, so it cannot write the volume {mount.name}; use the mode read_only"
        )
    left_out_once(f"{origin} is not trusted, so the cache {mount.name} is read and not saved")
    return mount.model_copy(update={"save": False})


def _in_working_folder(path: Path) -> bool:
    return path.resolve().is_relative_to(Path.cwd().resolve())


def check_source(origin: str, source: Path) -> None:
    """Else a job file could have the caller's token sent to its job, and do anything with that."""
    if not _in_working_folder(source) or ".git" in source.resolve().parent.parts:
        raise InvalidRequest(
            f"{origin} is not trusted, so it cannot read {source}, "
            "which is outside the working folder or inside .git"
        )


def checking_checkouts(origin: str, folders: FolderOptions) -> FolderOptions:
    """A commit can hold a folder that git takes for a bare repository, and whose settings it then obeys."""

    def split(folder: Path, without: frozenset[Path]) -> list[tuple[str, ...]]:
        check_source(origin, folder)
        for each in (folder.resolve(), *folder.resolve().parents):
            if (each / ".git").exists():
                break
            if os.path.lexists(each / "HEAD"):
                raise InvalidRequest(f"{origin} is not trusted, and {each} may pose as a git repository")
        return folders.split(folder, without)

    return folders._replace(split=split)


def check_target(origin: str, folder: Path) -> None:
    """The working folder may hold the origin's links, which must not steer its artifacts onto programs."""
    inside = folder.absolute().is_relative_to(Path.cwd()) and ".." not in folder.parts
    if inside and folder.resolve() != folder.absolute():
        raise Forbidden(f"{origin} is not trusted, so its artifacts do not follow the link in {folder}")
