"""The driver's interface, without a fleet above it. The default tier has QEMU's in integration/workers."""

import asyncio
import dataclasses
import os
import random
import signal
import subprocess
import time

import pytest

from sandfleet_templates import system
from sandfleet_templates.kit import ensure_kit
from sandfleet_workers.guest import Exit, GuestLost
from sandfleet_workers.jail.jail import Jail
from sandfleet_workers.snapshots.merging import MAX_LAYERS
from sandfleet_workers.vm.driver import Shape, VmFault
from sandfleet_workers.vm.factory import MachineFactory
from sandfleet_workers.vm.process.child import kill_leftovers
from tests.support.snapshots import captured, recorder, snapshotter
from tests.support.vms import (
    DEADLINE_SCALE,
    SMALL,
    cache,
    chunks,
    finish,
    holding,
    is_running,
    run,
    shell,
    spawn,
    started,
    stock,
)

pytestmark = pytest.mark.full

MIB = 1 << 20
UNCACHED = "echo 3 > /proc/sys/vm/drop_caches"


async def test_a_guest_stands_still_while_paused_and_answers_after_each_pause(machine):
    await started(machine, "while :; do :; done")
    for word in ("one", "two", "three"):
        await machine.pause()
        answer = asyncio.create_task(shell(machine, f"echo {word}"))
        await asyncio.sleep(0.1)
        before = machine.usage().cpu_seconds
        assert not (await asyncio.wait([answer], timeout=1))[0]
        assert machine.usage().cpu_seconds - before < 0.2
        await machine.resume()
        assert await answer == word


async def test_a_stream_in_full_flow_is_whole_after_captures_in_the_parent_and_in_a_clone(machines, machine):
    data = random.Random(0).randbytes(3 * MIB)
    process, output = await spawn(machine, ["cat"], stdin=chunks(data)), bytearray()
    for step in (1, 2, 3):
        async for _, chunk in process.output():
            output += chunk
            if len(output) > step * len(data) // 6:
                break
        if step == 2:  # twice in a row, with no time for the guest to come round
            await machine.pause()
            (await recorder(machines, machine).capture(bytes, keep_running=True)).release()
            await machine.resume()
        async with captured(machines, machine) as snapshot:
            if step == 3:
                state = await snapshot.channel_state()
                rest = chunks(data[state.calls[process.number].input_offset :])
                async with holding(snapshotter(machines).resume(snapshot)) as clone:
                    cloned = await finish(clone.guest.process(process.number, stdin=rest))
    for outcome in (await finish(process), cloned):
        assert (output + outcome.stdout == data, outcome.exit) == (True, Exit(0))


async def test_a_long_chain_of_captures_is_merged_and_keeps_memory_and_disk(machines, machine):
    rounds = MAX_LAYERS + 2
    for number in range(rounds):
        await shell(machine, f"head -c 70000 /dev/urandom | tee disk{number} > /dev/shm/memory{number}")
        (await recorder(machines, machine).capture(bytes, keep_running=True)).release()
    sums = await shell(machine, "md5sum disk* /dev/shm/memory*")
    async with (
        captured(machines, machine, keep_running=False) as snapshot,
        holding(snapshotter(machines).resume(snapshot)) as clone,
    ):
        assert 1 < len(snapshot.manifest.disk) <= MAX_LAYERS + 1
        assert len(snapshot.manifest.memory) <= MAX_LAYERS
        assert await shell(clone, f"{UNCACHED}; md5sum disk* /dev/shm/memory*") == sums


async def test_a_clones_snapshot_holds_only_what_has_changed(machines, machine):
    await shell(machine, "head -c 4m /dev/urandom > old")
    (await recorder(machines, machine).capture(bytes, keep_running=True)).release()
    await shell(machine, "echo new > new")
    async with captured(machines, machine) as snapshot:
        _, old, new = snapshot.manifest.disk
        assert (old.size > 4 * MIB, new.size < 2 * MIB) == (True, True)
        assert snapshot.manifest.memory[-1].size < 8 * MIB


@pytest.mark.parametrize("memory", [128, 3200])  # the second lies on both sides of the hole below 4 GiB
async def test_a_guest_of_any_size_is_captured_after_a_boot_and_after_a_resume(machines, memory):
    machine = await machines.boot(stock("base"), Shape(1, memory, 64))
    try:
        for word in ("booted", "resumed"):
            await shell(machine, f"echo {word} | tee -a file >> /dev/shm/file")
            async with captured(machines, machine, keep_running=False) as snapshot:
                await machine.destroy()
                machine = await snapshotter(machines).resume(snapshot)
        assert (
            await shell(machine, f"{UNCACHED}; cat file /dev/shm/file | xargs")
            == "booted resumed booted resumed"
        )
    finally:
        await machine.destroy()


async def test_the_spare_drive_is_read_only_and_goes_with_a_snapshot(machines, machine, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "given").write_text("input")
    mke2fs = [system.program("mke2fs"), "-q", "-t", "ext4", "-d", "in", "drive", "4M"]
    subprocess.run(mke2fs, cwd=tmp_path, check=True, capture_output=True)
    await machine.mount_read_only(tmp_path / "drive", "/in")
    assert (await run(machine, "dd if=/dev/zero of=/dev/vdd count=8 conv=fsync")).exit.code
    async with captured(machines, machine) as snapshot:
        for disk_only in (False, True):
            async with holding(snapshotter(machines).resume(snapshot, disk_only=disk_only)) as clone:
                assert await shell(clone, f"{UNCACHED}; cat /in/given") == "input"


async def test_a_throttle_outlasts_a_capture_but_no_snapshot_keeps_it(machines, machine):
    write = "dd if=/dev/zero of=big bs=64k count={} oflag=direct"
    await machine.throttle_disk(0.125)
    async with (
        captured(machines, machine) as snapshot,
        holding(snapshotter(machines).resume(snapshot)) as clone,
    ):
        held = await spawn(machine, write.format(800))  # over six minutes, at that rate
        await shell(clone, write.format(200))
        assert clone.usage().disk_written_bytes > 12 * MIB
        assert machine.usage().disk_written_bytes < 12 * MIB
        await machine.throttle_disk(None)
        assert (await finish(held)).exit == Exit(0)


async def test_usage_counts_the_disk_and_not_the_channel(machine):
    before = machine.usage()
    await shell(machine, "dd if=/dev/zero of=big bs=1M count=8 oflag=direct")
    await shell(machine, "dd if=big of=/dev/null bs=1M iflag=direct")
    after_disk = machine.usage()
    await run(machine, ["cat"], stdin=chunks(bytes(4 * MIB)))
    for after in (after_disk, machine.usage()):
        assert 8 * MIB <= after.disk_written_bytes - before.disk_written_bytes < 11 * MIB
        assert 8 * MIB <= after.disk_read_bytes - before.disk_read_bytes < 11 * MIB
        assert after.disk_used_bytes >= 8 * MIB


@pytest.mark.parametrize(
    ("key", "cause"), [("c", "kernel panicked: sysrq"), ("b", "rebooted"), ("o", "powered off")]
)
async def test_a_guests_own_end_is_its_own_fault(machine, key, cause):
    with pytest.raises(GuestLost, match=cause):
        await run(machine, f"echo 1 > /proc/sys/kernel/sysrq; echo {key} > /proc/sysrq-trigger; sleep 9999")


async def test_a_killed_vmm_is_the_fleets_fault_and_leaves_nothing(machines):
    await (await machines.restore(stock("base"), SMALL)).destroy()
    descriptors = os.listdir("/proc/self/fd")
    async with holding(machines.restore(stock("base"), SMALL)) as machine:
        process = await started(machine, "sleep 9999")
        os.kill(machine.pid, signal.SIGKILL)
        for call in (process.wait, machine.pause, machine.resume):
            with pytest.raises(VmFault, match="signal 9"):
                await call()
    assert os.listdir("/proc/self/fd") == descriptors


async def test_a_restore_that_is_cancelled_at_any_point_leaves_nothing(machines, machine):
    def left():
        return os.listdir("/proc/self/fd"), list(machine.spec.folder.parent.iterdir()), asyncio.all_tasks()

    began = time.monotonic()
    await (await machines.restore(stock("base"), SMALL)).destroy()
    before, whole = left(), time.monotonic() - began
    for share in (0, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6):
        restoring = asyncio.create_task(machines.restore(stock("base"), SMALL))
        await asyncio.wait([restoring], timeout=share * whole)
        restoring.cancel()
        await asyncio.wait([restoring])
        if not restoring.cancelled():
            await restoring.result().destroy()
        assert left() == before


async def test_the_vmm_of_a_killed_worker_is_found_by_its_folder(machines, machine):
    async with holding(machines.restore(stock("base"), SMALL)) as stray:
        await stray.pause()
        assert await asyncio.to_thread(kill_leftovers, [stray.spec.folder], 60) == 1
        assert not is_running(stray.pid)
    assert await shell(machine, "echo spared") == "spared"


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small file system needs root")
async def test_a_full_host_disk_is_never_blamed_on_the_job(machines, tmp_path):
    cramped = MachineFactory(machines.driver, ensure_kit(cache()), tmp_path, deadline_scale=DEADLINE_SCALE)
    (tmp_path / "vms").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16M", "tmpfs", tmp_path / "vms"], check=True)
    try:
        async with holding(cramped.boot(stock("base"), SMALL)) as machine:
            with pytest.raises(VmFault, match="host's disk is full"):
                await recorder(cramped, machine).capture(bytes, keep_running=True)
            assert await shell(machine, "echo on") == "on"
            with pytest.raises(VmFault, match="host's disk is full"):
                await run(machine, "dd if=/dev/zero of=big bs=1M count=32 conv=fsync")
    finally:
        subprocess.run(["umount", "--lazy", tmp_path / "vms"], check=True)


async def test_an_image_that_does_not_mount_is_a_fault_with_the_cause(machines, tmp_path):
    (tmp_path / "junk").write_bytes(bytes(MIB))
    with pytest.raises(VmFault, match=r"did not start.*Invalid argument: '/run/image'"):
        await machines.boot(dataclasses.replace(stock("base"), source=tmp_path / "junk"), SMALL)


async def test_a_guest_runs_and_forks_without_the_jail(machines, tmp_path):
    driver = dataclasses.replace(machines.driver, jail=Jail.absent("a test"), no_network="a test")
    bare = MachineFactory(
        driver, ensure_kit(cache()), tmp_path / ("long" * 40), deadline_scale=DEADLINE_SCALE
    )
    async with holding(bare.restore(stock("base"), SMALL)) as parent:
        await shell(parent, "echo both > file")
        async with captured(bare, parent) as snapshot, holding(snapshotter(bare).resume(snapshot)) as child:
            assert [await shell(each, "cat file") for each in (parent, child)] == ["both"] * 2
    await bare.close()
