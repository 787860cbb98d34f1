"""What the attempts of one worker share."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sandfleet_store.fleet import Fleet

from ..cores import Cores
from ..gate import Gate
from ..gateway import Gateways
from ..home import Home
from ..images import Images
from ..pool import Pool
from ..rescue import Rescuer
from ..snapshots import Shelf
from ..survey import fleet_hosts
from ..versions import Versions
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
