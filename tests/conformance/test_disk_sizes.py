"""Clones whose disk is larger than that of their base."""

from dataclasses import replace

import pytest

from sandfleet_workers.snapshots.kept_disk import KeptDisk
from sandfleet_workers.snapshots.merging import MAX_LAYERS
from sandfleet_workers.snapshots.salvage import snapshot_of
from tests.support.snapshots import TENANT, captured, part_store, recorder, snapshotter
from tests.support.vms import SMALL, holding, run, shell, stock

MIB = 1 << 20
GROWN = replace(SMALL, disk=200)
UNCACHED = "echo 3 > /proc/sys/vm/drop_caches"
# The first file takes more blocks than the base's disk has, so the second lies beyond its end.
WRITE = "fallocate -l 100m filler && head -c 1m /dev/urandom > far && sync"
LOOK = f"{UNCACHED}; md5sum far; stat -f -c '%b %c' /; cat /sys/fs/ext4/vdc/errors_count"


async def sizes(machine):
    """The drive and its file system in MiB, and its inodes."""
    sectors, blocks, inodes = (await shell(machine, "cat /sys/block/vdc/size; stat -f -c '%b %c' /")).split()
    return int(sectors) * 512 / MIB, int(blocks) * 4096 / MIB, int(inodes)


async def test_a_clone_has_the_disk_that_it_asks_for_and_no_more(machines, machine):
    bases = set(machines.bases.ready())
    async with holding(machines.restore(stock("base"), GROWN)) as grown:
        drive, size, inodes = await sizes(grown)
        assert (drive, 180 < size < 200, inodes >= 200 * 128) == (200, True, True)
        assert grown.usage().disk_used_bytes < 8 * MIB
        await shell(grown, "fallocate -l 175m fits")
        assert b"No space left" in (await run(grown, "fallocate -l 25m more")).stderr
        assert (await run(grown, "dd if=/dev/zero of=/dev/vdc bs=1M seek=200 count=1")).exit.code
    assert set(machines.bases.ready()) == bases
    assert (await sizes(machine))[0] == SMALL.disk


@pytest.mark.full
async def test_the_largest_disk_of_a_class_stays_sparse(machines):
    disk = (128 << 10) - 1
    async with holding(machines.restore(stock("base"), replace(SMALL, disk=disk))) as grown:
        drive, size, inodes = await sizes(grown)
        assert (drive, 0.96 * disk < size < disk, inodes >= disk * 128) == (disk, True, True)
        await shell(grown, "fallocate -l 120g filler && sync")
        assert grown.usage().disk_used_bytes < 128 * MIB
        # QEMU stores zeros as holes, so only the guest's own count would show them.
        assert int((await shell(grown, "cat /sys/block/vdc/stat")).split()[6]) * 512 < 128 * MIB
        assert "noinit_itable" in (await shell(grown, "cat /proc/fs/ext4/vdc/options")).split()


@pytest.mark.full
async def test_a_grown_disk_is_merged_resumed_booted_and_rescued(machines, tmp_path):
    kept = KeptDisk(tmp_path / "kept")
    kept.create({"host": b"the host's"})
    async with holding(machines.restore(stock("base"), GROWN)) as machine:
        await recorder(machines, machine).keep_disk(kept)
        await shell(machine, WRITE)
        for _ in range(MAX_LAYERS + 1):
            await shell(machine, "head -c 70000 /dev/urandom >> far")
            (await recorder(machines, machine).capture(bytes, keep_running=True)).release()
        expected = await shell(machine, LOOK)
        assert expected.endswith("\n0")
        async with captured(machines, machine) as snapshot:
            assert len(snapshot.manifest.disk) <= MAX_LAYERS + 1
            for disk_only in (False, True):
                async with holding(snapshotter(machines).resume(snapshot, disk_only=disk_only)) as clone:
                    assert await shell(clone, LOOK) == expected
                    await shell(clone, "fallocate -l 60m more && echo last > last && sync")
        expected = await shell(machine, f"echo more >> far; sync; {LOOK}")
    parts = part_store(snapshotter(machines).parts, None, None)  # all its files are on this host
    with await snapshot_of(kept, kept.folder / "host", parts, TENANT) as rescued:
        async with holding(snapshotter(machines).resume(rescued)) as clone:
            assert await shell(clone, LOOK) == expected
