"""Which job goes to which worker next. A pure function of a view of the fleet.

Priority is strict. Inside a level the next job is that of the tenant with the smallest share of the fleet
for its weight, and inside a tenant the oldest. A job that does not fit yet has room held for it: at once
against lower levels, and against its own level once it has waited `overtake_for`.

Tenants with a smaller share come first, and so may still take that room. So once the job has waited much
longer in a shared fleet, its tenant starts no later job: its share shrinks until it comes first itself.
"""

import heapq
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import groupby

from sandfleet_store.ledger.backlog import Choice
from sandfleet_store.ledger.view import Head, Host, Lane, Room, View

from .preemption import Preemption

_STARVING = 6  # times `overtake_for`


class _OutOfSight(Exception):
    """A lane goes on beyond the view, so the order from here on is unknown."""


@dataclass
class _Cursor:
    lane: Lane
    taken: int = 0

    @property
    def head(self) -> Head:
        return self.lane.heads[self.taken]

    @property
    def left(self) -> int:
        return self.lane.length - self.taken

    def __lt__(self, other: "_Cursor") -> bool:
        return self.head.seq < other.head.seq


def place(view: View, overtake_for: float, preemption: Preemption | None = None) -> list[Choice]:
    """Call again after acting on the answer, until it is empty. `preemption` collects the jobs to freeze."""
    plan = _Plan(view, overtake_for, preemption)
    lanes = sorted((lane for lane in view.lanes if lane.heads), key=lambda lane: -lane.key.priority)
    with suppress(_OutOfSight):
        for _, level in groupby(lanes, lambda lane: lane.key.priority):
            plan.place_level(list(level))
    return plan.choices


class _Plan:
    def __init__(self, view: View, overtake_for: float, preemption: Preemption | None) -> None:
        self._preemption = preemption
        self.choices: list[Choice] = []
        self._overtake_for = overtake_for
        self._hosts = [host for host in view.hosts if host.state == "ready"]
        self._whole = reduce(Room.plus, (host.capacity for host in self._hosts), Room())
        self._free = {host.name: host.capacity.minus(host.used) for host in self._hosts}
        self._warm = {host.name: Counter(host.warm) for host in self._hosts}
        self._shares = view.shares
        self._used = {name: share.used for name, share in view.shares.items()}
        self._held: dict[str, Room] = defaultdict(Room)  # of a tenant's quota
        self._turns = {name: share.turn for name, share in view.shares.items()}
        self._floor = view.floor
        self._running = sum(host.used.slots for host in view.hosts)
        self._starving: set[str] = set()  # tenants

    def place_level(self, lanes: list[Lane]) -> None:
        queues: dict[str, list[_Cursor]] = defaultdict(list)
        for lane in lanes:
            heapq.heappush(queues[lane.key.tenant], _Cursor(lane))
        overtaken = []
        while queues:
            tenant = min(queues, key=lambda name: (self._share(name), self._turn(name), queues[name][0]))
            cursor = heapq.heappop(queues[tenant])
            if tenant in self._starving:
                overtaken.append(cursor)
            elif self._place(cursor):
                if cursor.left:
                    heapq.heappush(queues[tenant], cursor)
            elif cursor.head.waited >= self._overtake_for:
                self._hold_room(cursor)
            else:
                overtaken.append(cursor)
            if not queues[tenant]:
                del queues[tenant]
        for cursor in overtaken:
            self._hold_room(cursor)

    def _share(self, tenant: str) -> float:
        """The tenant's use of the resource of which it has most, for its weight."""
        pairs = zip(self._used[tenant], self._whole, strict=True)
        return max(used / max(whole, 1) for used, whole in pairs) / self._shares[tenant].weight

    def _turn(self, tenant: str) -> float:
        """Breaks ties by weight, which decides everything when there are fewer slots than tenants."""
        return max(self._turns[tenant], self._floor)  # a tenant saves up no turns while it is idle

    def _in_quota(self, tenant: str, need: Room) -> bool:
        return self._shares[tenant].allows(self._used[tenant].plus(self._held[tenant]).plus(need))

    def _place(self, cursor: _Cursor) -> bool:
        key, head = cursor.lane.key, cursor.head
        need, kind = key.need, key.kind
        if not self._in_quota(key.tenant, need):
            return False
        hosts = [host for host in self._hosts if host.suits(key)]
        if fitting := [host for host in hosts if self._free[host.name].holds(need)]:
            worker = max(fitting, key=lambda host: self._fitness(host, kind, head)).name
            self._warm[worker][kind] -= 1
            self._floor = self._turn(key.tenant)
            self._turns[key.tenant] = self._floor + 1 / self._shares[key.tenant].weight
            self.choices.append(Choice(head.id, worker, self._turns[key.tenant], self._floor))
        elif soon := self._preemption and self._preemption.make_room(
            key, {host.name: self._free[host.name] for host in hosts}
        ):
            worker = soon  # a later pass places it, once the room is free
        else:
            return False
        self._free[worker] = self._free[worker].minus(need)
        self._used[key.tenant] = self._used[key.tenant].plus(need)
        cursor.taken += 1
        if cursor.left and cursor.taken == len(cursor.lane.heads):
            raise _OutOfSight
        return True

    def _fitness(self, host: Host, kind: str, head: Head) -> tuple[float, ...]:
        idle = self._free[host.name].cpus / host.capacity.cpus
        has_snapshot, warm = host.name == head.prefer, self._warm[host.name][kind] > 0
        return host.name != head.avoid, has_snapshot, warm, kind in host.bases, idle

    def _hold_room(self, cursor: _Cursor) -> None:
        """Keep later jobs out of the room that this lane waits for, on the hosts nearest to having it."""
        tenant, need = cursor.lane.key.tenant, cursor.lane.key.need
        able = [host for host in self._hosts if host.capacity.holds(need) and host.suits(cursor.lane.key)]
        if not able or not self._shares[tenant].allows(need):
            return  # no amount of waiting would make room
        for host in heapq.nsmallest(cursor.left, able, key=lambda host: self._shortfall(host, need)):
            in_quota = self._in_quota(tenant, need)
            self._held[tenant] = self._held[tenant].plus(need)
            if not in_quota:
                return  # it waits for its own tenant, and must not keep other tenants off the hosts
            self._free[host.name] = self._free[host.name].minus(need)
            has_rivals = self._running > self._shares[tenant].used.slots
            if has_rivals and cursor.head.waited >= _STARVING * self._overtake_for:
                self._starving.add(tenant)

    def _shortfall(self, host: Host, need: Room) -> float:
        return max((wanted - free) / wanted for wanted, free in zip(need, self._free[host.name], strict=True))
