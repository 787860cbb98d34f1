import asyncio
from dataclasses import replace

from sandfleet_store.runtime.aio import background
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates.models import Startup
from sandfleet_workers.pool.vm_kind import VmKind
from sandfleet_workers.pool.warm_pool import WarmPool
from tests.support.processes import scaled
from tests.support.vms import SMALL, open_machines, shell


async def test_tenants_share_no_memory_of_a_stock_template_that_has_services(image, tmp_path):
    """As `desktop` has."""
    seeding = Startup(start=("sh", "-c", "cat /proc/sys/kernel/random/uuid > /dev/shm/seed"))
    kind = VmKind(replace(image, startup=seeding), SMALL)
    pool, filled = (
        WarmPool(await open_machines(tmp_path), Settings(pool_size=1), memory=1024),
        asyncio.Event(),
    )
    pool.on_change = filled.set

    async def seed_of(tenant):
        machine, start = await pool.take(kind, tenant, 1)
        try:
            return start, await shell(machine, "cat /dev/shm/seed")
        finally:
            await pool.destroy(machine, kind)

    async with background(pool.run()):
        _, seed = await seed_of("first")
        await asyncio.wait_for(filled.wait(), scaled(60))
        start, other_seed = await seed_of("second")
        assert (start, other_seed == seed) == ("restore", False)
        assert await seed_of("first") == ("pool", seed)
