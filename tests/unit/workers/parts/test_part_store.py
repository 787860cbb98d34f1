"""Parts as chunks: what is shared, what is fetched, and what a reader gets when the store misbehaves."""

import asyncio
import os
import random

import pytest

from sandfleet.errors import Forbidden, Unavailable
from sandfleet_store.chunks.cutting import LARGEST
from sandfleet_store.ledger.storage.parts import NewPart
from sandfleet_store.objects import open_store
from sandfleet_workers.parts import lazy_file, local_chunks
from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.parts.part import PartDamaged
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.vm import disk_space
from tests.support.parts import MIB, add, count_calls
from tests.support.snapshots import fake_ledger, part_store, record_of
from tests.support.stand_in import eventually

BASE = random.Random(0).randbytes(24 * MIB)
OWN = random.Random(1).randbytes(MIB)


class Fleet:
    def __init__(self, folder):
        self.folder, self.store, self.ledger = folder, open_store(f"file://{folder}/store"), fake_ledger()
        self._hosts = {}

    def host(self, name):
        if name not in self._hosts:
            self._hosts[name] = part_store(PartCache(self.folder / name), self.store, self.ledger.parts)
        return self._hosts[name]

    async def upload(self, content, tenant="a", host="writer", **options):
        pins = Pins((parts := self.host(host)).cache, tenant)
        part = await add(pins, self.folder / os.urandom(8).hex(), content, **options)
        await parts.upload(pins, "image", part)
        return part

    async def open(self, part, tenant="a", host="reader"):
        return await (parts := self.host(host)).open(Pins(parts.cache, tenant), "image", part)

    async def fetch(self, part, tenant="a", host="reader"):
        parts = self.host(host)
        return (await parts.fetch(Pins(parts.cache, tenant), "image", part)).read_bytes()

    def objects(self):
        return set((self.folder / "store").glob("parts/*"))

    def stored(self):
        return sum(path.stat().st_size for path in self.objects())

    def cached(self, host="reader"):
        return sum(path.stat().st_blocks * 512 for path in (self.folder / host).glob("*"))

    def pack_of(self, file, offset):
        chunk = file.chunks[file.chunks.overlapping(offset, offset + 1)[0]]
        [path] = (self.folder / "store").glob(f"parts/{chunk.pack.name}-*")
        return path, chunk


@pytest.fixture
async def fleet(tmp_path):
    yield (fleet := Fleet(tmp_path))
    await fleet.store.close()


async def read(file, offset, size):
    return await asyncio.wrap_future(await asyncio.to_thread(file.read, offset, size))


def damage(path):
    sound = path.read_bytes()
    path.write_bytes(sound[:200] + bytes(len(sound) - 200))
    return sound


async def test_a_file_that_differs_a_little_costs_a_little_in_the_store_and_on_a_worker(fleet):
    await read(await fleet.open(await fleet.upload(BASE)), 0, len(BASE))
    before, content = (fleet.stored(), fleet.cached()), BASE[: 8 * MIB] + OWN + BASE[8 * MIB :]
    assert await read(await fleet.open(await fleet.upload(content)), 0, len(content)) == content
    assert len(OWN) < fleet.stored() - before[0] < len(OWN) + 2 * LARGEST
    assert len(OWN) < fleet.cached() - before[1] < len(OWN) + 2 * LARGEST


async def test_two_tenants_that_store_the_same_bytes_share_nothing_but_stock(fleet):
    await fleet.upload(BASE[: 12 * MIB], shared=True)
    stock, files, new = fleet.objects(), {}, {}
    for tenant in "ab":
        before, cached = fleet.objects(), fleet.cached()
        files[tenant] = await fleet.open(await fleet.upload(BASE, tenant), tenant)
        await fleet.upload(b"small", tenant)
        assert await read(files[tenant], 12 * MIB, 12 * MIB) == BASE[12 * MIB :]
        assert fleet.cached() - cached >= 12 * MIB
        new[tenant] = sorted(path.stat().st_size for path in fleet.objects() - before)
    assert new["a"] == new["b"]
    assert 12 * MIB < sum(new["a"]) < 14 * MIB
    common = set(files["a"].chunks.packs) & set(files["b"].chunks.packs)
    assert common
    assert {pack.name for pack in common} <= {path.name.partition("-")[0] for path in stock}
    with pytest.raises(PartDamaged, match="no record"):
        await fleet.open(files["a"].part, "c")


async def test_workers_that_store_the_same_base_at_once_keep_one_copy(fleet):
    own = [random.Random(number + 2).randbytes(MIB) for number in range(3)]
    await asyncio.gather(*(fleet.upload(BASE + each, host=f"host{n}") for n, each in enumerate(own)))
    assert fleet.stored() < 1.6 * len(BASE)


async def test_a_few_chunks_are_stored_again_rather_than_keep_a_whole_pack(fleet):
    large = await fleet.open(await fleet.upload(BASE))
    chunk = next(
        chunk for number in range(20) if (chunk := large.chunks[number]).pack.slots > 8 and chunk.slot
    )
    small = await fleet.upload(BASE[chunk.offset : chunk.offset + chunk.size] + bytes(MIB))
    assert not set((await fleet.open(small)).chunks.packs) & set(large.chunks.packs)


async def test_any_range_reads_as_the_file_has_it_and_only_that_is_fetched(fleet):
    content = BASE[: 9 * MIB] + bytes(3 * MIB) + BASE[: 9 * MIB] + b"tail"
    file, rng = await fleet.open(part := await fleet.upload(content)), random.Random(0)
    assert fleet.cached() == 0
    assert await read(file, 5 * MIB, 10) == content[5 * MIB : 5 * MIB + 10]
    assert 0 < fleet.cached() <= LARGEST + 8192
    ranges = [(rng.randrange(len(content)), rng.choice([1, 4096, 2 * MIB])) for _ in range(40)]
    found = await asyncio.gather(*(read(file, *each) for each in ranges))
    assert found == [content[start : start + size].ljust(size, b"\0") for start, size in ranges]
    assert await fleet.fetch(part) == await fleet.fetch(part, host="other") == content


async def test_a_file_of_zeros_has_no_chunks_and_reads_back(fleet):
    part = await fleet.upload(zeros := bytes(2 * MIB))
    assert await read(await fleet.open(part), 0, len(zeros)) == await fleet.fetch(part) == zeros


async def test_a_stock_image_on_this_host_stands_in_for_its_chunks_while_it_is_sound(fleet):
    parts, content = fleet.host("reader"), BASE + OWN
    stock = await add(pins := Pins(parts.cache, ""), fleet.folder / "stock", BASE, shared=True)
    await parts.upload(pins, "image", stock)
    await parts.lend("image", stock, pins.path(stock.sha256))
    file, before = await fleet.open(await fleet.upload(content)), fleet.cached()
    assert await read(file, 0, len(content)) == content
    assert fleet.cached() - before < len(OWN) + 2 * LARGEST
    (fleet.folder / "stock").write_bytes(OWN)
    assert await read(file, 0, len(content)) == content


@pytest.mark.parametrize("error", [Unavailable, Forbidden])
async def test_a_read_waits_while_the_store_is_away(fleet, monkeypatch, error):
    file, refused = await fleet.open(await fleet.upload(BASE)), []

    async def refuse(*arguments):
        refused.append(arguments)
        raise error("no store")

    async def tried_again():
        return len(refused) > 2

    with monkeypatch.context() as patch:
        patch.setattr(fleet.store, "read_range", refuse)
        reading = asyncio.create_task(read(file, MIB, 10))
        await eventually(tried_again)
        assert not reading.done()
    assert await reading == BASE[MIB : MIB + 10]


async def test_a_chunk_that_is_damaged_on_this_host_or_on_its_way_is_fetched_again(fleet, monkeypatch):
    file, read_range, spoilt = await fleet.open(await fleet.upload(BASE)), fleet.store.read_range, []
    for _ in range(2):  # the second time it is known to be sound
        assert await read(file, 0, 10) == BASE[:10]

    async def spoil_once(*arguments):
        data = await read_range(*arguments)
        spoilt.append(arguments)
        return data[::-1] if len(spoilt) == 1 else data

    monkeypatch.setattr(fleet.store, "read_range", spoil_once)
    [path] = (fleet.folder / "reader").iterdir()
    path.write_bytes(OWN)
    os.utime(path, (0, 0))
    assert await read(file, 0, 10) == BASE[:10]
    assert len(spoilt) > 1


@pytest.mark.parametrize("harm", [damage, os.unlink, lambda path: os.truncate(path, 10)])
async def test_a_chunk_that_is_damaged_in_the_store_is_named_and_the_next_upload_mends_it(fleet, harm):
    file = await fleet.open(part := await fleet.upload(BASE))
    path, chunk = fleet.pack_of(file, 0)
    harm(path)
    for attempt in (read(file, 0, 10), fleet.fetch(part)):
        with pytest.raises(PartDamaged, match=f"image .part {part.sha256}.*chunk {chunk.digest.hex()}"):
            await attempt
    assert await read(file, 20 * MIB, 10) == BASE[20 * MIB : 20 * MIB + 10]
    assert await fleet.fetch(await fleet.upload(BASE + OWN)) == BASE + OWN
    assert await read(file, 0, 10) == BASE[:10]


async def test_reads_go_on_when_the_disk_is_full_or_the_cache_is_emptied(fleet, monkeypatch):
    file = await fleet.open(await fleet.upload(BASE))
    assert await read(file, 0, 8 * MIB) == BASE[: 8 * MIB]
    monkeypatch.setattr(disk_space, "free_space", lambda _: (0, MIB))
    assert await read(file, 0, len(BASE)) == BASE
    assert fleet.cached() == 0


async def test_another_worker_first_fetches_what_earlier_runs_read_and_later_the_rest(fleet, monkeypatch):
    first = await fleet.open(part := await fleet.upload(BASE), host="first")
    with first.in_use():
        for offset in (20 * MIB, 3 * MIB):
            await read(first, offset, 1)
    order = await eventually(lambda: fleet.ledger.parts.read_order(first.name))
    assert [first.chunks[number].offset // (4 * MIB) for number in order] == [4, 0]

    async def has(size):
        return fleet.cached() >= size

    with (file := await fleet.open(part)).in_use():
        await eventually(lambda: has(sum(file.chunks[number].size for number in order)))
        assert fleet.cached() < 3 * MIB
    monkeypatch.setattr(lazy_file, "FILL_AFTER", 0)
    with file.in_use():
        await eventually(lambda: has(len(BASE)))
    requests = count_calls(monkeypatch, fleet.store, "read_range")
    assert (await read(file, 0, len(BASE)), requests) == (BASE, [])


async def test_a_restarted_worker_keeps_its_chunks(fleet, monkeypatch):
    await read(await fleet.open(part := await fleet.upload(BASE)), 0, len(BASE))
    parts = part_store(PartCache(fleet.folder / "reader"), fleet.store, fleet.ledger.parts)
    await parts.cache.sweep()
    requests = count_calls(monkeypatch, fleet.store, "read_range")
    file = await parts.open(Pins(parts.cache, "a"), "image", part)
    assert (await read(file, 0, len(BASE)), requests) == (BASE, [])


async def test_an_upload_whose_packs_are_collected_meanwhile_stores_them_again(fleet, monkeypatch):
    begin, collected = fleet.ledger.parts.begin, []

    async def collect_before_the_list(name):
        if len(name) == 64 and not collected:
            collected.append(await fleet.ledger.snapshots.collect(0, 0))
        return await begin(name)

    monkeypatch.setattr(fleet.ledger.parts, "begin", collect_before_the_list)
    part = await fleet.upload(BASE)
    for garbage in await fleet.ledger.uploads.collect(0, 0):
        await fleet.store.delete(garbage)
    assert (len(collected), await fleet.fetch(part)) == (1, BASE)


@pytest.mark.parametrize("harmed", ["pack", "list", "whole part"])
async def test_storing_the_very_same_file_again_mends_it(fleet, harmed):
    await fleet.upload(BASE[: 6 * MIB])  # so that the damaged pack cannot be made again from this file alone
    part = await fleet.upload(content := OWN if harmed == "whole part" else BASE[MIB : 6 * MIB] + OWN)
    if harmed == "pack":
        path, _ = fleet.pack_of(await fleet.open(part, host="other"), 2 * MIB)
    else:
        path = fleet.folder / "store" / (await record_of(fleet.ledger.parts, part, tenant="a")).object
    damage(path)
    with pytest.raises(PartDamaged):
        await fleet.fetch(part)
    await fleet.upload(content)
    assert await fleet.fetch(part) == content


async def test_a_damaged_drive_can_still_be_listed_and_is_opened_anew(fleet):
    pins = Pins((parts := fleet.host("reader")).cache, "a")
    file = await parts.open(pins, "image", part := await fleet.upload(BASE))
    damage(fleet.pack_of(file, 0)[0])
    with pytest.raises(PartDamaged):
        await read(file, 0, 10)
    assert await parts.upload(pins, "image", part) == file.name
    assert not await pins.is_unchanged(part.sha256)


async def test_a_drive_in_use_keeps_its_packs_though_a_mended_list_needs_others(fleet, monkeypatch):
    file = await fleet.open(await fleet.upload(BASE))
    kept = count_calls(monkeypatch, fleet.ledger.parts, "keep")

    async def renewed():
        return kept

    with file.in_use():
        await eventually(renewed)
    assert set(kept[0][0]) == {file.name, *(pack.name for pack in file.chunks.packs)}


async def test_another_tenants_part_from_the_first_release_does_not_stand_in_for_ones_own(fleet):
    part, catalog = await fleet.upload(BASE), fleet.ledger.parts
    await catalog.complete(NewPart(part.sha256, "b"), await catalog.begin(part.sha256), 1)
    assert await read(await fleet.open(part), 0, 10) == BASE[:10]


async def test_a_part_of_which_only_a_limit_is_known_comes_with_its_own_size(fleet):
    part = await fleet.upload(content := BASE[: 2 * MIB])
    assert await fleet.fetch(part.model_copy(update={"size": 16 * MIB})) == content


async def test_a_new_file_in_the_cache_is_not_taken_for_the_one_that_was_verified(fleet, monkeypatch):
    """A file system reuses inodes, and its clock is coarse."""
    monkeypatch.setattr(local_chunks, "stamp_of", lambda _: (1, 1, 1, 1))
    file, cache = await fleet.open(await fleet.upload(BASE)), fleet.host("reader").cache
    for _ in range(2):
        await read(file, 0, 10)
    cache.evict(*cache.idle())
    await read(file, file.chunks[2].offset, 10)
    assert await read(file, 0, 10) == BASE[:10]
