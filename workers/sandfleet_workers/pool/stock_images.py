"""The images of templates, built on first use."""

import asyncio
from dataclasses import dataclass, field
from functools import partial

import structlog

from sandfleet_store.runtime.aio import in_own_thread, threadsafe_callback
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates import stock
from sandfleet_templates.models import Image, Progress

log = structlog.get_logger()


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
        settings = self._settings

        def tell(line: str) -> None:
            log.info("building", template=ref, step=line)
            for watcher in build.watchers:
                watcher(line)

        index = settings.pypi_url.get_secret_value() if settings.pypi_url else None
        ensure = partial(
            stock.ensure_stock, name, settings.cache, version=version, mirror=settings.mirror, index=index
        )
        build = _Build(in_own_thread(partial(ensure, progress=threadsafe_callback(tell))))
        return build


def _is_broken(build: _Build) -> bool:
    """It failed, or somebody has emptied the cache since."""
    return build.image.done() and bool(build.image.exception() or not build.image.result().path.exists())
