"""A VM's disk, kept apart from the VM and made a snapshot after its end."""

import asyncio
import dataclasses
import shutil

import pytest

from sandfleet_workers.snapshots.kept_disk import KeptDisk
from sandfleet_workers.snapshots.merging import MAX_LAYERS
from sandfleet_workers.snapshots.salvage import snapshot_of
from tests.support.snapshots import TENANT, captured, fake_catalog, part_store, recorder, snapshotter
from tests.support.vms import SMALL, holding, shell


@pytest.fixture
def kept(tmp_path):
    disk = KeptDisk(tmp_path / "kept")
    disk.create({"host": b"the host's"})
    yield disk
    disk.remove()


async def salvaged(machines, kept, command):
    """The manifest of what is kept, and the output of a command in a VM that starts from it."""
    parts = part_store(snapshotter(machines).parts, None, fake_catalog())  # all is on this host
    snapshot = await snapshot_of(kept, kept.folder / "host", parts, TENANT)
    try:
        async with holding(snapshotter(machines).resume(snapshot)) as machine:
            return snapshot.manifest, await shell(machine, command)
    finally:
        snapshot.release()


async def files_that_drop_flushes(machine):
    nodes = await machine.vm._call("query-named-block-nodes", {"flat": True})
    return {node["file"] for node in nodes if not node["ro"] and node["cache"]["no-flush"]}


@pytest.mark.parametrize("start", ["restore", pytest.param("boot", marks=pytest.mark.full)])
async def test_a_flush_reaches_the_host_only_once_the_disk_is_kept(machines, image, kept, start):
    async with holding(getattr(machines, start)(image, SMALL)) as machine:
        assert await files_that_drop_flushes(machine)
        await recorder(machines, machine).keep_disk(kept)
        assert not await files_that_drop_flushes(machine)
        await shell(machine, "echo one > a")
        async with captured(machines, machine):
            assert not await files_that_drop_flushes(machine)
        await shell(machine, "echo two >> a; sync")
    if start == "boot":
        assert (await salvaged(machines, kept, "cat a"))[1] == "one\ntwo"


@pytest.mark.full
async def test_a_disk_with_many_layers_is_whole_and_no_longer_than_a_capture(machines, machine, kept):
    await recorder(machines, machine).keep_disk(kept)
    for number in range(2 * MAX_LAYERS):
        await shell(machine, f"echo {number} >> log; sync")
        async with captured(machines, machine) as snapshot:
            if number > MAX_LAYERS and len(snapshot.manifest.disk) == 1 + MAX_LAYERS:
                break
    await shell(machine, "echo last >> log; sync")
    await machine.destroy()
    assert len(kept.record().disk) > 1 + MAX_LAYERS
    manifest, log = await salvaged(machines, kept, "cat log")
    assert log.split() == [*map(str, range(number + 1)), "last"]
    assert len(manifest.disk) <= 1 + MAX_LAYERS


async def test_a_capture_is_kept_only_until_the_guest_runs_again(machines, machine, kept):
    await recorder(machines, machine).keep_disk(kept)
    async with captured(machines, machine, keep_running=False):
        assert kept.capture()
        before = machine.guest.channel.starved()
        await asyncio.sleep(0.1)
        await recorder(machines, machine).thaw()
    assert machine.guest.channel.starved() - before >= 0.1, "timeouts count the time that it stood still"
    assert kept.capture() is None
    await shell(machine, "echo later > /dev/shm/a")
    async with captured(machines, machine, keep_running=False):
        await machine.destroy()
    assert (await salvaged(machines, kept, "cat /dev/shm/a"))[1] == "later"


@pytest.mark.full
async def test_a_capture_that_a_power_cut_has_torn_gives_way_to_the_disk(machines, machine, kept):
    await recorder(machines, machine).keep_disk(kept)
    await shell(machine, "echo on-disk > a")
    async with captured(machines, machine, keep_running=False) as snapshot:
        await machine.destroy()
        (kept.capture().parent / snapshot.manifest.memory[-1].sha256).write_bytes(b"")
    manifest, output = await salvaged(machines, kept, "cat a")
    assert (manifest.has_memory, output) == (False, "on-disk")


async def test_an_image_that_cannot_be_linked_is_copied(machines, image, kept, tmp_path):
    gone = dataclasses.replace(image, source=shutil.copyfile(image.path, tmp_path / "image"))
    async with holding(machines.restore(gone, SMALL)) as machine:
        gone.path.unlink()
        await recorder(machines, machine).keep_disk(kept)
    assert kept.path(kept.record().image).read_bytes() == image.path.read_bytes()
