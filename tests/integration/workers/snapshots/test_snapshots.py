import asyncio
import contextlib
import dataclasses
import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandfleet.models.local.config import cache
from sandfleet_store.objects import open_store
from sandfleet_templates import system
from sandfleet_templates.kit import ensure_kit
from sandfleet_workers.parts.part import PartDamaged
from sandfleet_workers.snapshots.errors import SnapshotIncompatible
from sandfleet_workers.snapshots.merging import MAX_LAYERS
from sandfleet_workers.vm.driver import Shape, VmFault
from sandfleet_workers.vm.factory import MachineFactory
from sandfleet_workers.vm.formats import pages
from tests.support.counting import assert_counts, read_more
from tests.support.snapshots import (
    TENANT,
    captured,
    fake_catalog,
    keyring,
    record_of,
    recorder,
    snapshot_store,
    snapshotter,
)
from tests.support.vms import DEADLINE_SCALE, SMALL, finish, holding, shell, spawn, started, stock

# Each round checks memory and a file, read past the page cache, against a hash from the round before.
COUNTER = """
import hashlib, mmap, os, random
memory = bytearray(random.randbytes(2 << 20))
disk = os.open("data", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
block = mmap.mmap(-1, 65536)
sums, count = {}, 0
expected = hashlib.md5(memory).digest()
while True:
    assert hashlib.md5(memory).digest() == expected, "memory"
    for slot in random.sample(sorted(sums), min(4, len(sums))):
        os.preadv(disk, [block], slot << 16)
        assert hashlib.md5(block).digest() == sums[slot], "disk"
    slot, at = random.randrange(64), random.randrange(len(memory) - 65536)
    block[:] = memory[at : at + 65536] = random.randbytes(65536)
    os.pwrite(disk, block, slot << 16)
    sums[slot], expected = hashlib.md5(block).digest(), hashlib.md5(memory).digest()
    count += 1
    print(count, flush=True)
"""


@pytest.fixture
async def store(tmp_path):
    store = open_store(f"file://{tmp_path}/store")
    yield store
    await store.close()
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
async def stored(machines, image, tmp_path_factory):
    """A frozen machine in a store of its own."""
    folder, catalog = tmp_path_factory.mktemp("store"), fake_catalog()
    store = open_store(f"file://{folder}")
    async with holding(machines.restore(image, SMALL)) as machine:
        await shell(machine, "echo on-disk > a; echo in-memory > /dev/shm/a")
        snapshot = await recorder(machines, machine).capture(lambda: b"the host's", keep_running=False)
    uploaded = await snapshot_store(
        snapshotter(machines).parts, store, catalog, keyring, cache_size=4096
    ).upload(snapshot)
    assert set(uploaded.parts) == set(await catalog.keep(uploaded.parts))
    snapshot.release()
    yield folder, store, catalog, snapshot
    await store.close()
    shutil.rmtree(folder)


@pytest.fixture
def elsewhere(machines, tmp_path):
    yield another(machines, tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "elsewhere", ignore_errors=True)


def another(machines, folder, *, kit=None, driver=None):
    return MachineFactory(
        driver or machines.driver, kit or ensure_kit(cache()), folder, deadline_scale=DEADLINE_SCALE
    )


async def freeze_and_resume(machines, machine, **options):
    async with captured(machines, machine, keep_running=False) as snapshot:
        await machine.destroy()
        return await snapshotter(machines).resume(snapshot, **options), snapshot.manifest


def assert_flattened(manifests):
    for depths in ([len(m.memory) for m in manifests], [len(m.disk) - 1 for m in manifests]):
        assert max(depths) == MAX_LAYERS
        assert depths.index(MAX_LAYERS) < len(depths) - 1


async def test_a_resumed_machine_stores_no_page_that_its_snapshot_has_already(machines, image, tmp_path):
    async with holding(machines.restore(image, SMALL)) as first:
        await shell(first, "echo one > /dev/shm/a")
        resumed, _ = await freeze_and_resume(machines, first)
    try:
        await shell(resumed, "echo two >> /dev/shm/a")
        async with captured(machines, resumed) as snapshot:
            old, new = map(snapshot.path, snapshot.manifest.memory)
            pages.subtract(new, None, [old], pages.count(SMALL.memory), tmp_path / "rest")
            assert (tmp_path / "rest").stat().st_size == new.stat().st_size
            async with holding(snapshotter(machines).resume(snapshot)) as again:
                assert await shell(again, "cat /dev/shm/a") == "one\ntwo"
    finally:
        await resumed.destroy()


@pytest.mark.full
@pytest.mark.parametrize("rounds", [MAX_LAYERS + 3, 60])
async def test_a_busy_process_counts_on_through_repeated_freezes(machines, rounds):
    machine = await machines.restore(stock("code"), Shape(2, 128, 64))
    try:
        outputs = {}
        for folder in "ab":
            process = await spawn(
                machine, ["sh", "-c", f'mkdir {folder}; cd {folder}; python3 -c "$0"', COUNTER]
            )
            outputs[process.number] = bytearray()
        manifests = []
        for _ in range(rounds):
            for number, output in outputs.items():
                await read_more(machine, number, output, lines=8)
            await shell(machine, "echo x >> log")
            machine, manifest = await freeze_and_resume(machines, machine)
            manifests.append(manifest)
        for number, output in outputs.items():
            await read_more(machine, number, output, lines=30)
            assert_counts(output)
        assert await shell(machine, "wc -l < log") == str(rounds)
        assert_flattened(manifests)
    finally:
        await machine.destroy()


@pytest.mark.parametrize("rounds", [2 * MAX_LAYERS + 2, pytest.param(200, marks=pytest.mark.full)])
async def test_a_machine_that_is_captured_again_and_again_stays_small_and_whole(machines, machine, rounds):
    await shell(machine, "head -c 8000000 /dev/urandom > /dev/shm/big")
    manifests, descriptors = [], []
    for number in range(rounds):
        await shell(machine, f"head -c 70000 /dev/urandom | tee /dev/shm/{number % 9} > {number % 9}")
        async with captured(machines, machine) as snapshot:
            manifests.append(snapshot.manifest)
        descriptors.append(len(os.listdir(f"/proc/{machine.pid}/fd")))
    assert_flattened(manifests)
    assert max(descriptors) < descriptors[0] + MAX_LAYERS
    assert manifests[1].memory[-1].size < 8000000 < manifests[0].memory[-1].size
    check = "sync; echo 3 > /proc/sys/vm/drop_caches; cat ? | md5sum; cd /dev/shm; cat ? | md5sum; md5sum big"
    expected = await shell(machine, check)
    assert expected.split()[0] == expected.split()[2]
    async with (
        captured(machines, machine) as snapshot,
        holding(snapshotter(machines).resume(snapshot)) as child,
    ):
        assert await shell(child, check) == expected


@pytest.mark.full
async def test_a_flood_of_output_is_neither_lost_nor_doubled(machines, image):
    machine, output = await machines.restore(image, SMALL), bytearray()
    try:
        number = (await spawn(machine, "seq 100000000")).number
        for _ in range(5):
            await read_more(machine, number, output, lines=20000)
            reader = asyncio.create_task(read_more(machine, number, output, lines=10**8))
            async with captured(machines, machine, lambda: b"%d" % len(output)) as snapshot:
                reader.cancel()
                await asyncio.wait([reader])
                assert reader.cancelled()
                assert_counts(output)
                await machine.destroy()
                del output[int(await snapshot.host_state()) :]
                machine = await snapshotter(machines).resume(snapshot)
        await read_more(machine, number, output, lines=100000)
        assert_counts(output)
    finally:
        await machine.destroy()


@pytest.mark.full
async def test_forks_three_deep_have_their_own_disk_entropy_and_identity(machines, machine):
    identity = "od -An -N16 -tx8 /dev/urandom; hostname; cat /etc/machine-id"
    waiting = await started(machine, "x=$RANDOM; echo $x > x; until test -e go; do sleep 0.2; done; echo $x")
    parent, line, seen = machine, [], []
    async with contextlib.AsyncExitStack() as stack:
        for generation in range(3):
            async with captured(machines, parent) as snapshot:
                forks = (holding(snapshotter(machines).resume(snapshot, fresh_identity=True)) for _ in "ab")
                first, second = [await stack.enter_async_context(fork) for fork in forks]
            assert mapped_memory(first) == mapped_memory(second)
            for role, member in {"parent": parent, "first": first, "second": second}.items():
                log = await shell(member, f"echo {role}{generation} >> log; sync; cat log")
                assert log.split() == [*line, f"{role}{generation}"]
            seen += [
                *(await shell(first, identity)).split("\n"),
                *(await shell(second, identity)).split("\n"),
            ]
            parent, line = first, [*line, f"first{generation}"]
        assert len(set(seen)) == len(seen) == 18
        assert machine.name not in seen
        secret = await shell(parent, "touch go; cat x")
        assert (await finish(parent.guest.process(waiting.number))).stdout.split() == [secret.encode()]


def mapped_memory(machine):
    (line,) = (
        line for line in Path(f"/proc/{machine.pid}/maps").read_text().splitlines() if "/memory-" in line
    )
    return line.split()[3:5]  # device and inode


@pytest.mark.full
async def test_a_machine_moves_to_a_host_with_other_parts_after_all_of_its_own_are_gone(
    machines, image, store, tmp_path
):
    kit, first_cache = ensure_kit(cache()), tmp_path / "cache"
    first_cache.mkdir()
    subprocess.run(["cp", "--sparse=always", kit.tools, image.path, first_cache], check=True)
    own_kit = dataclasses.replace(kit, tools=first_cache / kit.tools.name)
    own_image = dataclasses.replace(image, source=first_cache / image.path.name, env={"A": "1"}, cwd="/app")
    first, catalog = another(machines, tmp_path / "first", kit=own_kit), fake_catalog()
    async with holding(first.boot(own_image, SMALL)) as machine:
        process = await started(machine, "echo kept > a; until test -e go; do sleep 0.2; done; cat a")
        own_kit.tools.unlink()
        own_image.path.unlink()
        own_image.path.write_bytes(b"rebuilt")
        async with captured(first, machine, lambda: b"state", keep_running=False) as snapshot:
            uploaded = await snapshot_store(
                snapshotter(first).parts, store, catalog, keyring, cache_size=0
            ).upload(snapshot)
    await snapshotter(first).parts.settle()
    assert not list(snapshotter(first).parts.folder.iterdir())
    shutil.rmtree(tmp_path / "first")
    shutil.rmtree(first_cache)

    unusable = dataclasses.replace(kit, digest="other", kernel=tmp_path / "no", tools=tmp_path / "no")
    second = another(machines, tmp_path / "second", kit=unusable)
    snapshots = snapshot_store(snapshotter(second).parts, store, catalog, keyring, cache_size=0)
    snapshot = await snapshots.fetch(TENANT, uploaded.manifest)
    assert await snapshot.host_state() == b"state"
    assert (snapshot.image.ref, snapshot.image.env, snapshot.image.cwd) == (image.ref, {"A": "1"}, "/app")
    before = time.time()
    async with holding(snapshotter(second).resume(snapshot)) as moved:
        snapshot.release()
        name, now = (
            await shell(moved, "echo 3 > /proc/sys/vm/drop_caches; touch go; hostname; date +%s")
        ).split()
        assert name == machine.name
        assert before - 1 <= int(now) <= time.time() + 1
        assert (await finish(moved.guest.process(process.number))).stdout == b"kept\n"
        async with captured(second, moved) as again:
            assert again.manifest.kit == kit.digest
            before = await stored_bytes(store)
            await snapshots.upload(again)
        assert {role for role, part in again.manifest.parts().items() if part.shared} == {"kit", "image"}
        assert await stored_bytes(store) - before < again.manifest.memory[0].size / 4


async def stored_bytes(store):
    return sum([each.size async for each in store.list()])


async def test_another_platform_is_named_and_still_opens_the_disk(machines, stored, tmp_path):
    _, store, catalog, frozen = stored
    driver = dataclasses.replace(machines.driver, cpu_model="qemu64", compat="0123")
    other = another(machines, tmp_path, driver=driver)
    snapshot = await snapshot_store(snapshotter(other).parts, store, catalog, keyring, cache_size=0).fetch(
        TENANT, frozen.sha256, disk_only=True
    )
    with pytest.raises(SnapshotIncompatible) as refusal:
        await snapshotter(other).resume(snapshot)
    assert machines.platform in str(refusal.value)
    assert other.platform in str(refusal.value)
    machine = await snapshotter(other).resume(snapshot, disk_only=True)
    snapshot.release()
    try:
        assert await shell(machine, "cat a; ls /dev/shm; echo later > /dev/shm/b") == "on-disk"
        machine, _ = await freeze_and_resume(other, machine)
        assert await shell(machine, "cat a /dev/shm/b") == "on-disk\nlater"
    finally:
        await machine.destroy()


@pytest.mark.parametrize("role", ["memory layer 1", "disk layer 1", "device state"])
async def test_a_damaged_part_is_named(stored, elsewhere, role):
    folder, store, catalog, frozen = stored
    part = frozen.manifest.parts()[role]
    path = folder / (await record_of(catalog, part)).object
    sound, middle = path.read_bytes(), path.stat().st_size // 2
    snapshots = snapshot_store(snapshotter(elsewhere).parts, store, catalog, keyring, cache_size=4096)
    path.write_bytes(sound[:middle] + bytes([sound[middle] ^ 1]) + sound[middle + 1 :])
    try:
        with pytest.raises(PartDamaged, match=f"{role} .part {part.sha256}"):
            await snapshots.fetch(TENANT, frozen.sha256)
    finally:
        path.write_bytes(sound)
    assert not list(snapshotter(elsewhere).parts.folder.glob("draft*"))


async def test_a_machine_runs_on_after_a_capture_that_fails_or_is_cancelled(machines, machine, monkeypatch):
    await shell(machine, "echo 1 >> log")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20, total=1 << 30))
        with pytest.raises(VmFault, match="disk is full"):
            await recorder(machines, machine).capture(bytes, keep_running=False)
    await shell(machine, "echo 2 >> log")
    capture = asyncio.create_task(
        recorder(machines, machine).capture(lambda: capture.cancel() and b"", keep_running=False)
    )
    await asyncio.wait([capture])
    assert capture.cancelled()
    await shell(machine, "echo 3 >> log")
    async with (
        captured(machines, machine) as snapshot,
        holding(snapshotter(machines).resume(snapshot)) as child,
    ):
        assert await shell(child, "echo 3 > /proc/sys/vm/drop_caches; cat log") == "1\n2\n3"


async def test_a_capture_leaves_a_paused_machine_paused_and_a_frozen_one_never_runs_again(machines, machine):
    async def runs():
        return (await machine.vm._call("query-status"))["running"]

    await machine.pause()
    async with captured(machines, machine) as snapshot:
        assert (await runs(), snapshot.manifest.synced) == (False, False)
    await machine.resume()
    async with captured(machines, machine) as snapshot:
        assert (await runs(), snapshot.manifest.synced) == (True, True)
    async with captured(machines, machine, keep_running=False):
        await machine.resume()
        assert not await runs()


@pytest.mark.parametrize("disk_only", [False, pytest.param(True, marks=pytest.mark.full)])
async def test_a_read_only_input_and_unsynced_writes_go_with_the_snapshot(
    machines, machine, tmp_path, disk_only
):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/a").write_text("input")
    drive = tmp_path / "input"
    subprocess.run(
        [system.program("mke2fs"), "-qt", "ext4", "-d", tmp_path / "tree", drive, "4M"], check=True
    )
    await machine.mount_read_only(drive, "/data")
    drive.unlink()
    expected = await shell(machine, "head -c 12000000 /dev/zero | tee big | md5sum")
    resumed, manifest = await freeze_and_resume(machines, machine, disk_only=disk_only)
    try:
        assert manifest.synced
        assert await shell(resumed, "cat /data/a; md5sum < big") == f"input{expected}"
    finally:
        await resumed.destroy()


async def test_forks_share_the_memory_that_they_leave_unchanged(machines, image):
    async with holding(machines.restore(image, SMALL)) as parent:
        await shell(parent, "head -c 30000000 /dev/urandom > /dev/shm/data")
        snapshot = await recorder(machines, parent).capture(bytes, keep_running=True)
        try:
            async with (
                holding(snapshotter(machines).resume(snapshot)) as one,
                holding(snapshotter(machines).resume(snapshot)) as other,
            ):
                assert len({await shell(each, "md5sum /dev/shm/data") for each in (parent, one, other)}) == 1
                for child in (one, other):
                    memory = Path(f"/proc/{child.pid}/smaps").read_text()
                    sizes = re.search(r"^Size: +131072 kB(.*?)^VmFlags", memory, re.M | re.S)[1]
                    assert sum(map(int, re.findall(r"Shared_\w+: +(\d+)", sizes))) > 29_000
        finally:
            snapshot.release()
