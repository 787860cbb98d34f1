"""A volume's next image, made without fetching the last one."""

import io
import random
import tarfile

import pytest

from sandfleet.errors import InvalidRequest
from sandfleet_store.objects import open_store
from sandfleet_templates.rootfs.budget import Budget, ImageLimits
from sandfleet_templates.rootfs.nodes import walk
from sandfleet_templates.rootfs.reader import Ext4Reader
from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.volumes.images import next_image
from tests.support.parts import MIB
from tests.support.snapshots import fake_ledger, part_store
from tests.support.storage_fleet import use_small_chunks
from tests.support.tars import assert_sound


class Volume:
    """Each save and each reading is on a host that has nothing yet."""

    def __init__(self, folder):
        self.folder, self.store, self.ledger = folder, open_store(f"file://{folder}/store"), fake_ledger()
        self.files, self.part, self.hosts = {}, None, 0

    async def _open(self):
        self.hosts += 1
        parts = part_store(PartCache(self.folder / f"host{self.hosts}"), self.store, self.ledger.parts)
        return parts, self.part and await parts.open(Pins(parts.cache, "a"), "volume", self.part)

    async def save(self, written, removed=()):
        self.files = {name: data for name, data in (self.files | written).items() if name not in removed}
        with tarfile.open(fileobj=(changes := io.BytesIO()), mode="w") as archive:
            for name, data in {".": "\0".join(self.files).encode(), **written}.items():
                info = tarfile.TarInfo(name)
                info.size, info.type = len(data), b"D" if name == "." else tarfile.REGTYPE
                archive.addfile(info, io.BytesIO(data))
        parts, last = await self._open()
        image = await next_image(parts, "a", last, changes)
        assert (image.size, image.files) == (sum(map(len, self.files.values())), len(self.files))
        self.part = image.part

    async def check(self):
        await (await self._open())[1].copy_to(path := self.folder / "whole")
        assert_sound(path)
        with path.open("rb") as file:
            reader = Ext4Reader(file, Budget(ImageLimits()))
            found = {
                parts[0].decode(): b"".join(reader.content(node)) for parts, node in walk(reader.names.root)
            }
        assert found == self.files
        return path.read_bytes()

    def bytes_in(self, pattern):
        return sum(path.stat().st_blocks * 512 for path in self.folder.glob(pattern))


@pytest.mark.parametrize("seed", range(2))
async def test_any_changes_give_a_sound_image_with_nothing_left_of_what_was_deleted(
    tmp_path, monkeypatch, seed
):
    use_small_chunks(monkeypatch)
    monkeypatch.setattr("sandfleet_templates.rootfs.blocks._UNUSED_ANYWAY", 8)  # so that files move too
    volume, chance = Volume(tmp_path), random.Random(seed)
    for _ in range(6):
        sizes = {f"f{chance.randrange(12)}": chance.choice([0, 40, 4096, 30_000, 90_000]) for _ in range(4)}
        removed = [name for name in volume.files if name not in sizes and chance.random() < 0.25]
        gone = [data[-32:] for name, data in volume.files.items() if data and name in (*removed, *sizes)]
        await volume.save({name: chance.randbytes(size) for name, size in sizes.items()}, removed)
        image = await volume.check()
        assert not any(each in image for each in gone)


async def test_a_small_change_moves_few_bytes_in_either_direction(tmp_path):
    volume, chance = Volume(tmp_path), random.Random(0)
    await volume.save({f"f{number}": chance.randbytes(MIB) for number in range(32)})
    stored = volume.bytes_in("store/parts/*")
    await volume.save({"f7": b"new"})
    assert volume.bytes_in("store/parts/*") - stored < 3 * MIB
    assert volume.bytes_in("host2/*") < 8 * MIB
    await volume.check()


async def test_a_sparse_entry_is_refused_before_its_zeros_are_written(tmp_path):
    info = tarfile.TarInfo("f")
    info.pax_headers = {"GNU.sparse.map": "0,0", "GNU.sparse.size": str(32 * MIB)}
    parts, _ = await Volume(tmp_path)._open()
    with pytest.raises(InvalidRequest, match="sparse"):
        await next_image(parts, "a", None, io.BytesIO(info.tobuf() + bytes(1024)))
