"""Why a job cannot start, in words for its owner. Pure functions of a view of the fleet."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sandfleet.models.spec.units import format_size
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.jobs.waiting import Wait
from sandfleet_store.ledger.scheduling.view import LaneKey, ResourceVector, Share, View, WorkerRecord
from sandfleet_store.ledger.storage.snapshots import SnapshotRecord

from .fairness import leaves_room, must_leave_room


def _amount(resource: str, value: int) -> str:
    if resource == "slots":
        return "a slot"
    if resource == "cpus":
        return f"{value} CPU" + "s" * (value != 1)
    return f"{format_size(value)} of {resource}"


def too_large(need: ResourceVector, hosts: Sequence[WorkerRecord]) -> str | None:
    """Why none of `hosts` could run the job even when idle. None if one could, or if there are none."""
    if not hosts or any(host.capacity.holds(need) for host in hosts):
        return None
    resources = ("cpus", "memory", "disk")
    for resource in resources:
        wanted, most = getattr(need, resource), max(getattr(host.capacity, resource) for host in hosts)
        if wanted > most:
            return (
                f"it needs {_amount(resource, wanted)}, and the largest worker has {_amount(resource, most)}"
            )
    wanted = ", ".join(_amount(resource, getattr(need, resource)) for resource in resources)
    return f"no one worker has all that it needs: {wanted}"


def over_quota(tenant: str, share: Share, total: ResourceVector) -> str | None:
    quotas = ("cpus", share.max_cpus, total.cpus), ("memory", share.max_memory, total.memory)
    met = [_amount(name, quota) for name, quota, used in quotas if quota is not None and used > quota]
    return f"tenant {tenant} may use at most {_listed(met)} at once" if met else None


def online(hosts: Sequence[WorkerRecord]) -> list[WorkerRecord]:
    return [host for host in hosts if host.state != "offline"]


def networkless(hosts: Sequence[WorkerRecord]) -> bool:
    """Whether workers are online, and none of them can give guests a network."""
    hosts = online(hosts)
    return bool(hosts) and not any(host.network for host in hosts)


def incompatible(snapshot: SnapshotRecord, hosts: Sequence[WorkerRecord]) -> str | None:
    """Why no worker that is online can resume its memory. None if one can, or if none is online."""
    hosts = online(hosts)
    if not hosts or any(host.resumes(snapshot.compat) for host in hosts):
        return None
    offered = "; ".join(sorted({host.platform for host in hosts}))
    return (
        f"the memory of snapshot {snapshot.id} needs a worker with {snapshot.platform}, "
        f"and those online have {offered}"
    )


def _listed(amounts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(amounts[:-1]), amounts[-1])))


class Obstacle(NamedTuple):
    """What keeps the jobs of a lane from starting."""

    cause: str
    ahead: int | None = None  # its tenant's more urgent jobs, where waiting in line will help


def explain_wait(record: JobRecord, wait: Wait | None, now: int) -> str:
    """For one that has not entered its lane yet."""
    if record.grades:
        return f"waiting for the command of job {record.grades}, which it grades"
    if wait and wait.line:
        others = f", and {wait.jobs - 1} more ahead of it" * (wait.jobs > 1)
        return f"waiting for the {wait.line} {wait.name}, which {wait.first} has{others}"
    if record.parent and not record.source and not (wait and wait.jobs > 1):
        return f"waiting for job {record.parent}, whose frozen VM it starts from"
    if wait and (held := [each.removeprefix("export:") for each in wait.parents if ":" in each]):
        return (
            f"waiting for the artifacts of job {held[0]}, which are held; "
            f"an approver other than its submitter must run `sandfleet approve --artifacts {held[0]}`"
        )
    if wait:
        more = [f"{wait.jobs - len(wait.parents):,} more"] * (wait.jobs > len(wait.parents))
        return f"waiting for job{'s' * (wait.jobs > 1)} {_listed([*sorted(wait.parents), *more])}"
    if record.not_before:
        return f"waiting for its delay, which ends in {max(record.not_before - now, 0) / 1000:.0f} s"
    return "its wait is over, and it is about to be queued"


def explain(
    record: JobRecord, position_in_lane: int, view: View, find: Callable[[LaneKey], Obstacle] | None = None
) -> str:
    """`find` may remember what `obstacle` gives."""
    if record.batch and not record.let_in:
        return f"waiting for its turn, as batch {record.batch} limits how many jobs run at once"
    if record.token:
        doing = "storing" if record.resources_freed else "starting"
        return f"worker {record.worker} is {doing} it"
    if record.worker:
        return f"assigned to worker {record.worker}, which has not claimed it yet"
    if record.not_before:
        seconds = max(record.not_before - view.now, 0) / 1000
        return f"runs again in {seconds:.0f} s, after: {record.reason}"
    cause, ahead = find(record.lane) if find else obstacle(record.lane, view)
    if ahead is None or not ahead + position_in_lane:
        return cause
    return f"{cause}, behind at least {ahead + position_in_lane} of your jobs"


def obstacle(key: LaneKey, view: View) -> Obstacle:
    able = _able(key, view.hosts)
    if isinstance(able, str):
        return Obstacle(able)
    share = view.shares.get(key.tenant, Share())
    if cause := over_quota(key.tenant, share, share.used.plus(key.need)):
        return Obstacle(f"waiting for its quota: {cause}")
    # Other tenants' queues are not this tenant's to know.
    own = (lane for lane in view.lanes if lane.key.tenant == key.tenant)
    ahead = sum(lane.length for lane in own if lane.key.priority > key.priority)
    if _only_spare_room_is_left(key.need, share, able, view):
        return Obstacle(
            "waiting for a worker: a tenant with no `max_cpus` leaves the last room to others", ahead
        )
    return Obstacle(_lack_of_room(key.need, able), ahead)


def _only_spare_room_is_left(
    need: ResourceVector, share: Share, able: Sequence[WorkerRecord], view: View
) -> bool:
    free = {host.name: host.free for host in view.hosts if host.state == "ready"}
    fitting = [host.name for host in able if host.free.holds(need)]
    if not fitting or any(leaves_room(free, name, need) for name in fitting):
        return False
    return must_leave_room(view, share, own=share.used.slots, everyones=sum(h.used.slots for h in view.hosts))


def _able(key: LaneKey, hosts: Sequence[WorkerRecord]) -> list[WorkerRecord] | str:
    """The hosts that would take the job if they were idle, or why there is none."""
    hosts = online(hosts)
    if not hosts:
        return "no worker is online"
    if cause := too_large(key.need, hosts):
        return f"no worker that is online can run it: {cause}"
    able = [host for host in hosts if host.capacity.holds(key.need)]
    if not (able := [host for host in able if host.resumes(key.compat)]):
        return "no worker that is online has the VMM, accelerator and CPU model of its snapshot"
    if not (able := [host for host in able if key.cpus <= host.max_cpus]):
        return f"no worker that is online has a VMM that gives one guest {key.cpus} CPUs"
    if not (able := [host for host in able if host.knows(key.template)]):
        return f"no worker that could run it has been upgraded to a release with {key.template}"
    if not (able := [host for host in able if host.suits(key)]):
        return "no worker that could run it can give guests a network"
    if not any(host.state == "ready" for host in able):
        states = ", ".join(f"{n} {state}" for state, n in sorted(Counter(h.state for h in able).items()))
        return f"no worker that could run it is taking jobs ({states})"
    return [host for host in able if host.state == "ready"]


def _lack_of_room(need: ResourceVector, hosts: Sequence[WorkerRecord]) -> str:
    """Names the resources that every host lacks, or else those of which each lacks some."""
    wanted = need._asdict()
    lacks = [{name for name in wanted if wanted[name] > getattr(host.free, name)} for host in hosts]
    if not all(lacks):
        return "waiting for a worker, whose free room goes first to the jobs ahead of it"
    named = set.intersection(*lacks) or set.union(*lacks)
    amounts = [_amount(name, amount) for name, amount in wanted.items() if name in named]
    return f"waiting for a worker with {_listed(amounts)} free"
