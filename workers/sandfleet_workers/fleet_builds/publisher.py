"""Agrees with the other workers on who builds and publishes what the fleet lacks.

The lease only spares work. Whatever happens to it, the first build that is published is the fleet's.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import structlog

from sandfleet.errors import HostError, SandfleetError, Unavailable
from sandfleet_store.ledger.storage.shared_builds import (
    BuildLeaseHolder,
    SharedBuild,
    SharedBuilds,
    SharedBuildsView,
    StockPin,
)
from sandfleet_store.objects import ObjectStore
from sandfleet_store.runtime.aio import (
    background,
    in_own_thread,
    in_thread,
    racing,
    stop,
    threadsafe_callback,
)
from sandfleet_store.runtime.retries import RetryBackoff, repeat_forever, retry_while_unavailable
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates.models import Progress

from ..network.packages.upstreams import tool_defaults
from ..parts.store import PartStore
from ..vm.driver import VmFault
from .local import Buildable, LocalBuild
from .transfer import document_of, upload

log = structlog.get_logger()

POLL = 2.0

_ASK_FOR = 2.5  # polls, in which a worker that has a build can offer it before this one makes another
_PUBLISH_AFTER = 30.0  # unless it is wanted sooner. The first jobs have the host to themselves
_STORE_ANSWERS_WITHIN = 10.0
_RELEASE_WITHIN = 2.0
_TELL_EVERY = 15.0
_LONGEST_PAUSE = 30.0


@dataclass
class _Publication:
    """This worker's part in getting one key published."""

    what: Buildable
    task: "asyncio.Task[None]" = field(init=False)
    local: LocalBuild | None = None  # that may be used meanwhile
    is_usable: asyncio.Event = field(default_factory=asyncio.Event)  # or the task has ended
    is_urgent: asyncio.Event = field(default_factory=asyncio.Event)
    may_build: bool = False
    watchers: list[Progress] = field(default_factory=list)
    refusals: "asyncio.Queue[SandfleetError] | None" = None  # of the store, for whoever must know

    def offer(self, local: LocalBuild) -> None:
        self.local = local
        self.is_usable.set()

    def note_failure(self, error: Exception) -> None:
        if self.refusals and isinstance(error, SandfleetError) and not isinstance(error, Unavailable):
            self.refusals.put_nowait(error)

    def tell(self, line: str) -> None:
        log.info("building", what=self.what.key, step=line)
        for watcher in self.watchers:
            watcher(line)


class BuildPublisher:
    def __init__(
        self,
        name: str,
        known: Mapping[str, Buildable],
        ledger: SharedBuilds,
        parts: PartStore,
        store: ObjectStore,
        settings: Settings,
    ) -> None:
        self.known, self.parts, self.view = known, parts, SharedBuildsView()
        self._name, self._ledger, self._store, self._settings = name, ledger, store, settings
        self._publications: dict[str, _Publication] = {}
        self._used: set[str] = set()
        self._in_use: set[SharedBuild] = set()
        self._reading = asyncio.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["BuildPublisher"]:
        await retry_while_unavailable("reading the fleet's builds", self.read)
        try:
            async with background(
                repeat_forever("following the fleet's builds", self._follow, longest_pause=POLL),
                repeat_forever("keeping the fleet's builds", self._keep, longest_pause=_LONGEST_PAUSE),
            ):
                yield self
        finally:
            await asyncio.gather(*(stop(each.task) for each in self._publications.values()))

    async def read(self) -> None:
        async with self._reading:  # or a late reply could replace a newer one
            old, self.view = self.view, await self._ledger.read(self.view)
        for build in self.view.builds if self.view.revision != old.revision else ():
            with suppress(HostError):  # a newer release's
                tool_defaults.add_published(document_of(build).registries)

    async def get(
        self, key: str, progress: Progress, pin: StockPin | None = None
    ) -> SharedBuild | LocalBuild:
        """The fleet's build, or until there is one this host's. Cancelling this does not stop a build."""
        self._used.add(key)
        if pin and pin.revision != self.view.revision:
            await retry_while_unavailable("reading the fleet's builds", self.read)
        while not (build := self.view.find(key, pin.at if pin else None)):
            publication = self._begin(key)
            publication.may_build = True
            publication.watchers.append(progress)
            try:
                await publication.is_usable.wait()
            finally:
                publication.watchers.remove(progress)
            if publication.task.done():
                if not publication.task.cancelled():
                    publication.task.result()
            elif publication.local and publication.local.exists:
                return publication.local
            else:
                await stop(publication.task)
        return build

    def hurry(self, key: str) -> None:
        """Publish it now, if that is yet to be done."""
        if publication := self._publications.get(key):
            publication.is_urgent.set()

    async def wait_until_published(self, key: str) -> None:
        """After `get`."""
        self.hurry(key)
        if publication := self._publications.get(key):
            await asyncio.wait([publication.task])

    async def publish_now(self, key: str) -> None:
        """Like `wait_until_published`, for a command: of the store's failures it waits out only an outage."""
        if publication := self._publications.get(key):
            publication.refusals = asyncio.Queue()
            async with racing(self.wait_until_published(key), publication.refusals.get()) as (_, refusal):
                if refusal.done():
                    raise refusal.result()

    def hold(self, build: SharedBuild) -> None:
        """Keep it in the fleet until it is `release`d, though it is a kit or has been replaced."""
        self._in_use.add(build)

    def release(self, build: SharedBuild) -> None:
        self._in_use.discard(build)

    async def report_damage(self, build: SharedBuild, cause: Exception | str) -> None:
        log.error("a published build is damaged, and will be replaced", what=build.key, cause=str(cause))
        await retry_while_unavailable("reporting damage", partial(self._ledger.report_damage, build))
        await retry_while_unavailable("reading the fleet's builds", self.read)

    async def store_answers(self) -> bool:
        with suppress(SandfleetError, TimeoutError):
            async with asyncio.timeout(_STORE_ANSWERS_WITHIN * self._settings.deadline_scale):
                await self._store.check()
            return True
        return False

    async def _follow(self) -> None:
        """Offer what another worker waits for, and publish again what the fleet has lost."""
        await asyncio.sleep(POLL)
        await self.read()
        for key in self.known.keys() & {*self.view.wanted, *self._used}:
            if self.view.find(key):
                continue
            if key in self._publications or await in_thread(self.known[key].find) is not None:
                self._begin(key)
            if key in self.view.wanted:
                self.hurry(key)

    async def _keep(self) -> None:
        kits = (self.view.find(key) for key in self._used if self.known[key].is_kit)
        if builds := {*self._in_use, *filter(None, kits)}:
            await self._ledger.keep(builds)
        await asyncio.sleep(min(self._settings.keep_uploads / 3, 60) if builds else POLL)

    def _begin(self, key: str) -> _Publication:
        if not (publication := self._publications.get(key)) or publication.task.done():
            publication = self._publications[key] = _Publication(self.known[key])
            publication.task = asyncio.create_task(self._publish(publication))

            def ended(task: "asyncio.Task[None]") -> None:
                if self._publications.get(key) is publication:
                    del self._publications[key]
                publication.is_usable.set()
                if not task.cancelled() and task.exception():
                    log.warning("a build failed", what=key, cause=str(task.exception()))

            publication.task.add_done_callback(ended)
        return publication

    async def _publish(self, publication: _Publication) -> None:
        """Ends when the fleet has a build, whoever made it. Fails only if this host's own build does."""
        what, began, told = publication.what, time.monotonic(), -_TELL_EVERY
        backoff = RetryBackoff(f"publishing {what.title}", _LONGEST_PAUSE)
        me = BuildLeaseHolder(secrets.token_hex(8), self._name)
        while True:
            try:
                await self.read()
                local = await in_thread(what.find)
                if self.view.find(what.key) or not (local or publication.may_build):
                    return
                if local or time.monotonic() - began >= _ASK_FOR * POLL:
                    me = replace(me, digest=local.digest if local else "")
                    holder = await self._ledger.lease(what.key, me, self._settings.lease)
                    if holder == me:
                        await self._lead(publication, me, local)
                        continue
                    # A snapshot brings its own kit, so only images must be the same everywhere.
                    if local and (what.is_kit or local.digest == holder.digest):
                        publication.offer(local)
                    if not publication.local and time.monotonic() - told >= _TELL_EVERY:
                        told, doing = time.monotonic(), "publish" if holder.digest else "build"
                        publication.tell(f"Waiting for {holder.name} to {doing} {what.title}")
                        if local and not await self.store_answers():
                            publication.offer(local)
                if publication.is_urgent.is_set() or not publication.local:
                    await self._ledger.want(what.key, 2 * POLL)
                await asyncio.sleep(POLL / 4)
            except _BuildFailed as error:
                raise error.cause from None
            except (SandfleetError, VmFault, OSError) as error:
                publication.note_failure(error)
                await backoff.wait(error)

    async def _lead(self, publication: _Publication, me: BuildLeaseHolder, local: LocalBuild | None) -> None:
        """After any failure the lease is given up, since another worker may fare better."""
        what, seconds = publication.what, self._settings.lease

        async def renew() -> None:
            await asyncio.sleep(seconds / 4)
            await self._ledger.lease(what.key, me, seconds)

        try:
            async with background(repeat_forever("renewing a build's lease", renew, longest_pause=POLL)):
                await self.read()  # the last holder may have published it just before letting go
                if self.view.find(what.key):
                    return
                local = local or await _build(publication)
                me = replace(me, digest=local.digest)
                publication.offer(local)
                is_repair = any(each.key == what.key and each.damaged for each in self.view.builds)
                with suppress(TimeoutError):
                    async with asyncio.timeout(0 if is_repair else self._delay):
                        await publication.is_urgent.wait()
                publication.is_urgent.set()
                await self.read()
                if not self.view.find(what.key):
                    await self._ledger.publish([await upload(self.parts, what, local, repair=is_repair)])
                    log.info("build published", what=what.key, digest=local.digest)
        finally:
            with suppress(SandfleetError, TimeoutError):
                async with asyncio.timeout(_RELEASE_WITHIN):
                    await self._ledger.lease(what.key, me, 0)

    @property
    def _delay(self) -> float:
        return _PUBLISH_AFTER * self._settings.deadline_scale


class _BuildFailed(Exception):
    """Unlike an outage, it is not waited out."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


async def _build(publication: _Publication) -> LocalBuild:
    try:
        return await in_own_thread(partial(publication.what.build, threadsafe_callback(publication.tell)))
    except (SandfleetError, OSError) as error:
        raise _BuildFailed(error if isinstance(error, SandfleetError) else HostError(str(error))) from error
