import json
import random
import shutil
import subprocess

import pytest

from sandfleet_templates import system
from sandfleet_workers.vm.driver import Shape, VmSpec
from sandfleet_workers.vm.firecracker import disk as raw
from sandfleet_workers.vm.formats import qcow2
from sandfleet_workers.vm.qemu import args
from sandfleet_workers.vm.qemu import disk as qemu_disk


def qemu_img(folder, *arguments):
    subprocess.run([system.program("qemu-img"), *arguments], cwd=folder, check=True, capture_output=True)


def chain(*layers):
    node = {"driver": "raw", "file": {"driver": "file", "filename": "base"}}
    for name in layers:
        node = args.layer(name, name, node)
    return f"json:{json.dumps(node)}"


async def test_a_merged_layer_keeps_data_zeros_and_what_shows_through(tmp_path):
    spec = VmSpec(tmp_path, Shape(1, 128, 1))
    (tmp_path / "base").write_bytes(b"b" * (1 << 20))
    writes = {
        "old": ["write -P 1 0 256k", "write -z 512k 64k", "write -P 0 640k 64k"],
        "new": ["write -P 2 64k 64k", "write -z 128k 64k", "write -P 0 192k 64k", "write -z -u 768k 64k"],
    }
    for name, commands in writes.items():
        await qemu_disk.make_blank(spec, name)
        qemu_io(tmp_path, name, *commands)
    await qemu_disk.merge(spec, ["old", "new"], "merged")
    qemu_img(tmp_path, "convert", chain("merged"), "flat")
    assert (tmp_path / "flat").read_bytes()[::65536] == b"\1\2\0\0bbbb\0b\0b\0bbb"
    qemu_img(tmp_path, "compare", chain("old", "new"), chain("merged"))
    assert qcow2.flaw((tmp_path / "merged").read_bytes()) is None


@pytest.mark.parametrize("option", ["backing_file=base,backing_fmt=raw", "data_file=data"])
def test_a_layer_that_names_another_file_is_refused(tmp_path, option):
    (tmp_path / "base").write_bytes(bytes(512))
    qemu_img(tmp_path, "create", "-f", "qcow2", "-o", option, "layer", "1M")
    assert qcow2.flaw((tmp_path / "layer").read_bytes())


def qemu_io(folder, name, *commands):
    options = [word for command in commands for word in ("-c", command)]
    subprocess.run(["qemu-io", *options, name], cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize(("shares_blocks", "base_size"), [(False, 1100), (True, 1100), (False, 64)])
async def test_firecracker_and_qemu_read_each_others_layers(tmp_path, monkeypatch, shares_blocks, base_size):
    if shares_blocks:
        monkeypatch.setattr(raw, "_share_blocks", lambda old, new: raw.sparse.copy(old, new) or True)
    spec, chance = VmSpec(tmp_path, Shape(1, 128, 1100), disk=("base", "qemu")), random.Random(0)
    with open(tmp_path / "base", "wb") as base:
        base.write(b"b" * (1 << 20))
        base.truncate(base_size << 20)
    await qemu_disk.make_blank(spec, "qemu")
    qemu_io(
        tmp_path, "qemu", "write -P 1 0 128k", "write -z 64k 128k", "write -P 2 1099M 1M", "write -z 9M 64M"
    )
    disk = raw.RawDisk(spec)
    disk.lay_out()
    assert (tmp_path / "disk").stat().st_size == 1100 << 20
    assert (tmp_path / "disk").stat().st_blocks * 512 < 3 << 20

    def assert_sealed():
        qemu_img(tmp_path, "compare", "-f", "raw", "disk", chain(*disk.sealed[1:]))
        qemu_img(tmp_path, "check", disk.sealed[-1])
        assert qcow2.flaw((tmp_path / disk.sealed[-1]).read_bytes()) is None

    assert_sealed()
    for data in (chance.randbytes(70_000), bytes(70_000), b"b" * 70_000, b""):
        with open(tmp_path / "disk", "r+b") as file:
            for offset in (5, 600 << 20, (1100 << 20) - 70_000):
                file.seek(offset)
                file.write(data)
        (tmp_path / "capture").mkdir()
        disk.hold(tmp_path / "capture")
        disk.seal()
        shutil.rmtree(tmp_path / "capture")
        assert_sealed()
    assert len(disk.sealed) == 5, "a disk that has not changed needs no layer"
    assert (tmp_path / disk.sealed[-1]).stat().st_size < 1 << 20
    disk.merge_newest(4)
    assert_sealed()
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(["disk", *disk.sealed])


@pytest.mark.full
def test_a_layer_with_more_than_one_block_of_refcounts_is_sound(tmp_path):
    qcow2.write(((number, b"x" * qcow2.CLUSTER) for number in range(32_762)), 4 << 30, tmp_path / "layer")
    qemu_img(tmp_path, "check", "layer")
    (tmp_path / "layer").unlink()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [("write -c 0 64k", "compressed"), (100, "cut short"), (200_000, "cut short"), (320 << 10, "cut short")],
)
async def test_a_damaged_layer_is_refused_for_a_raw_disk(tmp_path, damage, cause):
    spec = VmSpec(tmp_path, Shape(1, 128, 1), disk=("base", "layer"))
    raw.make_hole(tmp_path / "base", 1 << 20)
    await qemu_disk.make_blank(spec, "layer")
    qemu_io(tmp_path, "layer", damage if isinstance(damage, str) else "write 0 64k")
    if isinstance(damage, int):
        (tmp_path / "layer").write_bytes((tmp_path / "layer").read_bytes()[:damage])
    with pytest.raises(OSError, match=cause):
        raw.RawDisk(spec).lay_out()
