"""Work that requests share, and work that must stay off the event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sandfleet_store.runtime.aio import stop, uncancellable

from .errors import PackageUnavailable

T = TypeVar("T")

_THREADS = ThreadPoolExecutor(8, "packages")
# A parsed index takes several times its size in memory, so large ones take turns.
_LARGE = ThreadPoolExecutor(1, "packages-large")
_LARGE_FROM = 2 * 1024 * 1024
_AT_ONCE = 512


async def off_loop(work: Callable[[], T], size: int = 0) -> T:
    """A cancelled caller still waits for the thread, so no file is closed under it."""
    future = (_LARGE if size >= _LARGE_FROM else _THREADS).submit(work)
    done = asyncio.wrap_future(future)
    try:
        return await asyncio.shield(done)
    except asyncio.CancelledError:
        if not future.cancel():
            await uncancellable(asyncio.wait([done]))
            done.exception()
        raise


class SingleFlight:
    """At most one task for each key. It runs on even if all who wait for it are cancelled."""

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def join(self, key: str, work: Callable[[], Coroutine[Any, Any, None]]) -> "asyncio.Future[None]":
        if key not in self._tasks:
            if len(self._tasks) >= _AT_ONCE:
                raise PackageUnavailable(f"this worker is fetching {_AT_ONCE} indexes already; try again")
            self._tasks[key] = asyncio.create_task(work())
            self._tasks[key].add_done_callback(lambda _: self._forget(key))
        return asyncio.shield(self._tasks[key])

    async def close(self) -> None:
        await asyncio.gather(*map(stop, list(self._tasks.values())))

    def _forget(self, key: str) -> None:
        if not (task := self._tasks.pop(key)).cancelled():
            task.exception()  # nobody may be left to take it
