"""When the layers of a snapshot's disk or memory are merged."""

from collections.abc import Sequence

MAX_LAYERS = 8
"""Over the base, of memory and of disk each."""


def first_to_merge(sizes: Sequence[int]) -> int:
    """Where the newest layers begin that are worth making one: at least two, and none far above the rest.

    So a large old layer is not written and uploaded again for the sake of a few small ones.
    """
    first = len(sizes) - 2
    while first > 0 and sizes[first - 1] <= 2 * sum(sizes[first:]):
        first -= 1
    return first
