"""What snapshots, versions and cached steps cost, with packs that several of them need."""

import random

import pytest

from sandfleet_scheduler.scheduling.recount import recount
from sandfleet_store.chunks.cutting import BLOCK
from sandfleet_store.ledger.storage.costs import CostReader
from sandfleet_store.ledger.storage.parts import NewPart
from sandfleet_store.ledger.storage.templates import StepLayer
from tests.support.storage_fleet import storage_fleet  # noqa: F401

BASE, OWN = (random.Random(seed).randbytes(60 * BLOCK) for seed in range(2))


def in_store(fleet):
    return sum(path.stat().st_size for path in (fleet.folder / "store").glob("parts/*"))


async def counted(fleet):
    return (await fleet.ledger.accounts.space("a")).stored


async def nothing():
    pass


async def test_a_snapshots_size_has_each_pack_once_and_nothing_of_its_template(fleet):
    version = await fleet.version("a", BASE)
    before, saved = in_store(fleet), await fleet.snapshot("a", version, OWN, b"memory")
    child = await fleet.snapshot("a", version, OWN, OWN + BASE)
    first, second = [(await fleet.ledger.snapshots.find(each.id)).size for each in (saved, child)]
    assert len(OWN) < first < second < in_store(fleet) - before < 1.5 * len(OWN)


async def test_packs_that_steps_and_snapshots_share_count_once_until_the_last_has_gone(fleet, redis):
    for step in ("one", "two"):
        await fleet.cache_step("a", "first", step, BASE + step.encode())
    await fleet.cache_step("a", "first", "same layer", BASE + b"two")
    assert len(BASE) < await counted(fleet) == in_store(fleet) < 1.5 * len(BASE)
    version = await fleet.version("a", BASE + b"two")
    await recount(fleet.backends)
    assert await counted(fleet) == in_store(fleet)
    assert (await fleet.cost(version)).exclusive_bytes == 0
    redis.delete("sf:step:a:one")  # it expires before its layer
    assert (await fleet.prune("a")).steps == 2
    await fleet.collect()
    assert await counted(fleet) == in_store(fleet) == (await fleet.cost(version)).exclusive_bytes
    await fleet.remove(version)
    await fleet.collect()
    assert await counted(fleet) == in_store(fleet) == 0


async def test_whole_files_of_the_first_release_have_their_costs(bench, ledger):
    box, token = await bench.sandbox()
    first = await bench.publish(box, token, "both", "first", "first too")
    await ledger.snapshots.keep(first, 3600)
    second = await bench.publish(box, token, "both", "second")
    reader = CostReader(ledger.connection, nothing)
    assert [await reader.of(each) for each in (first, second, "gone")] == [(200, 100), (100, 100), (0, 0)]


async def store_large(ledger, count, **options):
    """Parts that have 1,200 packs of 10 bytes in common, and one byte each of their own."""
    packs, parts = [f"{n:032x}" for n in range(1200)], [f"{n:064x}" for n in range(count)]
    with ledger.connection.redis() as redis:
        for pack in packs:
            await redis.hset(f"sf:part:{pack}", mapping={"object": pack, "size": 10, "users": 0, "lists": 0})
    for name in parts:
        assert await ledger.parts.complete(NewPart(name, "default", packs=packs, **options), name, 1)
    return parts


async def test_a_listing_reads_each_pack_once_in_short_steps_and_takes_turns(bench, ledger, monkeypatch):
    (box, token), ids, steps, run = await bench.sandbox(), [], [], ledger.connection.run
    for part in await store_large(ledger, 2):
        ids.append(ledger.snapshots.new_id())
        await ledger.snapshots.publish(box, token, ids[-1], part, [part])

    async def take_turn():
        steps.append("turn")

    monkeypatch.setattr(
        ledger.connection, "run", lambda *a, names: steps.append(len(names)) or run(*a, names=names)
    )
    reader = CostReader(ledger.connection, take_turn)
    assert [await reader.of(each) for each in ids] == [(1, 12000)] * 2
    assert (steps[::2], steps[1::2]) == (["turn"] * 5, [1, 500, 500, 200, 1])


@pytest.mark.full
async def test_pruning_large_layers_takes_several_steps(ledger):
    for name in await store_large(ledger, 4, cached=True):
        await ledger.templates.keep_step("default", name, StepLayer(name), 3600)
    assert (await ledger.accounts.space("default")).stored == 12004
    now = await ledger.connection.now()
    assert [removed async for removed, _ in ledger.removal.prune("default", "layers", now)] == [3, 1]
    assert (await ledger.accounts.space("default")).stored == 0
