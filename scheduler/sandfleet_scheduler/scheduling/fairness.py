"""What keeps a tenant without quotas from stopping the others. Pure functions of a view of the fleet."""

import operator
from collections.abc import Mapping, Sequence

from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.units import PRIORITIES
from sandfleet_store.ledger.scheduling.view import Lane, ResourceVector, Share, View

_DEFAULT_JOB = ResourceVector(1, *(JobSpec.model_fields[name].default for name in ResourceVector._fields[1:]))
_LARGE_FLEET = 10  # default jobs, so that the spare room is at most a tenth of the fleet


def must_leave_room(view: View, share: Share, *, own: int, everyones: int) -> bool:
    """Whether a tenant that runs `own` of `everyones` jobs may not take the last room for a default job."""
    if not (view.shared and share.max_cpus is None and 0 < own == everyones):
        return False
    ready = (host.capacity for host in view.hosts if host.state == "ready")
    return sum(min(map(operator.floordiv, capacity, _DEFAULT_JOB)) for capacity in ready) >= _LARGE_FLEET


def leaves_room(free: Mapping[str, ResourceVector], worker: str, need: ResourceVector) -> bool:
    """Whether a default job still fits somewhere once `worker` has given `need`."""
    return free[worker].holds(need.plus(_DEFAULT_JOB)) or any(
        room.holds(_DEFAULT_JOB) for name, room in free.items() if name != worker
    )


def without_spare_room(free: Mapping[str, ResourceVector]) -> dict[str, ResourceVector]:
    """For a job that only the spare room holds, which may still have less urgent jobs frozen."""
    return {
        name: room.minus(_DEFAULT_JOB) if room.holds(_DEFAULT_JOB) else room for name, room in free.items()
    }


def shut_out(view: View, lanes: Sequence[Lane], after: float) -> list[Lane]:
    """The next job of each tenant that runs nothing and has waited so long. `lanes` go by priority."""
    first: dict[str, Lane] = {}
    for lane in lanes:
        if (
            not view.shares[lane.key.tenant].used.slots
            and lane.key.priority > PRIORITIES["low"]
            and lane.heads[0].waited + (view.now - lane.read_at) / 1000 >= after
        ):
            first.setdefault(lane.key.tenant, Lane(lane.key, 1, lane.heads[:1], lane.read_at))
    return list(first.values())
