"""Deletes from a worker's disk what the fleet no longer keeps, and what there is no room for."""

import asyncio
import time
from collections import deque
from itertools import islice

from sandfleet_store.runtime.aio import background
from sandfleet_store.runtime.retries import repeat_forever

from ..attempt.workshop import Workshop

_EVERY = 1.0
_AT_ONCE = 500  # files, so that a large cache costs Redis no more in a second than a small one


class CacheCleaner:
    """Asks the ledger about what is here, so it needs no message, and misses nothing while it is down."""

    def __init__(self, shop: Workshop) -> None:
        self._shop, self._parts, self._ledger = shop, shop.snapshotter.parts, shop.fleet.ledger
        self._period = shop.fleet.settings.retention_every
        self._unchecked: deque[tuple[str, tuple[str, ...]]] = deque()
        self._next_pass = 0.0

    async def run(self) -> None:
        async with background(
            repeat_forever("keeping the disk free", self._parts.space.watch, longest_pause=_EVERY),
            repeat_forever("deleting removed snapshots", self._check_parts, longest_pause=self._period),
            repeat_forever("deleting removed templates", self._check_versions, longest_pause=self._period),
        ):
            await asyncio.Future()

    async def _check_parts(self) -> None:
        if not self._unchecked and time.monotonic() >= self._next_pass:
            self._unchecked.extend(self._parts.idle().items())
            self._next_pass = time.monotonic() + self._period
        files = dict(islice(self._parts.idle(unattributed=True).items(), _AT_ONCE))
        files.update(self._unchecked.popleft() for _ in range(min(len(self._unchecked), _AT_ONCE)))
        if files:
            parts = {part for made_of in files.values() for part in made_of}
            self._parts.reconcile(files, await self._ledger.parts.needed(parts))
        await asyncio.sleep(min(_EVERY, self._period))

    async def _check_versions(self) -> None:
        bases = self._shop.machines.bases
        here = {key.identity for key in bases.ready() if key.identity} | self._shop.versions.identities()
        if here and (gone := here - await self._ledger.templates.existing(here)):
            self._shop.pool.forget(gone)
            await bases.forget(gone)
        await asyncio.sleep(self._period)
