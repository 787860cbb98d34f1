import asyncio
import hmac
import json
import os
import random

import pytest
import zstandard
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sandfleet.errors import Unavailable
from sandfleet_store.objects import open_store
from sandfleet_store.secrets.keys import Keyring
from sandfleet_templates.models import Startup
from sandfleet_workers.snapshots import codec
from sandfleet_workers.snapshots.errors import SnapshotDamaged, SnapshotIncompatible
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.snapshots.manifest import SnapshotManifest
from sandfleet_workers.snapshots.part_cache import PartCache, Pins
from sandfleet_workers.snapshots.store import SnapshotStore
from sandfleet_workers.vm import disk_space
from sandfleet_workers.vm.formats import sparse
from tests.support.snapshots import Catalog, keyring

MIB = 1 << 20
KEYS = Keyring((bytes(32),))
# As the first release wrote it. Never change this.
FORMAT_1 = """{"format": 1, "hostname": "sandfleet-1", "kit": "k", "synced": true,
"host": {"vmm": "qemu", "version": "7.2.22", "accel": "tcg", "cpu_model": "max", "compat": "c"},
"shape": {"cpus": 1, "memory": 128, "disk": 64},
"template": {"name": "base", "version": 1, "digest": "d", "env": {"A": "1"}, "cwd": "/", "user": "root"},
"tools": $0, "image": $1, "disk": [$2, $3], "base_memory": null, "memory": [$4],
"devices": $5, "channel": $6, "host_state": $7, "spare": null, "spare_path": null}"""


@pytest.fixture
async def store(tmp_path):
    store = open_store(f"file://{tmp_path}/store")
    yield store
    await store.close()


@pytest.fixture
def catalog():
    return Catalog()


@pytest.fixture
def host(tmp_path, store, catalog):
    def host(name):
        return SnapshotStore(PartCache(tmp_path / name), store, catalog, keyring, cache_size=64)

    return host


@pytest.fixture
async def snapshot(tmp_path):
    pins, text = Pins(PartCache(tmp_path / "first")), FORMAT_1
    for number in range(8):
        part = await add(pins, tmp_path / f"file{number}", b"part %d" % number)
        text = text.replace(f"${number}", part.model_dump_json())
    own = await add(pins, tmp_path / "manifest", text.encode())
    return LocalSnapshot(own.sha256, SnapshotManifest.parse(text.encode(), own.sha256), pins)


async def add(pins, path, content, **options):
    path.write_bytes(content)
    return await pins.add(path, **options)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


async def test_racing_callers_move_each_part_once(host, snapshot, store, monkeypatch):
    puts, reads = count_calls(monkeypatch, store, "put_file"), count_calls(monkeypatch, store, "read")
    first, second = host("first"), host("second")
    stored, *_ = await asyncio.gather(*(first.upload(snapshot) for _ in range(3)))
    fetched = await asyncio.gather(*(second.fetch(stored.manifest) for _ in range(3)))
    assert len(puts) == len(reads) == len(stored.parts) == 9
    assert [await each.host_state() for each in fetched] == [b"part 7"] * 3


async def test_an_outage_comes_through_and_the_call_can_be_repeated(host, snapshot, catalog, monkeypatch):
    find, budget = catalog.find, iter([True] * 4)

    async def failing(sha256):
        if not next(budget, False):
            raise Unavailable("no Redis")
        return await find(sha256)

    for call in (lambda: host("first").upload(snapshot), lambda: host("second").fetch(snapshot.sha256)):
        budget = iter([True] * 4)
        with monkeypatch.context() as patch:
            patch.setattr(catalog, "find", failing)
            with pytest.raises(Unavailable):
                await call()
        result = await call()
    assert result.manifest == snapshot.manifest


async def test_a_restarted_worker_sweeps_drafts_and_downloads_only_what_is_unsound(
    host, snapshot, store, tmp_path, monkeypatch
):
    await host("first").upload(snapshot)
    snapshot.path(snapshot.manifest.host_state).write_bytes(b"part ?")
    (tmp_path / "first/draft.0").touch()
    await PartCache(tmp_path / "first").sweep()
    assert len(list((tmp_path / "first").iterdir())) == 9
    reads = count_calls(monkeypatch, store, "read")
    fetched = await host("first").fetch(snapshot.sha256)
    assert (await fetched.host_state(), len(reads)) == (b"part 7", 1)


@pytest.mark.parametrize("harm", ["unlisted", "missing", "empty", "cut", "swapped", "garbage"])
async def test_a_damaged_part_is_named_and_the_disk_can_still_be_fetched(
    host, snapshot, store, catalog, harm
):
    await host("first").upload(snapshot)
    part = snapshot.manifest.memory[0].sha256
    key, other = catalog.keys[part], catalog.keys[snapshot.manifest.devices.sha256]
    content = {"empty": b"", "cut": (await store.get_bytes(key))[:-3], "garbage": b"garbage"}
    await store.put_bytes(key, content.get(harm, await store.get_bytes(other)))
    if harm == "missing":
        await store.delete(key)
    if harm == "unlisted":
        del catalog.keys[part]
    with pytest.raises(SnapshotDamaged, match=f"memory layer 1 .part {part}"):
        await host("second").fetch(snapshot.sha256)
    fetched = await host("second").fetch(snapshot.sha256, disk_only=True)
    assert fetched.path(fetched.manifest.disk[1]).read_bytes() == b"part 3"


async def test_a_file_that_has_changed_is_not_uploaded(host, snapshot, catalog):
    snapshot.path(snapshot.manifest.image).write_bytes(b"part ?")
    with pytest.raises(SnapshotDamaged, match="image"):
        await host("first").upload(snapshot)
    assert not catalog.keys.keys() & {snapshot.sha256, snapshot.manifest.image.sha256}


def test_unknown_fields_are_ignored_and_a_later_format_is_named(snapshot):
    fields = snapshot.manifest.model_dump()
    assert SnapshotManifest.parse(json.dumps(fields | {"new": 1}).encode(), "0") == snapshot.manifest
    with pytest.raises(SnapshotIncompatible, match="format 2"):
        SnapshotManifest.parse(json.dumps(fields | {"format": 2}).encode(), "0")
    with pytest.raises(SnapshotDamaged, match="manifest"):
        SnapshotManifest.parse(b"[]", "0")


async def test_the_least_recently_used_part_goes_first_and_a_pinned_one_never(tmp_path):
    parts = PartCache(tmp_path / "parts")
    parts.limit(MIB + MIB // 2)
    users, names = [Pins(parts) for _ in range(4)], []
    for number, pins in enumerate(users):
        names.append((await add(pins, tmp_path / str(number), random.Random(number).randbytes(MIB))).sha256)
        if number == 2:
            users[2].release()
            users[1].release()
    await parts.settle()
    assert {path.stem for path in parts.folder.iterdir()} == set(names) - {names[2]}
    parts.limit(0)
    await parts.settle()
    assert {path.stem for path in parts.folder.iterdir()} == {names[0], names[3]}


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
    quiet = await cached(parts, tmp_path, None, 3)
    parts.reconcile(quiet, dict.fromkeys(quiet, "quiet"))
    noisy = await cached(parts, tmp_path, "noisy", 10)
    assert (quiet <= parts.idle().keys(), len(noisy & parts.idle().keys())) == (True, 3)


async def test_what_the_fleet_has_dropped_goes_with_what_was_derived_from_it_unless_pinned(tmp_path):
    parts = PartCache(tmp_path / "parts")
    idle, busy = Pins(parts), Pins(parts)
    kept, dropped = [await add(idle, tmp_path / name, name.encode()) for name in ("kept", "dropped")]
    pinned = await add(busy, tmp_path / "pinned", b"pinned")
    for name, made_of in (("memory-kept", [kept]), ("memory-dropped", [kept, dropped])):
        async with parts.draft() as draft:
            draft.touch()
            await idle.put(name, draft, made_of=made_of)
    idle.release()
    parts.reconcile([*parts.idle(), pinned.sha256], {kept.sha256: "t"})
    await parts.settle()
    assert {path.stem for path in parts.folder.iterdir()} == {kept.sha256, "memory-kept", pinned.sha256}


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
    await add(Pins(parts), tmp_path / "pinned", random.Random(0).randbytes(MIB))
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


@pytest.mark.parametrize(
    ("template", "shared"),
    [
        ({}, {"kit", "image", "disk layer 0"}),
        ({"startup": Startup(start=("x",))}, {"kit", "image"}),
        ({"identity": "v1"}, {"kit"}),
    ],
    ids=["stock", "stock with services", "a tenant's"],
)
async def test_a_base_in_which_a_templates_code_has_run_is_stored_as_its_tenants(
    host, snapshot, catalog, template, shared
):
    fields = snapshot.manifest.model_dump()
    for part in (fields["tools"], fields["image"], fields["disk"][0]):
        part["shared"] = True
    fields["template"] |= template
    snapshot.manifest = SnapshotManifest.model_validate(fields)
    await host("first").upload(snapshot)
    assert {
        role for role, part in snapshot.manifest.parts().items() if part.sha256 in catalog.shared
    } == shared


async def test_a_shared_file_is_hashed_once(tmp_path, monkeypatch):
    parts, hashed = PartCache(tmp_path / "parts"), count_calls(monkeypatch, sparse, "digest")
    (tmp_path / "image").write_bytes(b"image")
    added = await asyncio.gather(*(Pins(parts).add(tmp_path / "image", shared=True) for _ in range(3)))
    assert len(set(added)) == len(hashed) == 1


def test_a_sparse_file_stays_sparse_and_its_hash_ignores_where_the_holes_are(tmp_path):
    holey, dense, size = tmp_path / "holey", tmp_path / "dense", 8 * MIB + 5
    with open(holey, "wb") as file:
        for offset in (70000, 3 * MIB - 1, size - 2):
            file.seek(offset)
            file.write(b"xy")
    dense.write_bytes(holey.read_bytes())
    codec.compress(dense, tmp_path / "stored", sparse.digest(holey), KEYS)
    codec.expand(tmp_path / "stored", tmp_path / "expanded", sparse.digest(holey), size, KEYS)
    sparse.copy(holey, tmp_path / "copied")
    for path in (tmp_path / "expanded", tmp_path / "copied"):
        assert path.read_bytes() == dense.read_bytes()
        assert path.stat().st_blocks * 512 < MIB // 4
    with pytest.raises(ValueError, match="header"):
        codec.expand(tmp_path / "stored", tmp_path / "too large", sparse.digest(holey), size - 1, KEYS)


def test_the_stored_form_is_that_of_the_first_release(tmp_path):
    (tmp_path / "file").write_bytes(bytes(65536) + b"a")
    codec.compress(tmp_path / "file", tmp_path / "stored", name := sparse.digest(tmp_path / "file"), KEYS)
    stored = (tmp_path / "stored").read_bytes()
    assert stored[:12] == b"SFENC001" + bytes(4)
    key = hmac.digest(bytes(32), f"part:{name}:{stored[12:44].hex()}".encode(), "sha256")
    packed = zstandard.decompress(AESGCM(key).decrypt(bytes(12), stored[44:], None), 100)
    assert packed == b"SFPART01" + (65537).to_bytes(8, "little") + (65536).to_bytes(8, "little") + b"a"
