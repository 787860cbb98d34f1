import json
import subprocess

import pytest

from sandfleet_templates import system
from sandfleet_workers.vm import Shape, qemu_args, qemu_disk
from sandfleet_workers.vm.driver import VmSpec


def qemu_img(folder, *arguments):
    subprocess.run([system.program("qemu-img"), *arguments], cwd=folder, check=True, capture_output=True)


def chain(*layers):
    node = {"driver": "raw", "file": {"driver": "file", "filename": "base"}}
    for name in layers:
        node = qemu_args.layer(name, name, node)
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
        options = [word for command in commands for word in ("-c", command)]
        subprocess.run(["qemu-io", *options, name], cwd=tmp_path, check=True, capture_output=True)
    await qemu_disk.merge(spec, ["old", "new"], "merged")
    qemu_img(tmp_path, "convert", chain("merged"), "flat")
    assert (tmp_path / "flat").read_bytes()[::65536] == b"\1\2\0\0bbbb\0b\0b\0bbb"
    qemu_img(tmp_path, "compare", chain("old", "new"), chain("merged"))
    assert qemu_disk.flaw(tmp_path / "merged") is None


@pytest.mark.parametrize("option", ["backing_file=base,backing_fmt=raw", "data_file=data"])
def test_a_layer_that_names_another_file_is_refused(tmp_path, option):
    (tmp_path / "base").write_bytes(bytes(512))
    qemu_img(tmp_path, "create", "-f", "qcow2", "-o", option, "layer", "1M")
    assert qemu_disk.flaw(tmp_path / "layer")
