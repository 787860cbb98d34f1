import json
import os

import pytest

from sandfleet_store.ledger.storage.parts import NewPart
from sandfleet_store.objects import open_store
from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.vm.formats import qcow2
from tests.compatibility.samples import RELEASES, known_part, read, to_bytes
from tests.compatibility.small_snapshot import DISK, MEMORY, PLAIN, shelf
from tests.support.snapshots import TENANT, fake_catalog


@pytest.fixture(params=RELEASES)
async def snapshot(request, tmp_path):
    parts = read(request.param, "snapshot.json")
    manifest, store, catalog = (
        parts.pop("manifest"),
        open_store((tmp_path / "store").as_uri()),
        fake_catalog(),
    )
    for name, stored in parts.items():
        await store.put_bytes(key := f"parts/{name}", to_bytes(stored))
        await catalog.complete(NewPart(name, TENANT), key, 1)
    yield await shelf(PartCache(tmp_path / "parts"), store, catalog).fetch(TENANT, manifest)
    await store.close()


def test_the_manifest_and_its_plain_parts_are_whole(snapshot):
    stored = json.loads(snapshot.pins.path(snapshot.sha256).read_bytes())
    del stored["format"]
    assert known_part(snapshot.manifest.model_dump(mode="json"), stored) == stored
    assert {name: snapshot.path(getattr(snapshot.manifest, name)).read_bytes() for name in PLAIN} == PLAIN


async def test_the_memory_is_as_at_the_last_capture(snapshot):
    assert snapshot.pins.path(await snapshot.lay_out_memory()).read_bytes() == MEMORY[-1]


def test_the_disk_is_as_at_the_last_capture(snapshot):
    raw, layer = map(snapshot.path, snapshot.manifest.disk)
    disk, size = bytearray(raw.read_bytes()), qcow2.CLUSTER
    with layer.open("rb") as file:
        for number, place in qcow2.read_map(file.fileno(), len(disk)).items():
            disk[number * size : (number + 1) * size] = os.pread(file.fileno(), size, place)
    assert disk == DISK[-1]
