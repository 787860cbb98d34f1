"""asyncio helpers: steps that must not be cancelled half way, threads, and groups of tasks."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, TypeVar

import structlog

T = TypeVar("T")
log = structlog.get_logger()

_bulk = ThreadPoolExecutor(8, thread_name_prefix="bulk")


async def uncancellable(step: Awaitable[T]) -> T:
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


async def stop(task: "asyncio.Future[Any]") -> None:
    """Cancel a task and wait for its clean-up, dropping what it raises."""
    if not task.done():
        task.cancel()  # at once: the shielded step starts only on the loop's next turn
        await uncancellable(wait_cancelled([task]))
    if not task.cancelled():
        task.exception()


@asynccontextmanager
async def racing(*steps: Awaitable[Any]) -> AsyncIterator[list["asyncio.Future[Any]"]]:
    """Enter the block when the first of `steps` has ended. Leaving it stops them all, in the order given."""
    tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(step) for step in steps]
    async with AsyncExitStack() as stack:
        for task in reversed(tasks):
            stack.push_async_callback(stop, task)
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        yield tasks


async def in_thread(step: Callable[..., T], *arguments: object) -> T:
    """Run blocking work to its end even on cancel, so that no clean-up runs while it is under way."""
    return await uncancellable(asyncio.get_running_loop().run_in_executor(None, step, *arguments))


async def in_bulk_thread(step: Callable[..., T], *arguments: object) -> T:
    """Like `in_thread`, for work on large files, behind which the short steps of other VMs must not queue."""
    return await uncancellable(start_in_bulk_thread(step, *arguments))


async def in_cancellable_thread(step: Callable[[], T], cancel: threading.Event) -> T:
    """For long work that ends soon once `cancel` is set. It gets a thread of its own."""
    thread = ThreadPoolExecutor(1, thread_name_prefix="long")
    running = asyncio.get_running_loop().run_in_executor(thread, step)
    thread.shutdown(wait=False)
    try:
        await asyncio.wait([running])
    except asyncio.CancelledError:
        cancel.set()
        await uncancellable(asyncio.gather(running, return_exceptions=True))
        raise
    return running.result()


def in_own_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """For work that may take minutes, and must neither wait for a thread nor hold up the worker's exit."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="own", daemon=True).start()
    return asyncio.wrap_future(done)


def threadsafe_callback(callback: Callable[[str], None]) -> Callable[[str], None]:
    """Lets a thread call `callback` on this loop."""
    loop = asyncio.get_running_loop()

    def report(line: str) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(callback, line)

    return report


def start_in_bulk_thread(step: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(_bulk, step, *arguments)


async def wait_cancelled(tasks: Iterable["asyncio.Future[Any]"]) -> None:
    """Wait for cancelled tasks, and cancel again each second: a library's timeout may swallow a cancel."""
    pending = set(tasks)
    while pending:
        _, pending = await asyncio.wait(pending, timeout=1)
        for task in pending:
            task.cancel()


@asynccontextmanager
async def background(*coroutines: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run tasks for as long as the block does. Unlike a task group, it does not wrap the block's error."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await wait_cancelled(tasks)
        for task in tasks:
            if not task.cancelled() and task.exception():
                log.error("a background task failed", exc_info=task.exception())


async def for_each_concurrently(
    limit: int, call: Callable[[T], Awaitable[object]], items: Iterable[T]
) -> None:
    """Call for each item. The first failure cancels the rest, and is raised as it is."""
    remaining = iter(items)

    async def consume() -> None:
        for item in remaining:
            await call(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(limit):
                group.create_task(consume())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
