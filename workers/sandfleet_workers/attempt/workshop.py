"""What the attempts of one worker share."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sandfleet_store.backends import Backends

from ..host.cores import CoreAllocator
from ..host.home import WorkerHome
from ..host.lease_gate import LeaseGate
from ..network.address_discovery import fleet_hosts
from ..network.gateway import GatewayFactory
from ..pool.stock_images import StockImages
from ..pool.template_versions import TemplateVersions
from ..pool.warm_pool import WarmPool
from ..sandbox.rescue import Rescuer
from ..snapshots.snapshotter import Snapshotter
from ..snapshots.store import SnapshotStore
from ..vm.factory import MachineFactory


@dataclass(frozen=True)
class Workshop:
    fleet: Backends
    machines: MachineFactory
    snapshotter: Snapshotter
    images: StockImages
    versions: TemplateVersions
    pool: WarmPool
    gateways: GatewayFactory
    shelf: SnapshotStore
    cores: CoreAllocator
    gate: LeaseGate
    spool: Path
    rescuer: Rescuer


@asynccontextmanager
async def open_workshop(
    fleet: Backends, machines: MachineFactory, snapshotter: Snapshotter, pool: WarmPool, home: WorkerHome
) -> AsyncIterator[Workshop]:
    settings = fleet.settings
    shelf = SnapshotStore(
        snapshotter.parts,
        fleet.store,
        fleet.ledger.parts,
        fleet.keys.load,
        cache_size=settings.snapshot_cache,
    )

    addresses = partial(fleet_hosts, fleet.ledger)
    rescuer = Rescuer(fleet, shelf, snapshotter.parts, home.disks)
    async with aclosing(GatewayFactory(settings, home.packages, addresses)) as gateways, rescuer.running():
        yield Workshop(
            fleet,
            machines,
            snapshotter,
            StockImages(settings),
            TemplateVersions(shelf, snapshotter.parts),
            pool,
            gateways,
            shelf,
            CoreAllocator(),
            LeaseGate(),
            home.spool,
            rescuer,
        )
