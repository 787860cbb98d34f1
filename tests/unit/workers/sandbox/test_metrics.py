import asyncio
from types import SimpleNamespace

import pytest

from sandfleet.errors import InvalidRequest
from sandfleet_store.runtime.aio import background
from sandfleet_workers.guest import GuestError
from sandfleet_workers.guest.facts import GuestCounters
from sandfleet_workers.masking import Masks
from sandfleet_workers.sandbox import metrics

SIZES = dict.fromkeys(("memory_total", "memory_used", "memory_cached", "disk_total", "disk_used"), 1)


class Counting:
    """A guest that is idle for a quarter of the time."""

    def __init__(self):
        self.readings, self.refusal = 0, None

    async def counters(self):
        if self.refusal:
            raise GuestError(self.refusal)
        self.readings += 1
        return GuestCounters(ticks=4 * self.readings, idle_ticks=self.readings, **SIZES)


@pytest.fixture
def guest(monkeypatch):
    monkeypatch.setattr(metrics, "_FIRST_INTERVAL", 0)
    return Counting()


def sampler_of(guest):
    return metrics.MetricsSampler(SimpleNamespace(guest=guest, is_open=True, masks=Masks()))


async def turns():
    for _ in range(50):
        await asyncio.sleep(0)


async def test_the_guest_is_read_only_while_somebody_asks_and_few_samples_are_kept(guest, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    for name, value in {"_EVERY": 0, "_KEPT": 3, "time": clock}.items():
        monkeypatch.setattr(metrics, name, value)
    sampler = sampler_of(guest)
    async with background(sampler.run()):
        await turns()
        assert guest.readings == 0
        assert (await sampler.read()).samples[0].cpu_percent == 75
        await turns()
        assert len((await sampler.read()).samples) == 3
        clock.monotonic = lambda: 1000
        await turns()
        readings = guest.readings
        await turns()
        assert guest.readings == readings
        await sampler.read()
        assert guest.readings > readings


async def test_a_guest_that_cannot_measure_says_why(guest):
    guest.refusal, sampler = "its agent is too old", sampler_of(guest)
    async with background(sampler.run()):
        with pytest.raises(InvalidRequest, match="too old"):
            await sampler.read()


async def test_a_reading_that_the_guest_never_answers_does_not_end_the_sampling(guest, monkeypatch):
    async def never():
        del guest.counters
        await asyncio.Future()

    for name, value in {"_EVERY": 0, "_ANSWER_WITHIN": 0.01}.items():
        monkeypatch.setattr(metrics, name, value)
    guest.counters, sampler = never, sampler_of(guest)
    async with background(sampler.run()), asyncio.timeout(5):
        while not (await sampler.read()).samples:
            await turns()
