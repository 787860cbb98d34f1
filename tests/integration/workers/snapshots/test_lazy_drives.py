"""VMs whose image and disk layers are in the store, and reach QEMU over NBD."""

import asyncio
import dataclasses
import shutil
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from sandfleet.errors import Unavailable
from sandfleet_store.objects import open_store
from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.parts.lazy_file import LazyFile
from sandfleet_workers.parts.part import PartDamaged
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.snapshots import builder, memory_stack
from sandfleet_workers.snapshots.kept_disk import KeptDisk
from sandfleet_workers.snapshots.salvage import snapshot_of
from sandfleet_workers.snapshots.store import SnapshotStore
from sandfleet_workers.vm import driver
from sandfleet_workers.vm.formats import sparse
from tests.support.snapshots import TENANT, captured, fake_catalog, part_store, recorder, snapshotter
from tests.support.stand_in import eventually
from tests.support.vms import SMALL, finish, holding, shell, spawn

READ = "echo 3 > /proc/sys/vm/drop_caches; md5sum big /bin/busybox"


@pytest.fixture(scope="module")
async def frozen(machines, image, tmp_path_factory):
    """A snapshot in a store, with a large layer on its disk, and what READ prints in it."""
    folder, catalog = tmp_path_factory.mktemp("lazy"), fake_catalog()
    store = open_store(f"file://{folder}/store")
    async with holding(machines.restore(image, SMALL)) as machine:
        expected = await shell(machine, f"head -c 20000000 /dev/urandom > big; sync; {READ}")
        await shell(machine, "echo 3 > /proc/sys/vm/drop_caches")
        async with captured(machines, machine) as snapshot:
            await SnapshotStore(part_store(snapshotter(machines).parts, store, catalog)).upload(snapshot)
    yield SimpleNamespace(folder=folder, store=store, catalog=catalog, name=snapshot.sha256, output=expected)
    await store.close()
    shutil.rmtree(folder)


@pytest.fixture
def parts(frozen, tmp_path):
    """Of a host that has nothing yet."""
    yield part_store(PartCache(tmp_path / "parts"), frozen.store, frozen.catalog)
    shutil.rmtree(tmp_path / "parts")


@pytest.fixture
async def resumed(machines, frozen, parts):
    with await SnapshotStore(parts).fetch(TENANT, frozen.name) as snapshot:
        async with holding(snapshotter(machines).resume(snapshot)) as machine:
            yield machine


async def test_a_guest_waits_for_the_store_off_the_clock_and_can_be_paused_meanwhile(
    resumed, frozen, monkeypatch
):
    async def refuse(*_):
        raise Unavailable("no store")

    async def stalled_for(seconds):
        return resumed.vm.seconds_stalled() > before + seconds

    assert resumed.spec.lazy.keys() == {"image", "layer-1"}
    before, off_the_clock = resumed.vm.seconds_stalled(), resumed.guest.channel.starved()
    with monkeypatch.context() as patch:
        patch.setattr(frozen.store, "read_range", refuse)
        reading = asyncio.create_task(finish(await spawn(resumed, READ)))
        await eventually(lambda: stalled_for(0.5))
        patch.setattr(driver, "_VMM_TIMEOUT", 1 / resumed.spec.deadline_scale)
        pausing = asyncio.create_task(resumed.pause())
        await eventually(lambda: stalled_for(3))
        assert not reading.done()
    await pausing
    await resumed.resume()
    assert (await reading).stdout.decode().strip() == frozen.output
    assert resumed.guest.channel.starved() - off_the_clock >= 3
    assert resumed.usage().disk_read_bytes > 20_000_000


async def test_a_damaged_chunk_ends_the_vm_with_its_name_and_never_reaches_the_guest(machines, frozen, parts):
    with await SnapshotStore(parts).fetch(TENANT, frozen.name) as snapshot:
        chunks = snapshot.source(snapshot.manifest.disk[1]).chunks
        [path] = frozen.folder.glob(f"store/parts/{chunks[len(chunks) // 2].pack.name}-*")
        sound, middle = path.read_bytes(), path.stat().st_size // 2
        path.write_bytes(sound[:middle] + bytes([sound[middle] ^ 1]) + sound[middle + 1 :])
        try:
            async with holding(snapshotter(machines).resume(snapshot)) as machine:
                with pytest.raises(PartDamaged, match=f"disk layer 1.*chunk [0-9a-f]{{64}} in .*{path.name}"):
                    await finish(await spawn(machine, READ))
        finally:
            path.write_bytes(sound)


async def test_lazy_layers_are_captured_merged_and_rescued(
    machines, resumed, frozen, parts, tmp_path, monkeypatch
):
    (kept := KeptDisk(tmp_path / "kept")).create({"host": b""})
    await recorder(machines, resumed).keep_disk(kept)
    await shell(resumed, "echo one > log")
    async with captured(machines, resumed, keep_running=False):
        with await snapshot_of(kept, kept.folder / "host", parts, TENANT) as whole:
            assert whole.manifest.has_memory
    await recorder(machines, resumed).thaw()
    with await snapshot_of(kept, kept.folder / "host", parts, TENANT) as rescued:
        assert isinstance(rescued.source(rescued.manifest.disk[1]), LazyFile)
        await SnapshotStore(parts).upload(rescued)
        async with holding(snapshotter(machines).resume(rescued)) as booted:
            assert await shell(booted, f"cat log; {READ}") == f"one\n{frozen.output}"

    monkeypatch.setattr(builder, "MAX_LAYERS", 1)
    monkeypatch.setattr(builder, "first_to_merge", lambda _: 0)
    await shell(resumed, "echo two >> log")
    with monkeypatch.context() as patch:
        patch.setattr(LazyFile, "deliver", AsyncMock(side_effect=Unavailable("no store")))
        async with captured(machines, resumed) as without_the_store:
            assert len(without_the_store.manifest.disk) == 3
    async with captured(machines, resumed) as merged, holding(snapshotter(machines).resume(merged)) as child:
        assert len(merged.manifest.disk) == 2
        assert not any(file.stored for file in kept.record().disk)
        for machine in (resumed, child):
            assert await shell(machine, f"cat log; {READ}") == f"one\ntwo\n{frozen.output}"


async def test_a_base_snapshot_serves_an_image_whether_it_is_a_file_or_lazy(machines, image, frozen, parts):
    with await SnapshotStore(parts).fetch(TENANT, frozen.name, disk_only=True) as snapshot:
        lazy = await parts.open(Pins(parts.cache, TENANT), "image", snapshot.manifest.image)
    own = dataclasses.replace(image, source=lazy)
    assert machines.has_base(own, SMALL)
    async with holding(machines.restore(own, SMALL)) as machine:
        assert await shell(machine, READ.replace("big", "")) == frozen.output.splitlines()[1]


async def test_a_large_layer_of_memory_goes_from_the_store_into_the_mapped_file_once(
    machines, image, frozen, parts, monkeypatch
):
    check = "md5sum /dev/shm/*"
    async with holding(machines.restore(image, SMALL)) as first:
        # Dropping the cache frees pages that are not zeros in the base. No chunk holds the zeros over them.
        fill = "head -c 12000000 /dev/zero > zeros; head -c 12000000 /dev/urandom > random"
        expected = await shell(first, f"echo 3 > /proc/sys/vm/drop_caches; cd /dev/shm; {fill}; {check}")
        async with captured(machines, first, keep_running=False) as original:
            await SnapshotStore(part_store(snapshotter(machines).parts, frozen.store, frozen.catalog)).upload(
                original
            )
            digest = sparse.digest(original.pins.path(await original.lay_out_memory()))
    with await SnapshotStore(parts).fetch(TENANT, original.sha256) as snapshot:
        assert isinstance(snapshot.source(snapshot.manifest.memory[0]), LazyFile)
        assert sparse.digest(snapshot.pins.path(await snapshot.lay_out_memory())) == digest
        resumed = await snapshotter(machines).resume(snapshot)

    async def fork(layers):
        async with (
            captured(machines, resumed) as later,
            holding(snapshotter(machines).resume(later)) as child,
        ):
            assert (await shell(child, check), len(later.manifest.memory)) == (expected, layers)

    try:
        monkeypatch.setattr(LazyFile, "deliver", lambda *_, **__: pytest.fail("it was fetched again"))
        await fork(layers=2)
        monkeypatch.setattr(memory_stack, "MAX_LAYERS", 1)
        monkeypatch.setattr(memory_stack, "first_to_merge", lambda _: 0)
        await fork(layers=1)
        await fork(layers=1)
    finally:
        await resumed.destroy()
