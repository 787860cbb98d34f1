"""Retries for outages of Redis and the object store."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

import structlog

from sandfleet.errors import SandfleetError, Unavailable

T = TypeVar("T")
log = structlog.get_logger()
_LONGEST_PAUSE = 2.0
_LOG_EVERY = 30.0


class RetryBackoff:
    """Pauses between tries, and logs an outage without flooding the log."""

    def __init__(self, what: str, longest_pause: float = _LONGEST_PAUSE) -> None:
        self._what, self._longest = what, longest_pause
        self._pause = 0.0
        self._logged_at = -_LOG_EVERY

    async def wait(self, error: Exception) -> None:
        if time.monotonic() - self._logged_at >= _LOG_EVERY:
            self._logged_at = time.monotonic()
            _log_retry(self._what, error)
        self._pause = min(self._pause * 2 or 0.05, self._longest)
        await asyncio.sleep(self._pause * random.uniform(0.5, 1))

    def reset(self) -> None:
        self._pause = 0.0


async def retry_while_unavailable(what: str, call: Callable[[], Awaitable[T]]) -> T:
    """Repeat `call` for as long as it raises `Unavailable`."""
    backoff = RetryBackoff(what)
    while True:
        try:
            return await call()
        except Unavailable as error:
            await backoff.wait(error)


async def repeat_forever(
    what: str, step: Callable[[], Awaitable[object]], *, longest_pause: float
) -> NoReturn:
    """Run `step` in a loop. An exception is logged and followed by a pause, and never ends the loop."""
    backoff = RetryBackoff(what, longest_pause)
    while True:
        try:
            await step()
            backoff.reset()
        except Exception as error:
            await backoff.wait(error)


@contextmanager
def log_and_continue(what: str, **facts: object) -> Iterator[None]:
    """For one of many steps that a later round repeats: its failure is logged, and the others go on."""
    try:
        yield
    except Exception as error:
        _log_retry(what, error, **facts)


def _log_retry(what: str, error: Exception, **facts: object) -> None:
    unexpected = not isinstance(error, SandfleetError)
    log.warning("will try again", what=what, **facts, cause=str(error), exc_info=unexpected and error)
