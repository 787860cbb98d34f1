import asyncio
import json

import pytest

from sandfleet.errors import Unavailable
from sandfleet_store.objects import open_store
from sandfleet_templates.models import Startup
from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.parts.part import PartDamaged
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.snapshots.errors import SnapshotIncompatible
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.snapshots.manifest import SnapshotManifest
from tests.support.parts import add, count_calls
from tests.support.snapshots import TENANT, fake_catalog, keyring, record_of, snapshot_store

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
    return fake_catalog()


@pytest.fixture
def host(tmp_path, store, catalog):
    def host(name):
        return snapshot_store(PartCache(tmp_path / name), store, catalog, keyring, cache_size=64)

    return host


@pytest.fixture
async def snapshot(tmp_path):
    pins, text = Pins(PartCache(tmp_path / "first"), TENANT), FORMAT_1
    for number in range(8):
        part = await add(pins, tmp_path / f"file{number}", b"part %d" % number)
        text = text.replace(f"${number}", part.model_dump_json())
    own = await add(pins, tmp_path / "manifest", text.encode())
    return LocalSnapshot(own.sha256, SnapshotManifest.parse(text.encode(), own.sha256), pins)


async def test_racing_callers_move_each_part_once(host, snapshot, store, monkeypatch):
    puts, reads = count_calls(monkeypatch, store, "put_bytes"), count_calls(monkeypatch, store, "read")
    first, second = host("first"), host("second")
    stored, *_ = await asyncio.gather(*(first.upload(snapshot) for _ in range(3)))
    fetched = await asyncio.gather(*(second.fetch(TENANT, stored.manifest) for _ in range(3)))
    assert len(puts) == len(reads) == len(stored.parts) == 9
    assert [await each.host_state() for each in fetched] == [b"part 7"] * 3


async def test_an_outage_comes_through_and_the_call_can_be_repeated(host, snapshot, catalog, monkeypatch):
    find, budget = catalog.find, iter([True] * 4)

    async def failing(*names, **options):
        if not next(budget, False):
            raise Unavailable("no Redis")
        return await find(*names, **options)

    for call in (
        lambda: host("first").upload(snapshot),
        lambda: host("second").fetch(TENANT, snapshot.sha256),
    ):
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
    fetched = await host("first").fetch(TENANT, snapshot.sha256)
    assert (await fetched.host_state(), len(reads)) == (b"part 7", 1)


@pytest.mark.parametrize("harm", ["unlisted", "missing", "empty", "cut", "swapped", "garbage"])
async def test_a_damaged_part_is_named_and_the_disk_can_still_be_fetched(
    host, snapshot, store, catalog, harm
):
    await host("first").upload(snapshot)
    part = snapshot.manifest.memory[0]
    record, other = [await record_of(catalog, each) for each in (part, snapshot.manifest.devices)]
    key, other = record.object, other.object
    content = {"empty": b"", "cut": (await store.get_bytes(key))[:-3], "garbage": b"garbage"}
    await store.put_bytes(key, content.get(harm, await store.get_bytes(other)))
    if harm == "missing":
        await store.delete(key)
    if harm == "unlisted":
        await catalog._call("DEL", f"sf:part:{record.name}")
    with pytest.raises(PartDamaged, match=f"memory layer 1 .part {part.sha256}"):
        await host("second").fetch(TENANT, snapshot.sha256)
    fetched = await host("second").fetch(TENANT, snapshot.sha256, disk_only=True)
    assert fetched.path(fetched.manifest.disk[1]).read_bytes() == b"part 3"


async def test_a_file_that_has_changed_is_not_uploaded(host, snapshot, catalog):
    snapshot.path(snapshot.manifest.image).write_bytes(b"part ?")
    with pytest.raises(PartDamaged, match="image"):
        await host("first").upload(snapshot)
    assert not await record_of(catalog, snapshot.manifest.image)


def test_unknown_fields_are_ignored_and_a_later_format_is_named(snapshot):
    fields = snapshot.manifest.model_dump()
    assert SnapshotManifest.parse(json.dumps(fields | {"new": 1}).encode(), "0") == snapshot.manifest
    with pytest.raises(SnapshotIncompatible, match="format 2"):
        SnapshotManifest.parse(json.dumps(fields | {"format": 2}).encode(), "0")
    with pytest.raises(PartDamaged, match="manifest"):
        SnapshotManifest.parse(b"[]", "0")


@pytest.mark.parametrize(
    ("template", "shared"),
    [
        ({}, {"kit", "image", "disk layer 0"}),
        ({"startup": Startup(start=("x",))}, {"kit", "image"}),
        ({"identity": "v1"}, {"kit"}),
    ],
    ids=["stock", "stock with services", "a tenant's"],
)
def test_a_base_in_which_a_templates_code_has_run_is_its_tenants_whatever_an_old_manifest_says(
    snapshot, template, shared
):
    fields = snapshot.manifest.model_dump()
    for part in (fields["tools"], fields["image"], fields["disk"][0]):
        part["shared"] = True
    fields["template"] |= template
    manifest = SnapshotManifest.parse(SnapshotManifest.model_validate(fields).model_dump_json(), "0")
    assert {role for role, part in manifest.parts().items() if part.shared} == shared
