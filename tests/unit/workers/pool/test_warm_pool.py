import asyncio
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from sandfleet import HostError
from sandfleet_store.runtime.aio import background
from sandfleet_templates.models import Image, Startup
from sandfleet_workers.guest import ChannelState
from sandfleet_workers.host import idle_cpus
from sandfleet_workers.pool import warm_pool as pool_module
from sandfleet_workers.pool.refill import Refill, Refills
from sandfleet_workers.pool.vm_kind import VmKind
from sandfleet_workers.pool.warm_pool import WarmPool
from sandfleet_workers.vm.bases import BasePlatform, BaseSnapshots
from sandfleet_workers.vm.driver import Shape, VmFault

PLATFORM = BasePlatform(**dict.fromkeys(BasePlatform.model_fields, "any"))
IMAGE, OWN = Image("base", 1, "digest", None), Image("app", 1, "digest", None, identity="a tenant's")
SMALL, LARGE = VmKind(IMAGE, Shape(1, 128, 64)), VmKind(IMAGE, Shape(1, 896, 64))


class FakeMachine:
    def __init__(self, machines, image, shape):
        self._machines, self.image, self.memory, self.alive = machines, image, shape.memory, True

    async def resume(self):
        if not self.alive:
            raise VmFault("the VMM died")

    prime = pause = resume

    async def destroy(self):
        self._machines.live.remove(self)


class FakeMachines:
    """With real bases, whose files are empty."""

    def __init__(self, folder):
        self.live, self.peak, self.failures, self.made = [], 0, [], []
        self.hanging = asyncio.Event()
        self.bases = BaseSnapshots(folder / "bases", PLATFORM, 0)
        self.space = SimpleNamespace(is_almost_full=lambda: False, spare=lambda: 2**40)

    def has_base(self, image, shape):
        return self.bases.has(self.bases.key_for(image, shape))

    def lacks_priming(self, image, shape):
        return self.bases.lacks_priming(self.bases.key_for(image, shape), image.startup.prime)

    async def prime_base(self, image, shape):
        await self.bases.replace(self.bases.key_for(image, shape), partial(self._make, image, shape))

    async def restore(self, image, shape, may_prime=False):
        key, make = self.bases.key_for(image, shape), partial(self._make, image, shape)
        await self.bases.release(await self.bases.acquire(key, make, in_a_hurry=not may_prime))
        return await self.boot(image, shape)

    async def _make(self, image, shape, base):
        if image.identity == OWN.identity:  # its start command hangs
            self.hanging.set()
            await asyncio.Future()
        base.folder.mkdir(parents=True)
        (base.folder / "disk").touch()
        self.made.append((image.tenant, shape))
        base.primed = () if base.hurry.is_set() else image.startup.prime
        return ChannelState()

    async def boot(self, image, shape):
        if self.failures:
            raise self.failures.pop()
        self.live.append(FakeMachine(self, image, shape))
        self.peak = max(self.peak, sum(machine.memory for machine in self.live))
        return self.live[-1]


@pytest.fixture
def machines(monkeypatch, tmp_path):
    monkeypatch.setattr(pool_module, "_AFTER_A_START", 0)
    monkeypatch.setattr(idle_cpus, "_SPARE", 0)
    return FakeMachines(tmp_path)


def new_pool(machines, budget, **settings):
    limits = {"pool_memory": budget, "pool_size": 8, "pool_idle": 600, "deadline_scale": 1, "priming": True}
    return WarmPool(machines, SimpleNamespace(snapshots=True, **limits | settings), memory=1024)


@asynccontextmanager
async def running(machines, budget, **settings):
    pool = new_pool(machines, budget, **settings)
    async with background(pool.run()):
        yield pool


async def holds(pool, count):
    changed = asyncio.Event()
    pool.on_change = changed.set
    async with asyncio.timeout(30):
        while sum(pool.warm().values()) != count:
            await changed.wait()
            changed.clear()


async def run_job(pool, kind=SMALL, tenant="t", most=None):
    machine, start = await pool.take(kind, tenant, most)
    await pool.destroy(machine, kind)
    return start


async def test_the_pool_follows_demand_within_its_budget_and_empties_at_the_end(machines):
    async with running(machines, budget=400) as pool:
        assert await run_job(pool) == "restore"
        for _ in range(5):
            await run_job(pool)
        await holds(pool, 3)
        assert await run_job(pool) == "pool"
        await holds(pool, 3)
    assert (machines.peak, machines.live) == (384, [])


async def test_pooled_vms_give_way_before_a_job_starts(machines):
    async with running(machines, budget=256) as pool:
        await run_job(pool)
        await holds(pool, 2)
        await pool.take(LARGE, "t", None)
        assert (pool.warm(), machines.peak) == ({"base@1/1/128/64": 1}, 1024)


async def test_a_job_never_gets_a_pooled_vm_that_has_died(machines):
    async with running(machines, budget=128) as pool:
        pool.keep({SMALL: 1})
        await holds(pool, 1)
        machines.live[0].alive = False
        machine, start = await pool.take(SMALL, "t", None)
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
        pool.keep({VmKind(own := OWN.for_tenant("t"), SMALL.shape): 1, SMALL: 2})
        await holds(pool, 2)
        assert pool.images() == {own, IMAGE}


async def test_no_vm_or_base_with_services_passes_between_tenants(machines):
    desktop = VmKind(Image("desktop", 1, "digest", None, startup=Startup(start=("x",))), SMALL.shape)
    async with running(machines, budget=1024) as pool:
        await run_job(pool, desktop, "a")
        await holds(pool, 2)
        machine, start = await pool.take(desktop, "b", None)
        assert (start, machine.image.tenant) == ("restore", "b")
        assert await run_job(pool, desktop, "a") == "pool"
    assert machines.made == [("a", SMALL.shape), ("b", SMALL.shape)]


async def test_tenants_share_a_base_without_services(machines):
    pool = new_pool(machines, budget=0)
    for tenant in "ab":
        await run_job(pool, SMALL, tenant)
    assert machines.made == [("", SMALL.shape)]


def with_cpus(cpus):
    return VmKind(IMAGE, Shape(cpus, 128, 64))


async def test_many_disks_are_one_warm_shape_and_only_the_latest_have_pooled_vms(machines):
    async with running(machines, budget=1024) as pool:
        starts = [await run_job(pool, VmKind(IMAGE, Shape(1, 1, disk)), "t", 1) for disk in range(100, 120)]
        assert (set(starts), len(machines.made), pool.bases()) == ({"restore"}, 1, ["base@1/1/1/64"])
        await holds(pool, 8)
        assert pool.warm() == {f"base@1/1/1/{disk}": 2 for disk in range(116, 120)}


async def test_shapes_past_the_limit_boot_and_leave_others_bases_and_vms_alone(machines):
    async with running(machines, budget=512) as pool:
        await run_job(pool, SMALL, "quiet", 2)
        await holds(pool, 2)
        pooled = list(machines.live)
        starts = [await run_job(pool, with_cpus(2 + n), "noisy", 2) for n in range(20)]
        assert (starts, len(machines.made)) == (["restore"] * 2 + ["boot"] * 18, 3)
        await holds(pool, 4)
        assert (machines.live[:2], machines.has_base(*SMALL)) == (pooled, True)


async def test_a_shape_that_comes_again_replaces_its_tenants_oldest_but_no_kept_one(machines):
    pool = new_pool(machines, budget=0)
    kept = VmKind(Image("app", 1, "digest", None, identity="v1", tenant="t"), SMALL.shape)
    pool.keep({kept: 1}, {"t": 2})
    starts = [await run_job(pool, kind, "t", 2) for kind in (kept, *map(with_cpus, (2, 3, 3)))]
    assert starts == ["restore", "restore", "boot", "restore"]
    assert [key.shape.cpus for key in machines.bases.ready()] == [1, 3]


async def test_a_tenant_with_a_limit_of_0_always_boots(machines):
    pool = new_pool(machines, budget=0)
    assert [await run_job(pool, most=0) for _ in range(3)] == ["boot"] * 3


async def test_a_tenant_whose_jobs_are_always_starting_does_not_stop_anothers_refills(machines):
    async with running(machines, budget=256) as pool:
        jobs = (run_job(pool, VmKind(OWN, Shape(1 + n, 1, 64)), "noisy", 64) for n in range(64))
        async with background(*jobs):
            await machines.hanging.wait()
            await run_job(pool, SMALL, "quiet")
            await holds(pool, 1)
            assert pool.warm() == {"base@1/1/128/64": 1}


async def test_a_base_that_is_no_longer_wished_for_is_given_up(machines):
    async with running(machines, budget=256) as pool:
        pool.keep({VmKind(OWN.for_tenant("t"), SMALL.shape): 1})
        await machines.hanging.wait()
        pool.keep({SMALL: 1})
        await holds(pool, 1)
        assert pool.images() == {IMAGE}


async def test_a_tenant_that_has_spent_its_allowance_gets_no_refill_and_others_do():
    ended = asyncio.Event()
    refills = Refills(1, ended.set)
    for tenant in ("noisy", "quiet"):
        refills.limit(tenant, True)
    noisy, quiet = (Refill(tenant, "kind", True, 10**6) for tenant in ("noisy", "quiet"))
    refills.start(noisy, asyncio.sleep(0.01))
    await ended.wait()
    assert (refills.may_start(noisy), refills.may_start(quiet)) == (False, True)
    refills.limit("noisy", False)
    assert refills.may_start(noisy)


PRIMED = VmKind(Image("code", 1, "digest", None, startup=Startup(prime=("python3",))), SMALL.shape)


async def priming_ends(pool):
    async with asyncio.timeout(30):
        while pool.priming:
            await asyncio.sleep(0)


@pytest.mark.parametrize(("priming", "jobs", "bases"), [(True, 1, 1), (True, 2, 2), (False, 2, 1)])
async def test_a_base_that_a_job_waited_for_is_made_again_and_primed_once_a_second_job_comes(
    machines, priming, jobs, bases
):
    async with running(machines, budget=0, priming=priming) as pool:
        for _ in range(jobs):
            await run_job(pool, PRIMED)
        await priming_ends(pool)
        assert (len(machines.made), machines.lacks_priming(*PRIMED)) == (bases, bases == 1)


async def test_a_base_that_cannot_be_primed_serves_on_and_is_not_tried_for_each_job(machines):
    tries = []

    async def fail(*_):
        tries.append(1)
        raise VmFault("it does not boot")

    machines.prime_base = fail
    async with running(machines, budget=0) as pool:
        for _ in range(4):
            assert await run_job(pool, PRIMED) == "restore"
            await priming_ends(pool)
    assert (len(tries), len(machines.made)) == (1, 1)


async def test_a_base_is_primed_only_once_a_cpu_is_idle(machines, monkeypatch):
    asked = asyncio.Event()
    monkeypatch.setattr(idle_cpus.IdleCpus, "has_spare", lambda _: asked.set())
    async with running(machines, budget=0) as pool:
        for _ in range(2):
            await run_job(pool, PRIMED)
        await asyncio.wait_for(asked.wait(), 30)
        await run_job(pool, PRIMED)
        assert (pool.priming, len(machines.made)) == (1, 1)
