"""The images of stock templates: the fleet's builds, from this host's cache where that has the same bytes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import structlog

from sandfleet.errors import Unavailable
from sandfleet_store.chunks.names import FLEET
from sandfleet_store.ledger.storage.shared_builds import SharedBuild, StockPin
from sandfleet_store.runtime.aio import in_thread
from sandfleet_store.runtime.retries import RetryBackoff, log_and_continue
from sandfleet_templates import cache, stock
from sandfleet_templates.models import Image, Progress

from ..fleet_builds.local import IMAGE, LocalBuild
from ..fleet_builds.publisher import BuildPublisher
from ..fleet_builds.transfer import document_of
from ..parts.lazy_file import LazyFile
from ..parts.part import PartDamaged
from ..parts.pins import Pins

log = structlog.get_logger()

_OUTDATED_AFTER = 60.0  # without a job, for a build that has been replaced
_TRY_STORE_AFTER = 30.0


@dataclass
class _OpenImage:
    image: Image
    pins: Pins
    is_local: bool  # its file is in the cache of builds
    build: SharedBuild | None = None  # once it is known to be published
    is_lent: bool = False
    users: int = 0
    used: float = field(default_factory=time.monotonic)

    @property
    def is_usable(self) -> bool:
        source = self.image.source
        return not source.is_damaged if isinstance(source, LazyFile) else self.image.path.exists()


class StockImages:
    def __init__(self, builds: BuildPublisher) -> None:
        self._builds, self._parts = builds, builds.parts
        self._open: dict[tuple[str, str], _OpenImage] = {}  # by NAME@VERSION and digest
        self._store_is_away_until = 0.0

    def is_built(self, ref: str) -> bool:
        """By this host, or for the fleet."""
        return bool(self._builds.view.find(key := stock.pinned(ref)) or self._builds.known[key].find())

    async def get(self, ref: str, progress: Progress, pin: StockPin | None = None) -> Image:
        """Every waiting job sees a build's progress. Without `pin`, it is the current one."""
        return (await self._get(stock.pinned(ref), progress, pin)).image

    @asynccontextmanager
    async def use(self, ref: str, progress: Progress, pin: StockPin | None) -> AsyncIterator[Image]:
        """Like `get`, and the image stays during the block though it is replaced."""
        opened = await self._get(stock.pinned(ref), progress, pin)
        opened.users += 1
        try:
            yield opened.image
        finally:
            opened.users, opened.used = opened.users - 1, time.monotonic()

    async def wait_until_published(self, ref: str) -> None:
        await self._builds.wait_until_published(stock.pinned(ref))

    def is_outdated(self, ref: str, digest: str) -> bool:
        """The fleet has another build now, and no job here has used this one lately."""
        current, opened = self._builds.view.find(ref), self._open.get((ref, digest))
        is_used = opened and (opened.users or time.monotonic() - opened.used < _OUTDATED_AFTER)
        return bool(current and current.digest != digest and not is_used)

    async def tidy(self) -> set[str]:
        """Close the outdated images, and return their digests. Report damage, and lend what is published."""
        closed = set()
        for key, opened in list(self._open.items()):
            if self.is_outdated(*key):
                self._close(key)
                closed.add(key[1])
                if opened.is_local:
                    await in_thread(cache.release, opened.image.path.parent)
            elif not opened.is_usable:
                await self._give_up(key, opened)
        for (ref, digest), opened in list(self._open.items()):
            build = opened.build or self._builds.view.find(ref)
            if opened.is_local and not opened.is_lent and build and build.digest == digest:
                with log_and_continue("reading a stock template's list of chunks"):
                    await self._lend(opened, build)
        return closed

    async def _get(self, ref: str, progress: Progress, pin: StockPin | None) -> _OpenImage:
        backoff = RetryBackoff(f"fetching {ref}")
        while True:
            build = await self._builds.get(ref, progress, pin)
            if (opened := self._open.get((ref, build.digest))) and not opened.is_usable:
                await self._give_up((ref, build.digest), opened)
                continue
            try:
                if isinstance(build, LocalBuild):
                    opened = self._open_local(ref, build)
                elif not opened:
                    opened = await self._open_published(build)
            except PartDamaged as error:
                assert isinstance(build, SharedBuild)
                await self._builds.report_damage(build, error)
            except Unavailable as error:
                await backoff.wait(error)
            else:
                if isinstance(build, SharedBuild) and build.digest == opened.image.digest:
                    self._hold(opened, build)
                opened.used = time.monotonic()
                return opened

    async def _open_published(self, build: SharedBuild) -> _OpenImage:
        """While the store is away, a build of this host's with other bytes stands in for it."""
        ref, part = build.key, document_of(build).parts[IMAGE]
        async with self._parts.cache.lock(("stock", ref, build.digest)):
            if opened := self._open.get((ref, build.digest)):
                return opened
            own, pins = await in_thread(self._builds.known[ref].find), Pins(self._parts.cache, FLEET)
            if own and own.digest == build.digest:
                await pins.recognize(own.files[IMAGE], part)
                return self._open_local(ref, own)
            if own and time.monotonic() < self._store_is_away_until:
                return self._open_local(ref, own)
            try:
                if own and not await self._builds.store_answers():
                    raise Unavailable("the object store does not answer")
                source = await self._parts.open(pins, IMAGE, part)
            except Unavailable as error:
                if not own:
                    raise
                log.warning("using this host's build in place of the fleet's", template=ref, cause=str(error))
                self._store_is_away_until = time.monotonic() + _TRY_STORE_AFTER
                return self._open_local(ref, own)
            if not isinstance(source, LazyFile):
                await pins.recognize(source, part)
            opened = _OpenImage(stock.image_of(ref, build.digest, source), pins, is_local=False)
            self._open[ref, build.digest] = opened
            return opened

    def _open_local(self, ref: str, local: LocalBuild) -> _OpenImage:
        image = stock.image_of(ref, local.digest, local.files[IMAGE])
        new = _OpenImage(image, Pins(self._parts.cache, FLEET), is_local=True)
        return self._open.setdefault((ref, local.digest), new)

    def _hold(self, opened: _OpenImage, build: SharedBuild) -> None:
        if opened.build:
            self._builds.release(opened.build)
        opened.build = build
        self._builds.hold(build)

    async def _lend(self, opened: _OpenImage, build: SharedBuild) -> None:
        """Templates that are built on it then read its chunks from this host's file."""
        try:
            await self._parts.lend(IMAGE, document_of(build).parts[IMAGE], opened.image.path)
            opened.is_lent = True
        except PartDamaged as error:
            opened.build = None
            self._builds.release(build)
            await self._builds.report_damage(build, error)

    async def _give_up(self, key: tuple[str, str], opened: _OpenImage) -> None:
        if self._open.get(key) is opened:
            self._close(key)
            if opened.build and isinstance(opened.image.source, LazyFile):
                await self._builds.report_damage(opened.build, "one of its chunks cannot be read")

    def _close(self, key: tuple[str, str]) -> None:
        opened = self._open.pop(key)
        opened.pins.release()
        if opened.build:
            self._builds.release(opened.build)
