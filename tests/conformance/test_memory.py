"""Memory that is copied while the guest runs, and memory that the guest frees."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from sandfleet_workers.jail.jail import Jail
from sandfleet_workers.vm.driver import Shape
from sandfleet_workers.vm.factory import MachineFactory
from sandfleet_workers.vm.formats import sparse
from sandfleet_workers.vm.layout import BASE_MEMORY
from sandfleet_workers.vm.process import write_tracker
from sandfleet_workers.vm.process.usage import private_mebibytes
from tests.support.counting import assert_counts, read_more
from tests.support.processes import scaled
from tests.support.snapshots import captured, snapshotter
from tests.support.vms import DEADLINE_SCALE, holding, shell, spawn, stock

ROOMY = Shape(2, 256, 64)
# It replaces one of eight pieces in memory and on the disk, and checks another against its hash, for ever.
# The direct reads have the VMM write to the guest's memory too.
REWRITER = """
mkdir -p /dev/shm/$0 $0; count=0
while :; do
    new=$0/$((count % 8)) old=$0/$(((count + 3) % 8))
    { head -c 4096 /dev/urandom; head -c 520192 /bin/busybox; } |
        tee /dev/shm/$new | md5sum > /dev/shm/$new.sum
    dd if=/dev/shm/$new of=$new bs=512k oflag=direct 2> /dev/null || exit 1
    if [ -e $old ]; then
        [ "$(md5sum < /dev/shm/$old)" = "$(cat /dev/shm/$old.sum)" ] || exit 2
        dd if=$old bs=512k iflag=direct 2> /dev/null | cmp - /dev/shm/$old || exit 3
    fi
    echo $((count += 1))
done
"""


@pytest.fixture
def image():
    return stock("base")


async def read_on(machine, outputs, lines):
    for number, output in outputs.items():
        await read_more(machine, number, output, lines=lines)
        assert_counts(output)


@pytest.mark.parametrize("depth", [2, pytest.param(10, marks=pytest.mark.full)])
async def test_forks_of_a_guest_that_rewrites_and_checks_its_memory_and_disk_stay_right(
    machines, image, depth
):
    async with contextlib.AsyncExitStack() as stack:
        parent = await stack.enter_async_context(holding(machines.restore(image, ROOMY)))
        outputs = {(await spawn(parent, ["sh", "-c", REWRITER, name])).number: bytearray() for name in "ab"}
        await read_on(parent, outputs, 9)
        for _ in range(depth):
            async with captured(machines, parent):  # so the one below has only what was written since
                pass
            async with captured(machines, parent) as snapshot:
                await read_on(parent, {number: output[:] for number, output in outputs.items()}, 1)
                await parent.destroy()
                child = snapshotter(machines).resume(snapshot, fresh_identity=True)
                parent = await stack.enter_async_context(holding(child))
            await read_on(parent, outputs, 1)
            await read_on(parent, outputs, 8)


@pytest.mark.qemu_only
async def test_a_fork_copies_next_to_nothing_in_its_pause(machines, image, monkeypatch):
    if not write_tracker.is_supported():
        pytest.skip("needs userfaultfd of Linux 6.7")
    async with holding(machines.restore(image, ROOMY)) as machine:
        expected = await shell(machine, "yes changed | head -c 40000000 | tee /dev/shm/a | md5sum")
        finish, rounds = machine.vm.finish_capture, []

        async def finish_capture():
            layers = await finish()
            rounds.extend(layer.stat().st_size for layer in layers)
            return layers

        monkeypatch.setattr(machine.vm, "finish_capture", finish_capture)
        async with (
            captured(machines, machine) as snapshot,
            holding(snapshotter(machines).resume(snapshot)) as child,
        ):
            assert await shell(child, "md5sum < /dev/shm/a") == expected
    assert rounds[0] > 40_000_000 > 10 * rounds[-1]


@pytest.mark.qemu_only
@pytest.mark.parametrize("is_jailed", [True, pytest.param(False, marks=pytest.mark.full)])
async def test_memory_that_a_guest_frees_returns_to_the_host_and_its_base_stays_as_it_is(
    machines, image, is_jailed, tmp_path
):
    if not is_jailed:
        driver = replace(machines.driver, jail=Jail.absent("this test has none"))
        machines = MachineFactory(driver, machines.kit, tmp_path, deadline_scale=DEADLINE_SCALE)
    async with holding(machines.restore(image, ROOMY)) as machine:
        base = machine.spec.folder / BASE_MEMORY
        digest = sparse.digest(base)
        await shell(machine, "echo kept > /dev/shm/kept; dd if=/dev/zero of=/dev/shm/a bs=1M count=96")
        full = private_mebibytes(machine.pid)
        await shell(machine, "rm /dev/shm/a")
        async with asyncio.timeout(scaled(60)):
            while private_mebibytes(machine.pid) > full - 64:
                await asyncio.sleep(0.1)
        async with (
            captured(machines, machine) as snapshot,
            holding(snapshotter(machines).resume(snapshot)) as child,
        ):
            assert await shell(child, "cat /dev/shm/kept") == "kept"
        assert sum(layer.size for layer in snapshot.manifest.memory) < 48 << 20
        assert sparse.digest(base) == digest
