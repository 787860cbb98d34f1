"""Tells the pool which VMs to keep ready whatever the demand, and lets go of images that nothing needs."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

import structlog

from sandfleet.errors import SandfleetError
from sandfleet.models.templates import Warmth
from sandfleet_store.ledger.accounts.tenants import DEFAULT
from sandfleet_store.runtime.aio import background
from sandfleet_store.runtime.retries import repeat_forever
from sandfleet_templates import stock
from sandfleet_templates.models import Image
from sandfleet_templates.progress import silent

from ..attempt.workshop import Workshop
from ..vm.driver import Shape, VmFault
from .template_versions import VersionDocument
from .warm_pool import VmKind

log = structlog.get_logger()

_EVERY = 2.0
_AFTER_A_FAILURE = 60.0


class PoolWarmer:
    def __init__(self, shop: Workshop) -> None:
        self._shop, self._settings = shop, shop.fleet.settings

    async def run(self) -> None:
        built = [name for name in self._settings.prewarm if self._shop.images.is_built(name)]
        self._usual = {("", name): Warmth(count=1) for name in built}
        async with background(
            repeat_forever("keeping templates warm", self._follow, longest_pause=_AFTER_A_FAILURE),
            repeat_forever("releasing images", self._release, longest_pause=_EVERY),
        ):
            await asyncio.Future()

    async def _follow(self) -> None:
        wishes, pause = self._usual | await self._shop.fleet.ledger.templates.warm(), _EVERY
        kept: dict[VmKind, int] = {}
        limits: dict[str, int | None] = {}
        seen = Counter[str]()
        async with AsyncExitStack() as stack:
            for (tenant, name), wish in sorted(wishes.items()):
                if tenant and tenant not in limits:
                    found = await self._shop.fleet.ledger.tenants.get(tenant)
                    limits[tenant] = found.rules.max_warm_shapes if found else 0
                seen[tenant] += 1
                if (most := limits.get(tenant)) is not None and seen[tenant] > most:  # it was lowered since
                    continue
                try:
                    if wish.count and (image := await self._image(tenant, name, stack)):
                        shape = Shape(wish.cpus, wish.memory, wish.disk)
                        kept[VmKind(image.for_tenant(tenant or DEFAULT), shape)] = wish.count
                except (SandfleetError, VmFault) as error:
                    log.warning("cannot warm a template", template=name, cause=str(error))
                    pause = _AFTER_A_FAILURE
            self._shop.pool.keep(kept, limits)
        await asyncio.sleep(pause)

    async def _image(self, tenant: str, name: str, stack: AsyncExitStack) -> Image | None:
        if name in stock.STOCK or not tenant:
            return await self._shop.images.get("{}@{}".format(*stock.resolve(name)), silent)
        if not (version := await self._shop.fleet.ledger.templates.find(tenant, name)):
            return None
        document = VersionDocument.parse(version.ref, version.document)
        return await stack.enter_async_context(self._shop.versions.use(version.ref, version.id, document))

    async def _release(self) -> None:
        await asyncio.sleep(_EVERY)
        pool = self._shop.pool
        pool.forget(self._shop.versions.release_unused({image.identity for image in pool.images()}))
