"""Turns, on a clock that only the calls' own work and the loop's sleeping move."""

import asyncio
import selectors
from functools import partial
from types import SimpleNamespace

import pytest

from sandfleet_scheduler.api.middleware import turns
from sandfleet_scheduler.api.middleware.client_connections import RequestPacer
from sandfleet_scheduler.api.middleware.turns import TimeAccount, Turn, Turns


class Simulation(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = self.cpu = 0.0
        selector = selectors.SelectSelector()
        selector.select = self._sleep
        super().__init__(selector)

    def _sleep(self, seconds):
        self.now += seconds + 1e-6
        return []

    def time(self):
        return self.now

    async def call(self, account, *costs, waits=0.001, urgent=False):
        """Returns when its first turn began."""
        turn = Turn(account, urgent=urgent)

        async def work():
            began = None
            for cost in costs:
                await turn.take()
                began = began or self.now
                await asyncio.sleep(waits)
                self.now, self.cpu = self.now + cost, self.cpu + cost
            return began

        try:
            return await turn.measure(work())
        finally:
            turn.end()

    def flood(self, account, count, *costs, **options):
        return asyncio.gather(*(self.call(account, *costs, **options) for _ in range(count)))


@pytest.fixture
def simulate(monkeypatch):
    def run(scenario):
        loop, shared = Simulation(), Turns()
        monkeypatch.setattr(turns, "time", SimpleNamespace(monotonic=loop.time))
        try:
            return loop.run_until_complete(scenario(loop, TimeAccount(shared), TimeAccount(shared)))
        finally:
            loop.close()

    return run


def test_a_tenant_that_is_alone_has_all_the_time(simulate):
    async def scenario(loop, alone, _):
        await loop.flood(alone, 500, 0.01)
        return loop.cpu / loop.now

    assert simulate(scenario) > 0.95


@pytest.mark.parametrize("costs", [[0.02], [0.02] * 10], ids=["many calls", "long calls"])
def test_costly_calls_get_a_third_of_the_time_and_delay_another_tenant_by_a_few_steps(simulate, costs):
    async def scenario(loop, noisy, quiet):
        await loop.call(quiet, 0)
        flood, delays = loop.flood(noisy, 500 // len(costs), *costs), []
        await asyncio.sleep(0.5)
        while not flood.done():
            due = loop.now + 0.013
            await asyncio.sleep(0.013)
            await loop.call(quiet, 0)
            delays.append(loop.now - due)
        return max(delays), loop.cpu / loop.now

    longest, busy = simulate(scenario)
    assert longest < 0.07
    assert 0.22 < busy < 0.28


def test_a_tenant_that_arrives_finds_few_calls_ahead_of_it(simulate):
    async def scenario(loop, noisy, quiet):
        flood = loop.flood(noisy, 500, 0.02)
        await asyncio.sleep(2)
        await loop.call(quiet, 0)
        served = loop.now
        await flood
        return served - 2

    assert simulate(scenario) < 0.2


def test_two_busy_tenants_get_the_same_time_whatever_their_calls_cost(simulate):
    async def scenario(loop, one, other):
        floods = await asyncio.gather(loop.flood(one, 100, 0.05), loop.flood(other, 5000, 0.001))
        return max(floods[0]) / max(floods[1])

    assert simulate(scenario) == pytest.approx(1, abs=0.15)


def test_calls_that_wait_long_keep_no_other_from_starting(simulate):
    async def scenario(loop, tenant, _):
        return max(await loop.flood(tenant, 100, 0, waits=600))

    assert 0.1 < simulate(scenario) < 1


def test_an_urgent_call_goes_first_and_a_cancelled_one_is_passed_over(simulate):
    async def scenario(loop, tenant, _):
        first, cancelled, last = (loop.flood(tenant, 200, 0.01) for _ in range(3))
        await asyncio.sleep(0)
        cancelled.cancel()
        urgent = await loop.call(tenant, 0, urgent=True)
        assert urgent < max(await first) < max(await last)
        await asyncio.gather(cancelled, return_exceptions=True)
        return loop.cpu

    assert simulate(scenario) == pytest.approx(4)


async def test_a_burst_of_one_tenants_requests_starts_a_few_at_a_time_and_anothers_at_once():
    arrivals, started = RequestPacer(), []
    for tenant, number in [*(("noisy", number) for number in range(100)), ("quiet", 0)]:
        if arrivals.may_start(tenant):
            started.append((tenant, number))
        else:
            arrivals.defer(tenant, partial(started.append, (tenant, number)))
    assert started.pop() == ("quiet", 0)
    for count in range(4, 100, 4):
        assert started == [("noisy", number) for number in range(count)]
        await asyncio.sleep(0)
    assert len(started) == 100
