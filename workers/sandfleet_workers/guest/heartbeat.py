"""Decides what a guest's silence means. No I/O here."""

from collections.abc import Callable
from dataclasses import dataclass

from sandfleet_templates.agent.link import HostLink

_RESYNC_AFTER = 2.0
_BOOT_FACTOR = 4  # a large guest takes long to boot under emulation


@dataclass(frozen=True)
class HeartbeatPolicy:
    """Silence is added up tick by tick, so that time in which the worker itself was stalled never counts."""

    limit: float = 30.0
    tick: float = 1.0
    chance: Callable[[float], float] = lambda seconds: seconds
    """For how many of the last so many seconds the host let the guest run."""
    starved: Callable[[], float] = lambda: 0.0
    """For how many seconds in all the guest has waited for a CPU of the host."""


class Heartbeat:
    def __init__(self, link: HostLink, policy: HeartbeatPolicy) -> None:
        self._link = link
        self._policy = policy
        self.ran = 0.0  # in the last tick
        self._starved = policy.starved()
        self._counts = (0, 0)
        self._silent = 0.0  # without any frame
        self._stuck = 0.0  # without a usable frame
        self._resync_at = _RESYNC_AFTER

    @property
    def limit(self) -> float:
        return self._policy.limit * (1 if self._link.started else _BOOT_FACTOR)

    def tick(self) -> bool:
        """Ping the guest and resynchronise the link as needed. False once it has been silent too long."""
        link = self._link
        before, self._starved = self._starved, self._policy.starved()
        self.ran = max(self._policy.tick - (self._starved - before), 0)
        heard, outdated = self._counts
        self._counts = (link.frames_heard, link.frames_outdated)
        if link.frames_heard > heard:
            self._silent, self._stuck, self._resync_at = 0.0, 0.0, _RESYNC_AFTER
        else:
            waited = min(self._policy.chance(self._policy.tick), self.ran)
            self._stuck += waited
            self._silent = 0.0 if link.frames_outdated > outdated else self._silent + waited
        if link.started and self._stuck >= self._resync_at:
            # Ever more rarely: a new epoch voids the answer that a merely slow guest is about to give.
            self._resync_at *= 2
            link.resync()
        link.ping()
        return self._silent < self.limit
