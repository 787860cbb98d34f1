import asyncio
from dataclasses import replace

import pytest

from sandfleet_store.runtime.aio import background
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates.models import Startup
from sandfleet_workers.guest import GuestError
from sandfleet_workers.host import idle_cpus
from sandfleet_workers.jail import cgroups
from sandfleet_workers.pool.vm_kind import VmKind
from sandfleet_workers.pool.warm_pool import WarmPool
from sandfleet_workers.vm import startup
from tests.support.processes import scaled
from tests.support.vms import SMALL, USUAL, holding, shell, started, stock

LITTER = """
set -e
for folder in . /tmp /etc /dev/shm /dev/mqueue; do touch $folder/litter; done
rm /bin/ls; hostname litter; setsid sleep 1000 &
nc -l -p 8000 -e true & until nc 127.0.0.1 8000 < /dev/null 2> /dev/null; do sleep 0.1; done
"""
STATE = """
hostname; ls -A . /tmp /etc /dev/shm /dev/mqueue; ps -o args | grep -c '^sleep'
cat /proc/net/tcp /proc/net/tcp6 /proc/self/oom_score_adj; md5sum /proc/mounts
"""


def priming(image, command, **options):
    return replace(image, startup=Startup(prime=("sh", "-c", command), **options))


async def until(condition):
    async with asyncio.timeout(scaled(120)):
        while not await condition():
            await asyncio.sleep(0.05)


@pytest.mark.parametrize(
    ("ending", "error"),
    [("true", None), ("echo no; exit 3", "exited with 3, and said: no"), ("sleep 99", "waited")],
)
async def test_priming_leaves_nothing_however_it_ends(machine, ending, error):
    before = await shell(machine, STATE)
    image = priming(machine.image, LITTER + ending, ready_timeout=5 if error == "waited" else 300)
    if error:
        with pytest.raises(GuestError, match=error):
            await startup.prime_in_time(machine.guest, image)
    else:
        await startup.prime_in_time(machine.guest, image)
    assert await shell(machine, STATE) == before


@pytest.mark.parametrize("greed", ["cat /dev/zero > /dev/shm/a; cat /dev/zero > b", "tail /dev/zero"])
async def test_a_prime_command_that_runs_out_of_memory_costs_no_service_its_life(machine, greed):
    service = await started(
        machine, 'awk \'BEGIN { s = sprintf("%25000000s", 1); system("echo; sleep 999") }\''
    )
    await anext(service.output())
    with pytest.raises(GuestError, match="out of memory"):
        await startup.prime_in_time(machine.guest, priming(machine.image, greed))
    await shell(machine, "pidof awk")


async def test_a_job_takes_a_pooled_vm_in_the_middle_of_its_priming(machines, machine, monkeypatch):
    monkeypatch.setattr(idle_cpus, "_SPARE", 0)
    monkeypatch.setattr(cgroups, "BACKGROUND", 1)
    monkeypatch.setattr(machines, "lacks_priming", lambda *_: False)
    kind = VmKind(priming(machine.image, LITTER + "while :; do :; done"), SMALL)
    pool = WarmPool(machines, Settings(pool_size=1), memory=4096)
    pool.keep({kind: 1})

    async def is_littering():
        ready = pool.kept_machines()
        return ready and not ready[0].paused and "sleep" in await shell(ready[0], "ps -o comm")

    async with background(pool.run()):
        await until(is_littering)
        taken, start = await pool.take(kind, "t", None)
        try:
            assert start == "pool"
            assert (await shell(taken, STATE)).split()[1:-2] == (await shell(machine, STATE)).split()[1:-2]
        finally:
            await pool.destroy(taken, kind)


@pytest.mark.full
async def test_a_job_cuts_the_priming_of_a_base_short(machines, image, monkeypatch):
    endless, begun = replace(priming(image, "sleep 1000"), name="endless"), asyncio.Event()
    prime = startup._StartupRun.prime
    monkeypatch.setattr(startup._StartupRun, "prime", lambda run: begun.set() or prime(run))
    refill = asyncio.create_task(machines.restore(endless, SMALL, may_prime=True))
    await asyncio.wait_for(begun.wait(), scaled(120))
    async with holding(machines.restore(endless, SMALL)) as machine, holding(refill):
        assert "sleep" not in await shell(machine, "ps -o comm")
    assert machines.lacks_priming(endless, SMALL)


@pytest.mark.full
@pytest.mark.parametrize("version", [1, 2])
async def test_a_primed_base_of_code_has_its_interpreters_in_memory(machines, version, monkeypatch):
    monkeypatch.setattr(cgroups, "BACKGROUND", 1)  # or the other tests would starve it

    async def megabytes_read():
        async with holding(machines.restore(image, USUAL)) as machine:
            await shell(machine, "python3 -c 'import json, random, unittest' && node -e 'require(\"fs\")'")
            sectors = int((await shell(machine, "cat /sys/block/vdb/stat")).split()[2])
        async with holding(machines.restore(image, USUAL)) as machine:
            return (sectors - int((await shell(machine, "cat /sys/block/vdb/stat")).split()[2])) / 2000

    image = replace(stock("code", version), name="unprimed")
    cold = await megabytes_read()
    await machines.prime_base(image, USUAL)
    assert await megabytes_read() < cold / 10
    async with holding(machines.restore(image, USUAL)) as machine:
        await startup.prime_in_time(machine.guest, image)
