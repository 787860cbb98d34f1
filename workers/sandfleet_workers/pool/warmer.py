"""Tells the pool which VMs to keep ready whatever the demand, and lets go of images that nothing needs."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack

import structlog

from sandfleet.errors import SandfleetError
from sandfleet.models.templates import Warmth
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.accounts.tenants import DEFAULT
from sandfleet_store.ledger.leases.attempts import HeldVersion
from sandfleet_store.runtime.aio import background
from sandfleet_store.runtime.retries import repeat_forever
from sandfleet_templates import stock
from sandfleet_templates.models import Image
from sandfleet_templates.progress import silent

from ..vm.driver import Shape, VmFault
from .template_versions import TemplateImages
from .vm_kind import VmKind
from .warm_pool import WarmPool

log = structlog.get_logger()

_EVERY = 2.0
_AFTER_A_FAILURE = 60.0


class PoolWarmer:
    def __init__(
        self, pool: WarmPool, images: TemplateImages, ledger: Ledger, prewarm: Sequence[str]
    ) -> None:
        self._pool, self._images, self._ledger = pool, images, ledger
        self._prewarmed = {("", name): Warmth(count=1) for name in prewarm if images.stock.is_built(name)}

    async def run(self) -> None:
        async with background(repeat_forever("releasing images", self._release, longest_pause=_EVERY)):
            await repeat_forever("keeping templates warm", self._follow, longest_pause=_AFTER_A_FAILURE)

    async def _follow(self) -> None:
        wanted, pause = self._prewarmed | await self._ledger.templates.warm(), _EVERY
        kept: dict[VmKind, int] = {}
        limits: dict[str, int | None] = {}
        seen = Counter[str]()
        async with AsyncExitStack() as stack:
            for (tenant, name), warmth in sorted(wanted.items()):
                if tenant and tenant not in limits:
                    found = await self._ledger.tenants.get(tenant)
                    limits[tenant] = found.rules.max_warm_shapes if found else 0
                seen[tenant] += 1
                if (most := limits.get(tenant)) is not None and seen[tenant] > most:  # it was lowered since
                    continue
                try:
                    if warmth.count and (image := await self._image(tenant, name, stack)):
                        shape = Shape(warmth.cpus, warmth.memory, warmth.disk)
                        kept[VmKind(image.for_tenant(tenant or DEFAULT), shape)] = warmth.count
                except (SandfleetError, VmFault) as error:
                    log.warning("cannot warm a template", template=name, cause=str(error))
                    pause = _AFTER_A_FAILURE
            self._pool.keep(kept, limits)
        await asyncio.sleep(pause)

    async def _image(self, tenant: str, name: str, stack: AsyncExitStack) -> Image | None:
        version = await self._ledger.templates.find(tenant, name) if tenant else None
        if not version and (name in stock.STOCK or not tenant):
            return await self._images.stock.get(stock.pinned(name), silent)
        if not version:
            return None
        using = self._images.use(tenant, version.ref, HeldVersion(version.id, version.document), silent)
        return await stack.enter_async_context(using)

    async def _release(self) -> None:
        await asyncio.sleep(_EVERY)
        self._pool.forget(self._images.release_unused({image.identity for image in self._pool.images()}))
