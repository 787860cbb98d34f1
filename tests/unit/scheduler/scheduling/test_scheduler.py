"""The scheduler reads only what has changed, and still places what it should."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from sandfleet.models.fleet import TenantRules
from sandfleet_scheduler.scheduling.scheduler import Scheduler, tick_for
from sandfleet_store.ledger.scheduling import mirror
from sandfleet_store.runtime.settings import Settings
from tests.support.ledger import HOUR, fall_silent, join, submit


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still, so that no test is saved by the periodic reading of everything."""
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(mirror, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def place(ledger):
    scheduler = Scheduler(SimpleNamespace(settings=Settings(), ledger=ledger, sender=AsyncMock()))

    async def place():
        placed = []
        for _ in range(100):
            if (step := await scheduler.place()) is None:
                return [(each.job, each.worker) for each in placed]
            placed += step
        pytest.fail("the scheduler goes round in circles")

    return place


async def test_a_worker_whose_lease_has_run_out_unseen_is_passed_over(ledger, redis, place):
    await join(ledger, "idle")
    await join(ledger, "other")
    assert await place() == []
    fall_silent(redis, "idle")
    job = await submit(ledger)
    assert await place() == [(job, "other")]


async def test_a_raised_quota_is_seen_in_a_second(ledger, place, clock):
    await join(ledger, "host")
    await ledger.tenants.put("default", TenantRules(max_cpus=1))
    first, second = await submit(ledger), await submit(ledger)
    assert await place() == [(first, "host")]
    await ledger.tenants.put("default", TenantRules(max_cpus=2))
    clock.now += 1
    assert await place() == [(second, "host")]


async def test_all_is_read_again_after_redis_has_lost_writes(ledger, redis, place):
    for _ in range(5):
        await join(ledger, "gone")
    assert await place() == []
    redis.flushall()
    await ledger.open()
    await join(ledger, "host")
    job = await submit(ledger)
    assert await place() == [(job, "host")]


async def test_marks_are_bounded_and_a_scheduler_that_missed_some_reads_all(ledger, redis, place):
    await join(ledger, "host")
    assert await place() == []
    job = await submit(ledger)
    redis.zadd("sf:marks", dict.fromkeys((f"worker:{n}" for n in range(10_000)), redis.incr("sf:stamp")))
    await ledger.uploads.collect(HOUR, HOUR)
    assert redis.zcard("sf:marks") == 10_000
    assert await place() == [(job, "host")]


@pytest.mark.parametrize(
    ("scale", "lease", "tick"),
    [(1, 20, 0.25), (0.1, 2, 0.25), (1, 600, 0.25), (15, 20, 0.25), (15, 300, 3.75), (60, 180, 2.25)],
)
def test_upkeep_slows_down_on_a_slow_host_as_far_as_its_lease_allows(scale, lease, tick):
    assert tick_for(Settings(deadline_scale=scale, lease=lease)) == tick
