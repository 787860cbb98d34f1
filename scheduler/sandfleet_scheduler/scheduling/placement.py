"""Which job goes to which worker next. A pure function of a view of the fleet.

Higher priorities go first. Inside a level the next job is that of the tenant with the smallest share of the
fleet for its weight, and inside a tenant the oldest. A job that does not fit yet has room held for it: at
once against lower levels, and against its own level once it has waited `overtake_for`.

Tenants with a smaller share come first, and so may still take that room. So once the job has waited much
longer in a shared fleet, its tenant starts no later job: its share shrinks until it comes first itself.
"""

import heapq
import math
import operator
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from sandfleet_store.ledger.scheduling.backlog import Choice
from sandfleet_store.ledger.scheduling.sketch import matches
from sandfleet_store.ledger.scheduling.view import Lane, LaneHead, LaneKey, ResourceVector, View, WorkerRecord

from .fairness import leaves_room, must_leave_room, shut_out, without_spare_room
from .preemption import Preemption

_STARVING = 6  # times `overtake_for`
# The worker that has most of a job's chunks is preferred until it is busier by this share of its CPUs.
_CACHE_WORTH = 0.5
_SURE_MATCHES = 4  # fewer may be chance, and count for less


class _Finished(Exception):
    """No more can start, or a lane goes on beyond the view, so that the order from here on is unknown."""


@dataclass(eq=False)
class _LaneCursor:
    lane: Lane
    now: int
    taken: int = 0

    @property
    def head(self) -> LaneHead:
        return self.lane.heads[self.taken]

    @property
    def waited(self) -> float:
        return self.head.waited + (self.now - self.lane.read_at) / 1000

    @property
    def left(self) -> int:
        return self.lane.length - self.taken

    def __lt__(self, other: "_LaneCursor") -> bool:
        return self.head.seq < other.head.seq


def place(view: View, overtake_for: float, preemption: Preemption | None = None) -> list[Choice]:
    """Call again after acting on the answer, until it is empty. `preemption` collects the jobs to freeze."""
    if not (lanes := [lane for lane in view.lanes if lane.heads]):
        return []
    # In a busy fleet few hosts have room for even the smallest job, and only those are searched.
    _, _, _, cpus, memory, disk, *_ = zip(*(lane.key for lane in lanes), strict=True)
    least = ResourceVector(1, min(cpus), min(memory), min(disk))
    roomy = [host for host in view.hosts if host.free.holds(least) and host.state == "ready"]
    if not (startable := _startable(lanes, view, roomy, preemption)):
        return []
    lanes.sort(key=lambda lane: (-lane.key.priority, lane.heads[0].seq))
    overdue = shut_out(view, lanes, _STARVING * overtake_for)
    if any(lane.key.priority < lanes[0].key.priority for lane in overdue):
        plan = _Placement(view, overtake_for, None, roomy, least, set(startable))
        with suppress(_Finished):
            plan.place_level(overdue)
        if plan.choices:
            return plan.choices
    plan = _Placement(view, overtake_for, preemption, roomy, least, startable)
    with suppress(_Finished):
        for _, level in groupby(lanes, lambda lane: lane.key.priority):
            plan.place_level(list(level))
    return plan.choices


def _startable(
    lanes: list[Lane], view: View, roomy: list[WorkerRecord], preemption: Preemption | None
) -> set[LaneKey]:
    """The lanes from which a job might start. Room held for the others matters to these alone."""
    if not (roomy or preemption):
        return set()
    most = ResourceVector(*map(max, zip(ResourceVector(), *(host.free for host in roomy), strict=True)))
    preempts_above = preemption.lowest_priority if preemption else math.inf
    return {
        key
        for key in (lane.key for lane in lanes)
        if (
            key.priority > preempts_above
            or (key.cpus <= most.cpus and key.memory <= most.memory and key.disk <= most.disk)
        )
        and view.shares[key.tenant].has_room(key.cpus, key.memory)
    }


class _Placement:
    def __init__(
        self,
        view: View,
        overtake_for: float,
        preemption: Preemption | None,
        roomy: list[WorkerRecord],
        least: ResourceVector,
        startable: set[LaneKey],
    ) -> None:
        self._view, self._preemption = view, preemption
        self._roomy, self._least = {host.name: host for host in roomy}, least
        self._startable = startable
        self.choices: list[Choice] = []
        self._overtake_for = overtake_for
        self._hosts = [host for host in view.hosts if host.state == "ready"]
        self._whole = [
            max(sum(each), 1)
            for each in zip(ResourceVector(), *[host.capacity for host in self._hosts], strict=True)
        ]
        self._free = {host.name: host.free for host in self._hosts}
        self._sent = Counter[tuple[str, str]]()  # jobs by worker and kind, each of which takes a warm VM
        self._matches: dict[str, dict[str, int]] = defaultdict(dict)  # by sample and worker
        self._shares = view.shares
        self._used = {name: share.used for name, share in view.shares.items()}
        self._loads = {name: self._load(name) for name in view.shares}
        self._held: dict[str, ResourceVector] = defaultdict(ResourceVector)  # of a tenant's quota
        self._turns = {name: share.turn for name, share in view.shares.items()}
        self._floor = view.floor
        self._starving: set[str] = set()  # tenants

    @cached_property
    def _running(self) -> int:
        return sum(host.used.slots for host in self._view.hosts)

    def place_level(self, lanes: list[Lane]) -> None:
        queues: dict[str, list[_LaneCursor]] = defaultdict(list)
        for lane in lanes:
            heapq.heappush(queues[lane.key.tenant], _LaneCursor(lane, self._view.now))
        overtaken = []
        while queues:
            tenant = min(queues, key=lambda name: (self._loads[name], self._turn(name), queues[name][0]))
            cursor = heapq.heappop(queues[tenant])
            if tenant in self._starving:
                overtaken.append(cursor)
            elif self._place(cursor):
                if cursor.left:
                    heapq.heappush(queues[tenant], cursor)
                    continue
            elif cursor.waited >= self._overtake_for:
                self._hold_room(cursor)
            else:
                overtaken.append(cursor)
            self._startable.discard(cursor.lane.key)
            if not self._startable:
                raise _Finished
            if not queues[tenant]:
                del queues[tenant]
        for cursor in overtaken:
            self._hold_room(cursor)

    def _load(self, tenant: str) -> float:
        """The tenant's use of the resource of which it has most, for its weight."""
        most: float = max(map(operator.truediv, self._used[tenant], self._whole))
        return most / self._shares[tenant].weight

    def _turn(self, tenant: str) -> float:
        """Breaks ties by weight, which decides everything when there are fewer slots than tenants."""
        return max(self._turns[tenant], self._floor)  # a tenant saves up no turns while it is idle

    def _in_quota(self, tenant: str, need: ResourceVector) -> bool:
        return self._shares[tenant].allows(self._used[tenant].plus(self._held[tenant]).plus(need))

    def _place(self, cursor: _LaneCursor) -> bool:
        key, head = cursor.lane.key, cursor.head
        need = key.need
        if not self._in_quota(key.tenant, need):
            return False
        free = self._free
        fitting = [host for name, host in self._roomy.items() if free[name].holds(need) and host.suits(key)]
        if fitting and self._must_leave_room(key.tenant):
            fitting = [host for host in fitting if leaves_room(free, host.name, need)]
            free = free if fitting else without_spare_room(free)
        if fitting:
            bonus = self._cache_bonus(fitting, head.sample)
            best = max(fitting, key=lambda host: self._fitness(host, key, head, bonus))
            worker = best.name
            self._sent[worker, best.kind_of(key)] += 1
            self._floor = self._turn(key.tenant)
            self._turns[key.tenant] = self._floor + 1 / self._shares[key.tenant].weight
            self.choices.append(Choice(head.id, worker, self._turns[key.tenant], self._floor))
        elif soon := self._preemption and self._preemption.make_room(
            key, {host.name: free[host.name] for host in self._hosts if host.suits(key)}
        ):
            worker = soon  # a later pass places it, once the room is free
        else:
            return False
        self._take(worker, need)
        self._used[key.tenant] = self._used[key.tenant].plus(need)
        self._loads[key.tenant] = self._load(key.tenant)
        cursor.taken += 1
        if cursor.left and cursor.taken == len(cursor.lane.heads):
            raise _Finished
        return True

    def _must_leave_room(self, tenant: str) -> bool:
        own, everyones = self._used[tenant].slots, self._running + len(self.choices)
        return must_leave_room(self._view, self._shares[tenant], own=own, everyones=everyones)

    def _take(self, worker: str, need: ResourceVector) -> None:
        self._free[worker] = left = self._free[worker].minus(need)
        if not left.holds(self._least):
            self._roomy.pop(worker, None)
        if not (self._roomy or self._preemption):
            raise _Finished

    def _cache_bonus(self, hosts: list[WorkerRecord], sample: str) -> dict[str, float]:
        """Measured against the best of them, as a worker has only those chunks of an image that jobs read."""
        if not sample or len(hosts) == 1:
            return {}
        sketches, known, found = self._view.sketches, self._matches[sample], {}
        for name in (host.name for host in hosts if host.name in sketches):
            if name not in known:
                known[name] = matches(sample, sketches[name])
            found[name] = known[name]
        most = max([_SURE_MATCHES, *found.values()])
        return {name: _CACHE_WORTH * count / most for name, count in found.items()}

    def _fitness(
        self, host: WorkerRecord, key: LaneKey, head: LaneHead, bonus: dict[str, float]
    ) -> tuple[float, ...]:
        kind = host.kind_of(key)
        idle = self._free[host.name].cpus / host.capacity.cpus + bonus.get(host.name, 0.0)
        warm = host.warm.get(kind, 0) > self._sent.get((host.name, kind), 0)
        return host.name != head.avoid, host.name == head.prefer, warm, host.has_base(key), idle

    def _hold_room(self, cursor: _LaneCursor) -> None:
        """Keep later jobs out of the room that this lane waits for, on the hosts nearest to having it."""
        tenant, need = cursor.lane.key.tenant, cursor.lane.key.need
        able = (host for host in self._hosts if host.capacity.holds(need) and host.suits(cursor.lane.key))
        if not self._shares[tenant].allows(need):
            return  # no amount of waiting would make room
        if not self._in_quota(tenant, need):  # as below, without ranking the hosts
            self._held[tenant] = self._held[tenant].plus(need if any(able) else ResourceVector())
            return
        for host in heapq.nsmallest(cursor.left, able, key=lambda host: self._shortfall(host, need)):
            in_quota = self._in_quota(tenant, need)
            self._held[tenant] = self._held[tenant].plus(need)
            if not in_quota:
                return  # it waits for its own tenant, and must not keep other tenants off the hosts
            self._take(host.name, need)
            has_rivals = self._running > self._shares[tenant].used.slots
            if has_rivals and cursor.waited >= _STARVING * self._overtake_for:
                self._starving.add(tenant)

    def _shortfall(self, host: WorkerRecord, need: ResourceVector) -> float:
        return max((wanted - free) / wanted for wanted, free in zip(need, self._free[host.name], strict=True))
