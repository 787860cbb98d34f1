"""Runs blocking storage calls off the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from threading import Event
from typing import TypeVar

from sandfleet.errors import Unavailable

from ..runtime.thread_time import measured

T = TypeVar("T")

THREADS = 32
_CLEANUP_WAIT = 5.0


class StoreThreads:
    """Threads of a store's own, so that a stalled store cannot starve the loop's default executor."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(THREADS, thread_name_prefix="objects")
        self._stops: set[Event] = set()

    async def call(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._submit(function))

    async def call_stoppable(self, function: Callable[[Event], None]) -> None:
        """On cancel, set the function's event and give it a moment to clean up."""
        stop = Event()
        future = self._submit(lambda: function(stop))
        self._stops.add(stop)
        try:
            await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            stop.set()
            if not future.cancel():
                with suppress(Exception):  # a stalled call cleans up later, on its own
                    await asyncio.wait_for(asyncio.wrap_future(future), _CLEANUP_WAIT)
            raise
        finally:
            self._stops.discard(stop)

    async def iterate(self, items: Generator[T, None, None]) -> AsyncGenerator[T, None]:
        """Advance a generator step by step, so that a slow consumer holds no thread."""
        step: Future[T | None] | None = None
        try:
            while True:
                step = self._submit(lambda: next(items, None))
                if (item := await asyncio.wrap_future(step)) is None:
                    return
                yield item
        finally:
            if step is not None:  # a generator cannot be closed while a thread is inside it
                step.add_done_callback(lambda _: items.close())

    def close(self) -> None:
        for stop in self._stops:
            stop.set()
        self._executor.shutdown(wait=False)

    def _submit(self, function: Callable[[], T]) -> Future[T]:
        try:
            return self._executor.submit(measured(function))
        except RuntimeError as error:
            raise Unavailable(f"The object store is closed or out of threads: {error}.") from error
