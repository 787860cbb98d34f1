"""A snapshot with every kind of part, made by the real writers but far smaller than any guest's."""

from sandfleet_store.objects import open_store
from sandfleet_store.secrets.keys import Keyring
from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.snapshots.manifest import FORMAT, SnapshotHost, SnapshotManifest, SnapshotTemplate
from sandfleet_workers.vm.driver import Shape
from sandfleet_workers.vm.formats import pages, qcow2
from sandfleet_workers.vm.formats.sparse import PAGE
from tests.compatibility.samples import to_json, write_table
from tests.support.snapshots import TENANT, fake_catalog, snapshot_store

MIB = 1 << 20
SHAPE = Shape(cpus=1, memory=1, disk=1)
PLAIN = {
    name: f"the {name}".encode() for name in ("tools", "image", "devices", "channel", "host_state", "spare")
}


def filled(unit, **letters):
    """A MiB of zeros, but for the numbered units of each letter."""
    data = bytearray(MIB)
    for letter, numbers in letters.items():
        for number in numbers:
            data[number * unit : (number + 1) * unit] = letter.encode() * unit
    return bytes(data)


# Each as it was at the start, and at two captures.
MEMORY = (
    filled(PAGE, a=[0, 1, 200]),
    filled(PAGE, a=[0, 200], b=[1, 7]),
    filled(PAGE, a=[0], b=[1], c=[7, 255]),
)
DISK = filled(qcow2.CLUSTER, a=[0, 9]), filled(qcow2.CLUSTER, a=[0], b=[3, 9])


async def keyring():
    return Keyring((b"1" * 32, b"2" * 32))


def shelf(parts, store, catalog):
    return snapshot_store(parts, store, catalog, keyring, cache_size=64)


async def freeze(folder, scratch):
    scratch.mkdir()
    pins, store, catalog = (
        Pins(PartCache(scratch / "parts"), TENANT),
        open_store((scratch / "store").as_uri()),
        fake_catalog(),
    )

    def file(name, content):
        (scratch / name).write_bytes(content)
        return scratch / name

    memories = [file(f"memory{number}", content) for number, content in enumerate(MEMORY)]
    layers = [scratch / "layer1", scratch / "layer2"]
    for before, after, layer in zip(memories, memories[1:], layers, strict=False):
        pages.extract(after, before, bytearray(pages.count(SHAPE.memory)), layer)
    qcow2.write([(number, b"b" * qcow2.CLUSTER) for number in (3, 9)], MIB, scratch / "overlay")
    manifest = SnapshotManifest(
        format=FORMAT,
        host=SnapshotHost(vmm="qemu", version="0", accel="tcg", cpu_model="max", compat="none"),
        shape=SHAPE,
        hostname="sample",
        kit="kit",
        template=SnapshotTemplate(name="base", version=1, digest="image", env={}, cwd="/", user="root"),
        synced=True,
        disk=[await pins.add(file("disk", DISK[0])), await pins.add(scratch / "overlay")],
        base_memory=await pins.add(memories[0]),
        memory=[await pins.add(layer) for layer in layers],
        **{name: await pins.add(file(name, content)) for name, content in PLAIN.items()},
    )
    own = await pins.add(file("manifest", manifest.model_dump_json().encode()))
    await shelf(pins.parts, store, catalog).upload(LocalSnapshot(own.sha256, manifest, pins))
    parts = {
        each.key[6:].partition("-")[0]: to_json(await store.get_bytes(each.key))
        async for each in store.list()
    }
    await store.close()
    write_table(folder / "snapshot.json", {"manifest": own.sha256, **parts})
