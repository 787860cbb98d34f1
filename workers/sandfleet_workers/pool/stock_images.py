"""The images of templates, built on first use."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import structlog

from sandfleet_store.runtime.settings import Settings
from sandfleet_templates import stock
from sandfleet_templates.models import Image, Progress

T = TypeVar("T")
log = structlog.get_logger()


def in_own_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """For builds, which take minutes and must not hold up the worker's exit as an executor's thread would."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="build", daemon=True).start()
    return asyncio.wrap_future(done)


@dataclass
class _Build:
    image: "asyncio.Future[Image]"
    watchers: list[Progress] = field(default_factory=list)


class StockImages:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._builds: dict[str, _Build] = {}

    def is_built(self, ref: str) -> bool:
        name, version = stock.resolve(ref)
        return stock.cached_stock(name, self._settings.cache, version=version) is not None

    async def get(self, ref: str, progress: Progress) -> Image:
        """Every waiting job sees the build's progress, and cancelling one of them does not stop it."""
        build = self._builds.get(ref)
        if build is None or _is_broken(build):
            build = self._builds[ref] = self._start(ref)
        build.watchers.append(progress)
        try:
            return await asyncio.shield(build.image)
        finally:
            build.watchers.remove(progress)

    def _start(self, ref: str) -> _Build:
        name, version = stock.resolve(ref)
        loop, settings = asyncio.get_running_loop(), self._settings

        def tell(line: str) -> None:
            log.info("building", template=ref, step=line)
            for watcher in build.watchers:
                watcher(line)

        def progress(line: str) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(tell, line)

        ensure = partial(stock.ensure_stock, name, settings.cache, version=version, mirror=settings.mirror)
        build = _Build(in_own_thread(partial(ensure, progress=progress)))
        return build


def _is_broken(build: _Build) -> bool:
    """It failed, or somebody has emptied the cache since."""
    return build.image.done() and bool(build.image.exception() or not build.image.result().path.exists())
