"""What `sandfleet setup` does, with or without a fleet."""

import asyncio
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from sandfleet.errors import Unavailable
from sandfleet_store.backends import Backends, open_backends
from sandfleet_store.runtime.aio import in_own_thread, in_thread
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates import cache, stock
from sandfleet_templates.models import Progress

from ..parts.cache import PartCache
from ..parts.store import open_part_store
from .local import Buildable, LocalBuild, buildables
from .publisher import BuildPublisher
from .transfer import upload

T = TypeVar("T")

DEFAULT = stock.pinned("code")

_CONNECT_WITHIN = 20.0

Fleet = Callable[[], AbstractContextManager[Settings]]
"""Gives a fleet's settings, and has its Redis up meanwhile."""


async def prepare(settings: Settings, fleet: Fleet | None, progress: Progress) -> dict[str, str]:
    """See to it that this host or its fleet has the kit and the default template. Return digests by key,
    the kit's first.
    """
    needed = [each for each in buildables(settings).values() if _is_needed(each)]
    async with AsyncExitStack() as stack:
        try:
            opened = await stack.enter_async_context(_connect(fleet)) if fleet else None
        except Unavailable as error:
            progress(f"{error}, so this host gets builds of its own")
            opened = None
        if not opened:
            return {key: each.digest for key, each in (await _build(needed, progress)).items()}
        _, builds = opened
        found = await _all_to_their_end({each.key: builds.get(each.key, progress) for each in needed})
        for what in needed:
            if not isinstance(found[what.key], LocalBuild):
                progress(f"The fleet has {what.title}")
            elif await builds.store_answers():  # otherwise a worker will
                progress(f"Publishing {what.title}")
                await builds.publish_now(what.key)
        return {key: each.digest for key, each in found.items()}


async def refresh(settings: Settings, fleet: Fleet | None, progress: Progress) -> dict[str, str]:
    """Build anew all that this host or its fleet has, and make it current: all of it, or on failure none."""
    published: set[str] = set()
    if fleet:
        async with _connect(fleet) as (_, builds):
            published = {each.key for each in builds.view.builds}
    known = buildables(settings)
    keys = [key for key, each in known.items() if _is_needed(each) or key in published or each.find()]
    with cache.staging(settings.cache) as staged:
        anew = buildables(settings.model_copy(update={"cache": staged}))
        made = await _build([anew[key] for key in keys], progress)
        if fleet:
            async with _connect(fleet) as (backends, builds):
                keep = partial(_keep_for_pinned_jobs, backends, builds, keys, progress)
                await retry_while_unavailable("publishing what queued jobs need", keep)
                await _replace(backends, builds, made, staged, settings.cache, progress)
        else:
            with cache.installed(staged, settings.cache):
                pass
    return {key: each.digest for key, each in made.items()}


def _is_needed(what: Buildable) -> bool:
    return what.is_kit or what.key == DEFAULT


async def _build(wanted: Iterable[Buildable], progress: Progress) -> dict[str, LocalBuild]:
    return await _all_to_their_end(
        {each.key: in_own_thread(partial(each.build, progress)) for each in wanted}
    )


async def _all_to_their_end(builds: Mapping[str, Awaitable[T]]) -> dict[str, T]:
    """A build keeps about one core busy. If one fails, the others still end and clean up."""
    running = {key: asyncio.ensure_future(each) for key, each in builds.items()}
    await asyncio.gather(*running.values(), return_exceptions=True)
    return {key: each.result() for key, each in running.items()}


async def _keep_for_pinned_jobs(
    backends: Backends, builds: BuildPublisher, keys: Iterable[str], progress: Progress
) -> None:
    """A batch may have begun on a build that is not published yet. Its other jobs must find that one."""
    ledger = backends.ledger
    if not await ledger.shared_builds.has_pinned_jobs([each.name for each in await ledger.tenants.all()]):
        return
    for what in (builds.known[key] for key in keys):
        if not (what.is_kit or builds.view.find(what.key)) and await in_thread(what.find) is not None:
            await builds.get(what.key, progress)
            await builds.publish_now(what.key)


async def _replace(
    backends: Backends,
    builds: BuildPublisher,
    made: Mapping[str, LocalBuild],
    staged: Path,
    local_cache: Path,
    progress: Progress,
) -> None:
    """An outage is waited out, since the builds took minutes, and go if this fails."""
    new, damaged = [], {each.key for each in builds.view.builds if each.damaged}
    for key, local in made.items():
        progress(f"Publishing {builds.known[key].title}")
        store = partial(upload, builds.parts, builds.known[key], local, repair=key in damaged)
        new.append(await retry_while_unavailable("storing a build", store))
    publish = partial(backends.ledger.shared_builds.publish, new, replace=True)
    with cache.installed(staged, local_cache):  # first, so that this host's workers find the plain files
        if not await retry_while_unavailable("publishing the builds", publish):
            raise Unavailable("the fleet collected a part before all were stored; raise `keep_uploads`")


@asynccontextmanager
async def _connect(fleet: Fleet) -> AsyncIterator[tuple[Backends, BuildPublisher]]:
    async with AsyncExitStack() as stack:
        settings = stack.enter_context(fleet())
        try:
            async with asyncio.timeout(_CONNECT_WITHIN * settings.deadline_scale):
                backends = await stack.enter_async_context(open_backends(settings))
        except TimeoutError:
            raise Unavailable("the fleet's Redis does not answer") from None
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sandfleet-setup-")))
        parts = open_part_store(PartCache(folder), backends)
        name, ledger = f"`sandfleet setup` on {socket.gethostname()}", backends.ledger.shared_builds
        builds = BuildPublisher(name, buildables(settings), ledger, parts, backends.store, settings)
        yield backends, await stack.enter_async_context(builds.running())
