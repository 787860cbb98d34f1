"""Jobs go to the workers that have their chunks."""

import asyncio
import random
from collections import Counter

import pytest

from sandfleet_scheduler.scheduling.placement import place
from sandfleet_store.chunks.cutting import BLOCK
from sandfleet_store.ledger.scheduling.sketch import decode_sketch, encode_sketch, matches
from sandfleet_store.ledger.scheduling.view import Lane, LaneHead, LaneKey, ResourceVector, Share, View
from sandfleet_workers.host.cache_reporter import CacheReporter
from sandfleet_workers.parts.pins import Pins
from tests.support.ledger import join
from tests.support.ledger_fake import fake_server  # noqa: F401
from tests.support.ledger_fixtures import redis  # noqa: F401
from tests.support.parts import count_calls
from tests.support.storage_fleet import HOSTS, storage_fleet  # noqa: F401
from tests.unit.scheduler.scheduling.test_placement import KIND, host

RNG = random.Random(0)
BASE, OTHER = RNG.randbytes(120 * BLOCK), RNG.randbytes(120 * BLOCK)
NAMES = [RNG.randbytes(16).hex() for _ in range(33)]
SAMPLE = "".join(name[:6] for name in NAMES)  # a part, and 32 of its packs
HAS_ALL, HAS_SOME = (decode_sketch(encode_sketch(names)) for names in (NAMES[1:], NAMES[1:6]))


def placed(hosts, count=1, *, avoid=None, prefer=None, **sketches):
    heads = [LaneHead(f"job_{seq}", seq, 0, avoid, prefer, SAMPLE) for seq in range(count)]
    lane = Lane(LaneKey(50, "a", "base@1", 1, 128, 64), count, heads)
    return Counter(each.worker for each in place(View(hosts, [lane], {"a": Share()}, sketches=sketches), 10))


@pytest.mark.parametrize("sketch", [HAS_ALL, HAS_SOME], ids=["all", "what jobs have read"])
@pytest.mark.parametrize(("busy", "chosen"), [(0, "y"), (3, "y"), (5, "x"), (8, "x")])
def test_chunks_outweigh_up_to_half_a_workers_load(sketch, busy, chosen):
    assert placed([host("x", 8), host("y", 8, used=ResourceVector(busy, busy))], y=sketch) == {chosen: 1}


def test_more_chunks_win():
    assert placed([host(name, 8) for name in "xyz"], x=HAS_SOME, z=HAS_ALL) == {"z": 1}


def test_a_batch_spreads_and_fills_the_fleet():
    hosts = [host(name, 8) for name in "xyz"]
    assert placed(hosts, 13, z=HAS_ALL) == {"x": 3, "y": 3, "z": 7}
    assert placed(hosts, 30, z=HAS_ALL) == {"x": 8, "y": 8, "z": 8}


def test_every_other_preference_comes_first():
    for more in ({"warm": {KIND: 1}}, {"bases": frozenset({KIND})}):
        assert placed([host("y", 8), host("x", 8, **more)], y=HAS_ALL) == {"x": 1}
    for more in ({"avoid": "y"}, {"prefer": "x"}):
        assert placed([host("y", 8), host("x", 8)], y=HAS_ALL, **more) == {"x": 1}


def test_the_sketch_of_a_huge_cache_is_small_and_has_only_what_is_there():
    rng = random.Random(1)
    others = [rng.randbytes(3).hex() for _ in range(100_000)]
    assert len(text := encode_sketch(others)) < 22_000
    assert matches(SAMPLE, decode_sketch(text)) <= 1
    assert matches(SAMPLE, decode_sketch(encode_sketch(others + NAMES[1:]))) == 32


def reporter(fleet, name):
    return CacheReporter(fleet.hosts[name], fleet.ledger.workers, name, lambda: fleet.leases[name])


async def read_lazily(fleet, name, saved):
    [part], parts = saved.files, fleet.hosts[name]
    with Pins(parts.cache, saved.tenant) as pins:
        file = await parts.open(pins, "image", part)
        await asyncio.wrap_future(await asyncio.to_thread(file.read, 0, part.size))


async def chosen_for(fleet, saved):
    """Of idle workers that are equal, placement takes `first`."""
    for name in HOSTS[1:]:
        await reporter(fleet, name).report()
    job = await fleet.submit(saved.tenant, saved)
    await fleet.ledger.connection.call("HDEL", f"sf:job:{job}", "prefer")
    view = await fleet.ledger.backlog.mirror(32).view()
    return next(choice.worker for choice in place(view, 10) if choice.job == job)


@pytest.mark.parametrize(("tenant", "chosen"), [("a", "third"), ("b", "first")])
async def test_a_sibling_image_attracts_only_its_own_tenants_jobs(fleet, tenant, chosen):
    await read_lazily(fleet, "second", await fleet.version("a", OTHER))
    await read_lazily(fleet, "third", await fleet.version("a", BASE + b"one"))
    assert await chosen_for(fleet, await fleet.version(tenant, BASE + b"another")) == chosen


async def test_a_snapshots_memory_that_is_whole_on_a_worker_attracts_its_jobs(fleet):
    saved, parts = await fleet.snapshot("a", b"stock", b"disk", BASE), fleet.hosts["third"]
    with Pins(parts.cache, "a") as pins:
        await parts.fetch(pins, "memory", max(saved.files, key=lambda part: part.size))
    assert await chosen_for(fleet, saved) == "third"


async def test_a_workers_stock_image_attracts_what_was_built_on_it(fleet):
    stock, parts = await fleet.store_stock("first", BASE), fleet.hosts["third"]
    await parts.lend("image", stock, await parts.fetch(Pins(parts.cache, ""), "image", stock))
    assert await chosen_for(fleet, await fleet.version("b", BASE + b"own")) == "third"


async def test_a_sketch_moves_only_when_it_has_changed_and_goes_with_the_lease(fleet, redis, monkeypatch):  # noqa: F811
    reporting, mirror = reporter(fleet, "third"), fleet.ledger.backlog.mirror(32)
    saved, reads = await fleet.version("a", BASE), count_calls(monkeypatch, fleet.ledger.connection, "call")

    async def moves():
        sent = await reporting.report()
        await fleet.ledger.workers.renew("third", fleet.leases["third"])
        reads.clear()
        mirror.invalidate()
        assert "third" in (await mirror.view()).sketches
        return bool(sent), bool(reads)

    assert [await moves(), await moves()] == [(True, True), (False, False)]
    await read_lazily(fleet, "third", saved)
    assert [await moves(), await moves()] == [(True, True), (False, False)]
    await fleet.ledger.workers.resign("third", fleet.leases["third"])
    assert ((await mirror.view()).sketches, redis.keys("sf:sketch:*")) == ({}, [])
    fleet.leases["third"] = await join(fleet.ledger, "third")
    assert await moves() == (True, True)


async def test_many_changed_sketches_are_read_a_few_at_a_time(fleet):
    for name in map(str, range(20)):
        await fleet.ledger.workers.report_cache(name, await join(fleet.ledger, name), encode_sketch(NAMES))
    mirror = fleet.ledger.backlog.mirror(32)
    assert [len((await mirror.view()).sketches) for _ in range(2)] == [16, 20]
