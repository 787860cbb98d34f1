"""Bounds the results that a session keeps of its ended commands, and of its ended cells."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping

from sandfleet.models.spec.units import MIB

MOST_FINISHED = 256
_FINISHED_OUTPUT = 16 * MIB
_MOST_FORGOTTEN = 4096


class EndedResults:
    """The id of one that has made room stays in `forgotten`, so that a repeat of its request runs nothing."""

    def __init__(
        self, sizes: Mapping[str, int], forgotten: Iterable[str], is_delivered: Callable[[str], bool]
    ) -> None:
        """`sizes` are by id, the oldest first."""
        self.forgotten = deque(forgotten, maxlen=_MOST_FORGOTTEN)
        self._sizes, self._is_delivered = dict(sizes), is_delivered

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, id: str, size: int) -> list[str]:
        """Return those that make room for it. Results that a client has been sent go first."""
        sizes, dropped = self._sizes, []
        while sizes and (len(sizes) >= MOST_FINISHED or sum(sizes.values()) + size > _FINISHED_OUTPUT):
            dropped.append(next(filter(self._is_delivered, sizes), next(iter(sizes))))
            del sizes[dropped[-1]]
        sizes[id] = size
        self.forgotten += dropped
        return dropped
