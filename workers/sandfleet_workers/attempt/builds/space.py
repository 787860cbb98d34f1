"""Keeps a build's images and layers from taking the disk that its worker has promised to others."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from sandfleet.errors import TooLarge
from sandfleet.models.spec.units import MIB, format_size
from sandfleet.models.templates import BuildSpec
from sandfleet_store.runtime.aio import in_thread, stop

from ...parts.cache import PartCache
from ...pool.warm_pool import WarmPool
from ..lifecycle import Attempt

T = TypeVar("T")

_CHECK_EVERY = 0.1


@dataclass(frozen=True)
class BuildSpace:
    _attempt: Attempt[BuildSpec]
    parts: PartCache
    _pool: WarmPool

    async def enforce(self, work: Coroutine[Any, Any, T], folder: Path) -> T:
        """`folder` may outgrow the build's `disk` only while the host has space that nobody needs."""
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=_CHECK_EVERY))[0]:
                if self._is_too_much(used := await in_thread(_size_of, folder)):
                    raise TooLarge(
                        f"its images and layers have grown to {format_size(-(-used // MIB))}, past what its "
                        "`disk` reserves, and the worker has no more to spare; build it with a larger --disk"
                    )
            return task.result()
        finally:
            await stop(task)

    def _is_too_much(self, used: int) -> bool:
        disk, promised = self._attempt.claim.spec.disk, self._pool.jobs.disk
        if (vm := self._attempt.vm) and not vm.teardown:  # a RUN step shares the build's `disk`
            used, promised = used + vm.machine.usage().disk_used_bytes, promised - disk
        # Caches can yield, but all other jobs may fill their disks.
        return used > disk * MIB and self.parts.space.spare() + self.parts.idle_space < promised * MIB


def _size_of(folder: Path) -> int:
    size = 0
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            size += path.stat().st_blocks * 512
    return size
