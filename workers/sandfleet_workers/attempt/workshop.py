"""What the attempts of one worker share."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sandfleet_store.backends import Fleet

from ..host.cores import Cores
from ..host.home import Home
from ..host.lease_gate import Gate
from ..network.address_discovery import fleet_hosts
from ..network.gateway import Gateways
from ..pool.stock_images import Images
from ..pool.template_versions import Versions
from ..pool.warm_pool import Pool
from ..sandbox.rescue import Rescuer
from ..snapshots import Shelf
from ..vm import Machines


@dataclass(frozen=True)
class Workshop:
    fleet: Fleet
    machines: Machines
    images: Images
    versions: Versions
    pool: Pool
    gateways: Gateways
    shelf: Shelf
    cores: Cores
    gate: Gate
    spool: Path
    rescuer: Rescuer


@asynccontextmanager
async def open_workshop(fleet: Fleet, machines: Machines, pool: Pool, home: Home) -> AsyncIterator[Workshop]:
    settings = fleet.settings
    shelf = Shelf(
        machines, fleet.store, fleet.ledger.parts, fleet.keys.load, cache_size=settings.snapshot_cache
    )

    addresses = partial(fleet_hosts, fleet.ledger)
    rescuer = Rescuer(fleet, shelf, machines.parts, home.disks)
    async with aclosing(Gateways(settings, home.packages, addresses)) as gateways, rescuer.running():
        yield Workshop(
            fleet,
            machines,
            Images(settings),
            Versions(shelf, machines.parts),
            pool,
            gateways,
            shelf,
            Cores(),
            Gate(),
            home.spool,
            rescuer,
        )
