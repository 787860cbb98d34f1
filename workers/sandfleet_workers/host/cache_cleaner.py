"""Deletes from a worker's disk what the fleet no longer keeps, and what there is no room for."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field

from sandfleet_store.ledger import Ledger
from sandfleet_store.runtime.aio import background
from sandfleet_store.runtime.retries import repeat_forever

from ..parts.cache import CachedPart
from ..parts.store import PartStore
from ..pool.template_versions import TemplateImages
from ..pool.warm_pool import WarmPool
from ..vm.bases import BaseSnapshots

_EVERY = 1.0
_AT_ONCE = 500  # files, so that a large cache costs Redis no more in a second than a small one


@dataclass
class CacheCleaner:
    """Asks the ledger about what is here, so it needs no message, and misses nothing while it is down."""

    _parts: PartStore
    _bases: BaseSnapshots
    _images: TemplateImages
    _pool: WarmPool
    _ledger: Ledger
    _period: float
    _unchecked: deque[CachedPart] = field(default_factory=deque)
    _next_pass: float = 0.0

    async def run(self) -> None:
        async with background(
            repeat_forever("deleting removed snapshots", self._check_parts, longest_pause=self._period),
            repeat_forever("deleting removed templates", self._check_versions, longest_pause=self._period),
            repeat_forever("deleting replaced stock images", self._check_stock, longest_pause=self._period),
        ):
            await repeat_forever("keeping the disk free", self._parts.cache.space.watch, longest_pause=_EVERY)

    async def _check_parts(self) -> None:
        if not self._unchecked and time.monotonic() >= self._next_pass:
            self._unchecked.extend(self._parts.cache.idle())
            self._next_pass = time.monotonic() + self._period
        if files := [self._unchecked.popleft() for _ in range(min(len(self._unchecked), _AT_ONCE))]:
            needed = await self._parts.needed({key for file in files for key in file.made_of})
            self._parts.cache.reconcile(files, needed)
        await asyncio.sleep(min(_EVERY, self._period))

    async def _check_stock(self) -> None:
        stock, bases = self._images.stock, self._bases.ready()
        gone = {key.image for key in bases if not key.identity and stock.is_outdated(key.template, key.image)}
        if gone := gone | await stock.tidy():
            self._pool.forget(gone)
            await self._bases.forget(gone)
        await asyncio.sleep(min(_EVERY, self._period))

    async def _check_versions(self) -> None:
        here = {key.identity for key in self._bases.ready() if key.identity} | self._images.identities()
        if here and (gone := here - await self._ledger.templates.existing(here)):
            self._pool.forget(gone)
            await self._bases.forget(gone)
        await asyncio.sleep(self._period)
