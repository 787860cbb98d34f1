"""Keeps a build's images and layers from taking the disk that its worker has promised to others."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from sandfleet.errors import TooLarge
from sandfleet.models.units import MIB, format_size
from sandfleet_store.runtime.aio import in_thread, stop

T = TypeVar("T")

_LOOK_EVERY = 0.1


async def within_space(
    work: Coroutine[Any, Any, T], folder: Path, reserved: Callable[[], int], unpromised: Callable[[], int]
) -> T:
    """`folder` may outgrow the bytes reserved for it only while the disk has some that nobody needs."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=_LOOK_EVERY))[0]:
            if (used := await in_thread(_space, folder)) > reserved() and unpromised() < 0:
                raise TooLarge(
                    f"its images and layers have grown to {format_size(-(-used // MIB))}, past what its "
                    "`disk` reserves, and the worker has no more to spare; build it with a larger --disk"
                )
        return task.result()
    finally:
        await stop(task)


def _space(folder: Path) -> int:
    space = 0
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            space += path.stat().st_blocks * 512
    return space
