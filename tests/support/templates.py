"""Making templates through the command line."""

import asyncio

from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.parts.part import Part
from sandfleet_workers.parts.pins import Pins
from tests.support.cluster import SMALL
from tests.support.snapshots import TENANT, part_store
from tests.support.stand_in import fleet_of

SHAPE = {name: SMALL[name] for name in ("memory", "disk")}


def template(cluster, verb, *arguments, check=True, timeout=900, **options):
    """Builds and imports get small VMs, unless the arguments say otherwise."""
    given = {str(each).partition("=")[0] for each in arguments}
    small = [f"--{name}={value}" for name, value in SHAPE.items() if f"--{name}" not in given]
    flags = small if verb in ("build", "import") else []
    return cluster.cli("template", verb, *flags, *arguments, check=check, timeout=timeout, **options)


def built(cluster, name, folder, dockerfile, *arguments, **options):
    folder.mkdir(exist_ok=True)
    (folder / "Dockerfile").write_text(dockerfile)
    return template(cluster, "build", name, folder, *arguments, **options)


def image_of(cluster, name):
    """The ext4 file of a template, from the store, and its configuration."""
    shown = cluster.call("GET", f"/v1/templates/{name}")

    async def fetch():
        async with fleet_of(cluster) as fleet:
            pins = Pins(PartCache(cluster.folder / "fetched"), TENANT)
            parts = part_store(pins.parts, fleet.store, fleet.ledger.parts, fleet.keys.load)
            return await parts.fetch(pins, "image", Part(sha256=shown["digest"], size=shown["size"]))

    return asyncio.run(fetch()), shown["config"]
