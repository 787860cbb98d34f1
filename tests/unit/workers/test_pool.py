import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from sandfleet import HostError
from sandfleet_store.patience import background
from sandfleet_templates.parts import Image
from sandfleet_workers import pool as pool_module
from sandfleet_workers.pool import Kind, Pool
from sandfleet_workers.vm import Shape, VmFault

IMAGE, OWN = Image("base", 1, "digest", None), Image("app", 1, "digest", None, identity="a tenant's")
SMALL, LARGE = Kind(IMAGE, Shape(1, 128, 64)), Kind(IMAGE, Shape(1, 896, 64))


class FakeMachine:
    def __init__(self, machines, memory):
        self._machines, self.memory, self.alive = machines, memory, True

    async def resume(self):
        if not self.alive:
            raise VmFault("the VMM died")

    prime = pause = resume

    async def destroy(self):
        self._machines.live.remove(self)


class FakeMachines:
    def __init__(self):
        self.live, self.peak, self.failures = [], 0, []

    def has_base(self, image, shape):
        return False

    async def restore(self, image, shape):
        if image is OWN:  # its start command hangs
            await asyncio.Future()
        if self.failures:
            raise self.failures.pop()
        self.live.append(FakeMachine(self, shape.memory))
        self.peak = max(self.peak, sum(machine.memory for machine in self.live))
        return self.live[-1]


@pytest.fixture
def machines(monkeypatch):
    monkeypatch.setattr(pool_module, "_AFTER_A_START", 0)
    return FakeMachines()


@asynccontextmanager
async def running(machines, budget):
    settings = SimpleNamespace(snapshots=True, pool_memory=budget, pool_size=8, pool_idle=600)
    pool = Pool(machines, settings, memory=1024)
    async with background(pool.run()):
        yield pool


async def holds(pool, count):
    changed = asyncio.Event()
    pool.on_change = changed.set
    async with asyncio.timeout(30):
        while sum(pool.warm().values()) != count:
            await changed.wait()
            changed.clear()


async def run_job(pool, kind=SMALL):
    machine, start = await pool.take(kind)
    await pool.destroy(machine, kind)
    return start


async def test_the_pool_follows_demand_within_its_budget_and_empties_at_the_end(machines):
    async with running(machines, budget=400) as pool:
        assert {await run_job(pool) for _ in range(6)} == {"restore"}
        await holds(pool, 3)
        assert await run_job(pool) == "pool"
        await holds(pool, 3)
    assert (machines.peak, machines.live) == (384, [])


async def test_pooled_vms_give_way_before_a_job_starts(machines):
    async with running(machines, budget=256) as pool:
        await run_job(pool)
        await holds(pool, 2)
        await pool.take(LARGE)
        assert (pool.warm(), machines.peak) == ({"base@1/1/128/64": 1}, 1024)


async def test_a_job_never_gets_a_pooled_vm_that_has_died(machines):
    async with running(machines, budget=128) as pool:
        pool.keep({SMALL: 1})
        await holds(pool, 1)
        machines.live[0].alive = False
        machine, start = await pool.take(SMALL)
        assert (start, machines.live) == ("restore", [machine])


@pytest.mark.parametrize("failure", [VmFault("no VMM"), HostError("the disk is full"), OSError(24, "files")])
async def test_the_pool_fills_again_after_any_failure(machines, failure):
    machines.failures.append(failure)
    async with running(machines, budget=128) as pool:
        pool.keep({SMALL: 1})
        await holds(pool, 1)
        assert await run_job(pool) == "pool"


async def test_a_template_that_is_slow_to_start_holds_up_no_other(machines):
    async with running(machines, budget=1024) as pool:
        pool.keep({Kind(OWN, SMALL.shape): 1, SMALL: 2})
        await holds(pool, 2)
        assert pool.images() == {OWN, IMAGE}
