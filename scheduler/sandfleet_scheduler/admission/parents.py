"""The jobs that a new one waits for: what their names in a batch stand for, and how archived ones ended."""

from collections.abc import Mapping

from sandfleet.errors import InvalidRequest
from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.machine import MachineSpec
from sandfleet.models.spec.references import is_id
from sandfleet_store.ledger.jobs.submission import Ending
from sandfleet_store.ledger.jobs.waiting import Waiting
from sandfleet_store.records import Records
from sandfleet_store.runtime.aio import for_each_concurrently

_AT_ONCE = 8


def names_in(spec: MachineSpec) -> list[str]:
    return [parent for parent in spec.parents if not is_id(parent)]


def refuse_names(spec: MachineSpec) -> None:
    if names := names_in(spec):
        raise InvalidRequest(
            f"{names[0]!r} is not the id of a job or a snapshot; "
            "only the jobs of a batch can call each other by name"
        )


async def with_ids(spec: JobSpec, batch: str, waiting: Waiting) -> JobSpec:
    if not (names := names_in(spec)):
        return spec
    ids = await waiting.named(batch, names)
    if unknown := [name for name in names if name not in ids]:
        raise InvalidRequest(f"no earlier job of this batch has the name {unknown[0]!r}")
    return spec.with_parents(ids)


def without_names(spec: JobSpec, earlier: Mapping[str, JobSpec]) -> JobSpec:
    """What can be checked of a job whose parents are not submitted yet. `earlier` has some, without names."""
    if not (names := set(names_in(spec))):
        return spec
    spec = spec.with_inputs(lambda inputs: [item for item in inputs if item.job not in names])
    changes: dict[str, object] = {"needs": [job for job in spec.needs if job not in names]}
    if spec.from_ in names:
        changes |= {"from_": None, "disk_only": False}
        if parent := earlier.get(spec.from_):
            changes |= parent.model_dump(
                include={"template", "cpus", "memory", "disk"} - spec.model_fields_set
            )
    return spec.model_copy(update=changes)


async def archived_endings(
    spec: MachineSpec, tenant: str, waiting: Waiting, records: Records
) -> dict[str, Ending]:
    """Of those of its parents that have left the ledger. Raises NotFound for one that is nowhere."""
    endings: dict[str, Ending] = {}

    async def read(job: str) -> None:
        endings[job] = Ending.of(await records.archived(tenant, job))

    await for_each_concurrently(_AT_ONCE, read, await waiting.absent(tenant, spec.parents))
    return endings
