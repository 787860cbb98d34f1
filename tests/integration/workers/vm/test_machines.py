import asyncio
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sandfleet.errors import HostError
from sandfleet.models.local.config import cache
from sandfleet_templates.kit import ensure_kit
from sandfleet_workers.guest import Exit, GuestLost
from sandfleet_workers.vm.bases import BaseSnapshot
from sandfleet_workers.vm.driver import Shape, VmFault
from sandfleet_workers.vm.drivers import open_driver
from sandfleet_workers.vm.factory import MachineFactory
from sandfleet_workers.vm.kvm import probe_kvm
from sandfleet_workers.vm.qemu import args
from tests.support.vms import (
    DEADLINE_SCALE,
    ROOT,
    SMALL,
    USUAL,
    chunks,
    finish,
    holding,
    is_running,
    open_machines,
    run,
    shell,
    spawn,
    started,
    stock,
)


@pytest.fixture
async def own_folder(machine, folder, tmp_path):
    """Another worker's folder, with a copy of the small base, which saves a boot."""
    for manifest in folder.glob("bases/*/manifest.json"):
        if all(mark in manifest.read_text() for mark in (f'"memory": {SMALL.memory}', '"base@')):
            (tmp_path / "bases").mkdir()
            subprocess.run(["cp", "-r", "--sparse=always", manifest.parent, tmp_path / "bases"], check=True)
    yield tmp_path
    shutil.rmtree(tmp_path)


async def assert_clock_was_set(machine, since):
    assert int(since) <= int(await shell(machine, ["date", "+%s"])) <= time.time() + 1


@pytest.mark.full
async def test_clones_have_the_time_and_their_own_entropy_name_and_disk(machines, image):
    seen = []
    for _ in range(10):
        since = time.time()
        async with holding(machines.restore(image, SMALL)) as machine:
            seen += (
                await shell(machine, "od -An -N16 -tx8 /dev/urandom; hostname; ls; touch a")
            ).splitlines()
            await assert_clock_was_set(machine, since)
    assert len(set(seen)) == len(seen) == 20


async def test_resume_sets_the_clock_and_a_command_carries_on(machine):
    process = await started(machine, "date -s @1000 >&2; touch set; seq 100000")
    await shell(machine, "until [ -e set ]; do :; done")
    reading = asyncio.create_task(finish(process))
    since = time.time()
    for _ in range(5):
        await asyncio.gather(machine.pause(), machine.pause())
        await asyncio.gather(machine.resume(), machine.resume())
    assert (await reading).stdout.split() == [b"%d" % number for number in range(1, 100001)]
    await assert_clock_was_set(machine, since)


async def test_a_primed_clone_is_small_and_shows_no_trace(machines):
    async with holding(machines.restore(stock("code"), USUAL)) as machine:
        await machine.prime()
        await machine.pause()
        assert 1 << 20 < machine.usage().memory_bytes < 50 << 20
        await machine.resume()
        assert await shell(machine, "find /tmp /workspace -mindepth 1; ps -eo user= | sort -u") == "root"
        assert await shell(machine, ["python3", "-c", "print(6 * 7)"]) == "42"
        assert machine.usage().cpu_seconds > 0


@pytest.mark.full
async def test_a_cold_boot_and_a_clone_have_two_working_cpus(machines, image):
    for start in (machines.boot, machines.restore):
        async with holding(start(image, Shape(2, 256, 64))) as machine:
            assert await shell(machine, "taskset 1 nproc; taskset 2 nproc; nproc; hostname") == (
                f"1\n1\n2\n{machine.name}"
            )


@pytest.mark.full
async def test_a_command_outlives_a_snapshot_taken_in_full_flow(machines, image, tmp_path):
    data = b"".join(b"%d\n" % number for number in range(600_000))
    output = bytearray()
    async with holding(machines._boot(image, SMALL, savable=True)) as first:
        process = await spawn(first, ["cat"], stdin=chunks(data))
        async for _, chunk in process.output():
            output += chunk
            if len(output) > len(data) // 4:
                break
        state = await first.save(tmp_path)
    state = type(state).model_validate_json(state.model_dump_json())
    rest = chunks(data[state.calls[process.number].input_offset :])
    base = BaseSnapshot(machines.bases.key_for(image, SMALL), tmp_path, state, users=1)
    async with holding(machines._clone(image, SMALL, base)) as second:
        outcome = await finish(second.guest.process(process.number, stdin=rest))
    assert (output + outcome.stdout == data, outcome.exit) == (True, Exit(0))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
async def test_a_killed_vmm_is_the_fleets_fault(machine, number):
    process = await started(machine, "sleep 600")
    os.kill(machine.pid, number)
    for call in (process.wait, process.kill, machine.pause, machine.resume):
        with pytest.raises(VmFault, match=f"signal {number:d}"):
            await call()
    assert not machine.alive


async def test_only_a_guest_that_could_answer_is_lost_for_its_silence(own_folder, image):
    machines = await open_machines(own_folder, deadline_scale=0.1 * DEADLINE_SCALE)
    async with (
        holding(machines.restore(image, SMALL)) as paused,
        holding(machines.restore(image, SMALL)) as starved,
        holding(machines.restore(image, SMALL)) as silent,
    ):
        await paused.pause()
        os.kill(starved.pid, signal.SIGSTOP)
        await shell(silent, "mkdir /disk; mount /dev/vdc /disk; fsfreeze --freeze /disk")  # blocks the agent
        with pytest.raises(GuestLost, match="did not respond"):
            await silent.guest.write_file(ROOT, "a", chunks(b"a"))
        await paused.resume()
        os.kill(starved.pid, signal.SIGCONT)
        assert [await shell(machine, "echo fine") for machine in (paused, starved)] == ["fine"] * 2


async def test_destroy_leaves_nothing_even_when_cancelled(machine, machines, image, folder):
    before = os.listdir("/proc/self/fd"), list(folder.glob("vms/*"))
    doomed = await machines.restore(image, SMALL)
    process = await started(doomed, "sleep 600")
    destroying = asyncio.create_task(doomed.destroy())
    await asyncio.sleep(0)
    destroying.cancel()
    with pytest.raises(asyncio.CancelledError):
        await destroying
    assert not Path(f"/proc/{doomed.pid}").exists()
    assert (os.listdir("/proc/self/fd"), list(folder.glob("vms/*"))) == before
    await doomed.destroy()
    with pytest.raises(VmFault, match="destroyed"):
        await process.wait()


async def test_a_restore_cancelled_at_any_point_leaves_nothing(machine, machines, image, folder):
    before = os.listdir("/proc/self/fd"), list(folder.glob("vms/*"))
    for delay in (0, 0.001, 0.003, 0.01, 0.03, 0.06, 0.1):
        restoring = asyncio.create_task(machines.restore(image, SMALL))
        await asyncio.wait([restoring], timeout=delay)
        restoring.cancel()
        await asyncio.wait([restoring])
        if not restoring.cancelled():
            await restoring.result().destroy()
        assert (os.listdir("/proc/self/fd"), list(folder.glob("vms/*"))) == before
    assert machines.has_base(image, SMALL)


@pytest.mark.full
async def test_a_base_that_does_not_load_is_made_again(own_folder, image):
    (damaged,) = own_folder.glob("bases/*")
    (damaged / "state").write_bytes((damaged / "state").read_bytes()[:1000])
    machines = await open_machines(own_folder)
    assert machines.has_base(image, SMALL)
    async with holding(machines.restore(image, SMALL)) as machine:
        assert await shell(machine, "echo fine") == "fine"
    assert not damaged.exists()
    assert len(list(own_folder.glob("bases/*"))) == 1


async def test_a_base_of_another_vmm_version_is_swept(own_folder, machines, image):
    upgraded = MachineFactory(
        dataclasses.replace(machines.driver, version="99.0.0"), ensure_kit(cache()), own_folder
    )
    assert not upgraded.has_base(image, SMALL)
    await upgraded.sweep()
    assert not list(own_folder.glob("bases/*"))


DOOMED_WORKER = """
import asyncio, os, pathlib, sys
from tests.support.vms import SMALL, open_machines, stock
async def main():
    machines = await open_machines(pathlib.Path(sys.argv[1]))
    machine = await machines.restore(stock("base"), SMALL)
    print(machine.pid, flush=True)
    os.kill(os.getpid(), 9)
asyncio.run(main())
"""


async def test_a_sweep_ends_the_leftovers_of_a_killed_worker_and_nothing_else(
    own_folder, machine, image, request
):
    argv = [sys.executable, "-c", DOOMED_WORKER, own_folder]
    worker = await asyncio.to_thread(
        subprocess.run, argv, stdout=subprocess.PIPE, cwd=request.config.rootpath
    )
    stray = int(worker.stdout.split()[-1])
    (leftover,) = own_folder.glob("vms/*")
    assert is_running(stray)
    machines = await open_machines(own_folder)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=leftover) as visitor:
        async with holding(machines.restore(image, SMALL)) as own:
            await machines.sweep()
            assert not is_running(stray)
            assert not leftover.exists()
            assert visitor.poll() is None
            assert [await shell(spared, "echo fine") for spared in (own, machine)] == ["fine"] * 2
    assert machines.has_base(image, SMALL)


@pytest.fixture
def small_disk(own_folder):
    """Puts the VMs' folders on a file system of 16 MiB."""
    (own_folder / "vms").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16M", "tmpfs", own_folder / "vms"]).returncode:
        pytest.skip("mounting a small file system needs root")
    yield own_folder
    subprocess.run(["umount", "--lazy", own_folder / "vms"], check=True)


async def test_a_full_host_disk_is_never_blamed_on_the_job(small_disk, image):
    machines = await open_machines(small_disk)
    async with holding(machines.restore(image, SMALL)) as machine:
        with pytest.raises(VmFault, match="host's disk is full"):
            await run(machine, "dd if=/dev/zero of=big bs=1M count=32 conv=fsync")
        with pytest.raises(VmFault, match="host's disk is full"):
            await machines.restore(image, SMALL)
    with pytest.raises(VmFault, match="host's disk is full"):
        await machines.restore(image, Shape(1, 256, 64))
    assert not list(small_disk.glob("vms/*"))
    assert len(list(small_disk.glob("bases/*"))) == len(machines.bases.ready()) == 1


async def test_an_image_that_does_not_mount_is_a_fault_with_the_cause(machines, image, tmp_path):
    (tmp_path / "junk").write_bytes(bytes(1 << 20))
    with pytest.raises(VmFault, match=r"did not start.*Invalid argument: '/run/image'"):
        await machines.boot(dataclasses.replace(image, source=tmp_path / "junk"), SMALL)


async def test_a_missing_program_or_cpu_model_is_named(monkeypatch):
    with pytest.raises(HostError, match=r"no CPU model 'Nehalam'.*Did you mean 'Nehalem'"):
        await open_driver(accel="tcg", cpu_model="Nehalam")
    assert (await open_driver(accel="tcg", cpu_model="EPYC,+svm")).cpu_model == "EPYC,+svm"
    monkeypatch.setenv("PATH", "/nonexistent")
    with pytest.raises(HostError, match="qemu-system-x86"):
        await open_driver(accel="tcg")


async def test_the_probe_accepts_kvm_only_with_hardware_support(tmp_path):
    probe = await probe_kvm(ensure_kit(cache()), tmp_path, deadline_scale=6 * DEADLINE_SCALE)
    supported = {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split())
    assert probe.usable == bool(supported and os.access("/dev/kvm", os.R_OK | os.W_OK)), probe.reason


@pytest.mark.parametrize("fault", ["noapictimer", pytest.param("timer_mult=1000", marks=pytest.mark.full)])
async def test_an_emulated_guest_whose_timer_is_off_or_late_boots_again(tmp_path, monkeypatch, fault):
    machines, lines = await open_machines(tmp_path, accel="tcg"), []
    arguments = args.boot

    def first_with_the_fault(shape, line, **options):
        lines.append(line if lines else f"{line} {fault}")
        return arguments(shape, lines[-1], **options)

    monkeypatch.setattr(args, "boot", first_with_the_fault)
    async with holding(machines.boot(stock("base"), SMALL)) as machine:
        assert len(lines) > 1
        assert await shell(machine, "sleep 0.1; echo awake") == "awake"
