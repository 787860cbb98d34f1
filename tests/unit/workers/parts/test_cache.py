import asyncio
import os
import random

from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.vm import disk_space
from sandfleet_workers.vm.formats import sparse
from tests.support.parts import MIB, add, count_calls


async def test_the_least_recently_used_part_goes_first_and_a_pinned_one_never(tmp_path):
    parts = PartCache(tmp_path / "parts")
    parts.limit(MIB + MIB // 2)
    users, names = [Pins(parts, "t") for _ in range(4)], []
    for number, pins in enumerate(users):
        names.append((await add(pins, tmp_path / str(number), random.Random(number).randbytes(MIB))).sha256)
        if number == 2:
            users[2].release()
            users[1].release()
    await parts.settle()
    assert {path.name.partition(".")[0] for path in parts.folder.iterdir()} == set(names) - {names[2]}
    parts.limit(0)
    await parts.settle()
    assert {path.name.partition(".")[0] for path in parts.folder.iterdir()} == {names[0], names[3]}


async def cached(parts, folder, tenant, count):
    """The names of so many idle parts of 1 MiB."""
    pins = Pins(parts, tenant)
    contents = (random.Random(f"{tenant}{number}").randbytes(MIB) for number in range(count))
    names = [(await add(pins, folder / f"{tenant}{n}", each)).sha256 for n, each in enumerate(contents)]
    pins.release()
    return set(names)


async def test_a_tenant_that_floods_the_cache_evicts_only_its_own_parts(tmp_path):
    parts = PartCache(tmp_path / "parts")
    parts.limit(6 * MIB + MIB // 2)
    quiet = await cached(parts, tmp_path, "quiet", 3)
    noisy = await cached(parts, tmp_path, "noisy", 10)
    left = {file.key.name for file in parts.idle()}
    assert (quiet <= left, len(noisy & left)) == (True, 3)


async def test_what_the_fleet_has_dropped_goes_with_what_was_derived_from_it_unless_pinned(tmp_path):
    parts = PartCache(tmp_path / "parts")
    idle, busy = Pins(parts, "t"), Pins(parts, "t")
    kept, dropped = [await add(idle, tmp_path / name, name.encode()) for name in ("kept", "dropped")]
    pinned = await add(busy, tmp_path / "pinned", b"pinned")
    for name, made_of in (("memory-kept", [kept]), ("memory-dropped", [kept, dropped])):
        async with parts.draft() as draft:
            draft.touch()
            await idle.put(name, draft, made_of=made_of)
    idle.release()
    parts.reconcile([*parts.idle(), parts.get(busy.key(pinned.sha256))], {idle.key(kept.sha256)})
    await parts.settle()
    assert {path.name.partition(".")[0] for path in parts.folder.iterdir()} == {
        kept.sha256,
        "memory-kept",
        pinned.sha256,
    }


async def test_caches_yield_in_order_and_only_as_far_as_the_disk_needs(tmp_path, monkeypatch):
    parts, packages, last_resorts = PartCache(tmp_path / "parts"), tmp_path / "packages", []

    def free_space(_):
        used = sum(path.stat().st_size for folder in (parts.folder, packages) for path in folder.iterdir())
        return 1006 * MIB - used, 1000 * MIB

    async def last_resort(size):
        last_resorts.append(size)

    async def left_after(size):
        await parts.space.make_room(size * MIB)
        return len(list(parts.folder.iterdir())), sorted(path.name for path in packages.iterdir())

    await cached(parts, tmp_path, "t", 2)
    await add(Pins(parts, "t"), tmp_path / "pinned", random.Random(0).randbytes(MIB))
    packages.mkdir()
    for age, name in enumerate(("new", "old", "draft-1")):
        (packages / name).write_bytes(random.Random(0).randbytes(MIB))
        os.utime(packages / name, (0, 100 - age))
    parts.space.add(disk_space.OldestFirst(packages).shrink)
    parts.space.add(last_resort, last_resort=True)
    monkeypatch.setattr(disk_space, "free_space", free_space)
    assert await left_after(1) == (2, ["draft-1", "new", "old"])
    assert await left_after(3) == (1, ["draft-1", "new"])
    assert (await left_after(100), last_resorts) == ((1, ["draft-1"]), [])
    (packages / "in-use").write_bytes(b"an index")
    assert await left_after(1000) == (1, ["draft-1", "in-use"])
    assert last_resorts


async def test_a_shared_file_is_hashed_once(tmp_path, monkeypatch):
    parts, hashed = PartCache(tmp_path / "parts"), count_calls(monkeypatch, sparse, "digest")
    (tmp_path / "image").write_bytes(b"image")
    added = await asyncio.gather(*(Pins(parts, "t").add(tmp_path / "image", shared=True) for _ in range(3)))
    assert len(set(added)) == len(hashed) == 1


async def test_a_tenant_never_finds_anothers_file(tmp_path):
    parts = PartCache(tmp_path / "parts")
    part = await add(Pins(parts, "a.b"), tmp_path / "file", b"the same")
    for cache in (parts, PartCache(parts.folder)):
        assert [await Pins(cache, tenant).find(part.sha256) for tenant in ("a", "b", "a.b")] == [
            False,
            False,
            True,
        ]
