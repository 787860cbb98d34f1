"""Steps that must not be cancelled half way."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_bulk = ThreadPoolExecutor(8, thread_name_prefix="bulk")


async def to_the_end(step: Awaitable[T]) -> T:
    """Unlike `asyncio.shield`, hold a cancellation back until the step is over."""
    task = asyncio.ensure_future(step)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from None if task.cancelled() else task.exception()
    return task.result()


async def in_thread(step: Callable[..., T], *arguments: object) -> T:
    """Run blocking work so that no clean-up can overtake it."""
    return await to_the_end(asyncio.get_running_loop().run_in_executor(None, step, *arguments))


async def in_bulk(step: Callable[..., T], *arguments: object) -> T:
    """Like `in_thread`, for work on large files, behind which the short steps of other VMs must not queue."""
    return await to_the_end(in_background(step, *arguments))


def in_background(step: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(_bulk, step, *arguments)
