"""Which running jobs to freeze for a more urgent one. No I/O here."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from sandfleet_store.ledger.scheduling.view import LaneKey, Preemptible, ResourceVector

_LONGEST_GUARD = 6  # times `guard`


class Preemption:
    """A job that has been resumed runs for `guard` seconds before it is frozen again, and longer each time.

    Without that, a trickle of urgent jobs would have it spend all its time being saved and restored.
    """

    def __init__(self, running: Iterable[Preemptible], guard: float) -> None:
        self.chosen: list[str] = []
        self._coming = defaultdict[str, ResourceVector](ResourceVector)  # from jobs that are being frozen
        self._candidates: dict[str, list[Preemptible]] = defaultdict(list)
        for job in sorted(running, key=lambda job: (job.key.priority, job.suspensions, job.ran)):
            if job.asked:
                self._coming[job.worker] = self._coming[job.worker].plus(job.key.need)
            elif job.ran >= guard * min(job.suspensions, _LONGEST_GUARD):
                self._candidates[job.worker].append(job)

    @property
    def lowest_priority(self) -> float:
        """Only a job above it can have others frozen."""
        return min((job.key.priority for jobs in self._candidates.values() for job in jobs), default=math.inf)

    def make_room(self, urgent: LaneKey, free: Mapping[str, ResourceVector]) -> str | None:
        """Return the worker on which the job is going to fit, freezing the least urgent and fewest jobs."""
        options = {
            worker: victims
            for worker, room in free.items()
            if (victims := self._victims(urgent, room.plus(self._coming[worker]), worker)) is not None
        }
        if not options:
            return None
        worker = min(options, key=lambda name: _cost(options[name]))
        for job in options[worker]:
            self._candidates[worker].remove(job)
            self._coming[worker] = self._coming[worker].plus(job.key.need)
            self.chosen.append(job.id)
        return worker

    def _victims(self, urgent: LaneKey, room: ResourceVector, worker: str) -> list[Preemptible] | None:
        victims = []
        for job in self._candidates[worker]:
            if room.holds(urgent.need) or job.key.priority >= urgent.priority:
                break
            victims.append(job)
            room = room.plus(job.key.need)
        if not room.holds(urgent.need):
            return None
        for job in victims[::-1]:  # a large one may have made small ones before it needless
            if room.minus(job.key.need).holds(urgent.need):
                victims.remove(job)
                room = room.minus(job.key.need)
        return victims


def _cost(victims: list[Preemptible]) -> tuple[int, int]:
    return max((job.key.priority for job in victims), default=-1), len(victims)
