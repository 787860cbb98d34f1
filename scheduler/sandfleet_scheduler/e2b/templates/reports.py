"""Templates and builds as E2B's API describes them."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from sandfleet import JobStatus, TemplateVersion
from sandfleet.errors import InvalidRequest
from sandfleet.models.spec.machine import MachineSpec

from ..control.names import DEFAULTS, size_of
from ..control.reports import DAEMON_VERSION
from . import marks
from .progress import state_of


def created(version: TemplateVersion) -> datetime:
    return version.created_at or datetime.fromtimestamp(0, UTC)  # a stock one has no date


def public_name(version: TemplateVersion) -> str:
    """The name that gives it through this front."""
    if version.name in DEFAULTS:
        return marks.ref_of(version)
    return next((name for name, ours in DEFAULTS.items() if ours == version.name), version.name)


def built(version: TemplateVersion) -> dict[str, Any]:
    size = MachineSpec()
    with suppress(InvalidRequest):  # one template's label must not fail the list of them all
        size = size.model_copy(update=size_of(version))
    return {
        "buildID": marks.build_id(version),
        "status": "ready",
        **dict.fromkeys(("createdAt", "updatedAt", "finishedAt"), created(version)),
        "cpuCount": size.cpus,
        "memoryMB": size.memory,
        "diskSizeMB": size.disk,
        "envdVersion": DAEMON_VERSION,
    }


def unbuilt(job: JobStatus) -> dict[str, Any]:
    """A build that has made no version, or none yet."""
    return {
        "buildID": job.labels[marks.BUILD],
        "status": state_of(job),
        "createdAt": job.created_at,
        "updatedAt": job.finished_at or job.started_at or job.created_at,
        **({"finishedAt": job.finished_at} if job.finished_at else {}),
        "cpuCount": job.cpus,
        "memoryMB": job.memory,
    }


def described(versions: Sequence[TemplateVersion]) -> dict[str, Any]:
    """From all of a template's versions, newest first. The fleet does not count its sandboxes."""
    current = next((each for each in versions if each.current), versions[0])
    name, build = public_name(current), built(current)
    return {
        **{field: value for field, value in build.items() if field not in ("status", "finishedAt")},
        "templateID": name,
        "names": [name],
        "aliases": [name],
        "public": current.stock,
        "isDefault": current.stock,
        "createdAt": created(versions[-1]),
        "updatedAt": created(versions[0]),
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": 0,
        "buildCount": len(versions),
        "buildStatus": "ready",
        "defaultBuild": build,
    }
