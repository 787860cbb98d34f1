"""What a worker's chunk cache reports."""

import asyncio
import os

import pytest
from prometheus_client import generate_latest

from sandfleet.errors import Unavailable
from sandfleet_workers.parts.part import PartDamaged
from tests.support.otlp import samples
from tests.support.parts import MIB
from tests.support.stand_in import eventually
from tests.unit.workers.parts.test_part_store import BASE, fleet, read  # noqa: F401

# ruff: noqa: F811

CONTENT = BASE[: 6 * MIB]


def reported(fleet, *names):
    found = samples(generate_latest(fleet.host("reader").cache.metrics.registry).decode())
    return [found[f"chunk_cache_{name}"] for name in names]


async def test_a_first_read_misses_and_stalls_and_the_next_hits(fleet):
    file = await fleet.open(part := await fleet.upload(CONTENT))
    for _ in range(3):
        await read(file, 0, 10)
    names = "hits_total", "misses_total", "stall_seconds_count", "fetched_bytes_total"
    assert reported(fleet, *names) == [2, 1, 1, file.chunks[0].size]
    assert await fleet.fetch(part) == CONTENT
    assert reported(fleet, *names) == [3, len(file.chunks), 1, len(CONTENT)]
    assert reported(fleet, "bytes")[0] >= fleet.cached() >= len(CONTENT)


async def test_a_read_that_waits_for_the_store_shows_while_it_waits(fleet, monkeypatch):
    file = await fleet.open(await fleet.upload(CONTENT))

    async def refuse(*_):
        raise Unavailable("no store")

    async def shows():
        return reported(fleet, "oldest_stall_seconds")[0] > 0

    with monkeypatch.context() as patch:
        patch.setattr(fleet.store, "read_range", refuse)
        reading = asyncio.create_task(read(file, 0, 10))
        await eventually(shows)
    await reading
    assert reported(fleet, "oldest_stall_seconds", "stall_seconds_count", "damaged_total") == [0, 1, 0]


async def test_a_missing_pack_and_a_missing_list_count_as_damage(fleet):
    file = await fleet.open(part := await fleet.upload(CONTENT))
    for path in fleet.objects():
        os.unlink(path)
    with pytest.raises(PartDamaged):
        await read(file, 0, 10)
    assert reported(fleet, "damaged_total") == [1]
    with pytest.raises(PartDamaged):
        await fleet.open(part)
    assert reported(fleet, "damaged_total") == [2]
