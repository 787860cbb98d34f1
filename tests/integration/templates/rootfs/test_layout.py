"""Related images have the same blocks, but for what differs between them."""

import errno
import lzma
import mmap
import os
import random
import re
import tarfile
from itertools import count
from pathlib import Path

import pytest

from sandfleet.errors import TooLarge
from sandfleet_templates import ext4
from sandfleet_templates.dockerfile import BaseImage
from sandfleet_templates.models import Startup
from sandfleet_templates.oci import ImageConfig
from sandfleet_templates.rootfs import ImageBuilder, ImageLimits, blocks, numbering
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.reader import Ext4Reader
from sandfleet_templates.rootfs.xattrs import BLOCK
from sandfleet_templates.tree import Owner, Tree
from tests.support.builds import build_without_vm, files_of
from tests.support.tars import assert_sound, debugfs, file, folder, link, tar

TABLES = 3  # the superblock, the descriptors and the block bitmap, which any change may touch
SYSTEM = [
    file(f"usr/{package}/{name}", random.Random(package * 20 + name).randbytes(5000))
    for package in range(60)
    for name in range(20)
]


def write(path, *layers, base=None, limits=None):
    with ImageBuilder(path, limits) as image:
        if base:
            with base.open("rb") as opened:
                image.start_from(Ext4Reader(opened, Budget(ImageLimits())))
        for layer in layers:
            image.add_tar(tar(*layer), whiteouts=True)
            image.end_layer()
        image.finish()
    assert_sound(path)
    return path


def derive(base, *changes):
    bases = {"base": BaseImage(base, "digest", ImageConfig(), Startup())}
    built = build_without_vm(base.parent, "FROM base\nRUN change", bases, changes=tar(*changes).getvalue())
    assert_sound(built.image.path)
    return built.image.path


def blocks_of(image):
    data = image.read_bytes()
    return [data[at : at + BLOCK] for at in range(0, len(data), BLOCK)]


def new_blocks(image, base):
    return len(set(blocks_of(image)) - set(blocks_of(base)))


def numbers(image):
    return {path: node.number for path, (node, _) in files_of(image).items()}


def tree_of(image):
    first_names = {}
    return {
        path: (
            *(node.mode, node.uid, node.gid, node.mtime, node.target, node.xattrs, node.start, content),
            first_names.setdefault(node, path),
        )
        for path, (node, content) in files_of(image).items()
    }


def attribute(value):
    return {"SCHILY.xattr.user.a": value}


@pytest.fixture
def system(tmp_path):
    return write(tmp_path / "system", SYSTEM)


def test_a_step_changes_only_its_files_and_their_folders_and_inodes(system):
    changed = derive(system, file("usr/7/new", b"n" * BLOCK), file("usr/30/3", b"r"), file("usr/2/.wh.5"))
    before, after = numbers(system), numbers(changed)
    assert after.pop("usr/7/new") == max(before.values()) + 1
    assert after == {path: number for path, number in before.items() if path != "usr/2/5"}
    contents, folders, inodes, inode_bitmap = 2, 2, 3, 1
    assert new_blocks(changed, system) == contents + folders + inodes + inode_bitmap + TABLES
    for path in ("usr/59/19", "usr/59", "usr/7"):
        assert debugfs(changed, f"blocks {path}") == debugfs(system, f"blocks {path}") != b""


def test_images_with_the_same_lower_layers_share_their_folders_and_inodes(tmp_path):
    tools = [file(f"opt/{number}/tool", bytes([number]) * 100) for number in range(100)]
    one = write(tmp_path / "one", SYSTEM, tools, [file("a/b", b"1" * 99_000), file("usr/0/.wh.0")])
    other = write(tmp_path / "other", SYSTEM, tools, [file("z", b"2"), file("usr/1/0", b"3")])
    contents, folders, inodes, inode_bitmap = 4, 2, 4, 1
    assert new_blocks(other, one) == contents + folders + inodes + inode_bitmap + TABLES


@pytest.mark.parametrize("seed", range(4))
def test_a_derived_image_equals_one_from_scratch_and_has_no_trace_of_the_deleted(tmp_path, monkeypatch, seed):
    if seed % 2:  # so that runs move and numbers are reused in images as small as these
        monkeypatch.setattr(blocks, "_UNUSED_ANYWAY", 0)
        monkeypatch.setattr(numbering, "_UNUSED_ANYWAY", 0)
    dice, marks = random.Random(seed), (f"<{number:05}>" for number in count())

    def entries():
        for _ in range(dice.randint(1, 25)):
            place = "/".join(dice.choices("abc", k=dice.randint(0, 2)))
            name, mark = f"{place}/{dice.choice('fgh')}", next(marks)
            marked = attribute(mark * dice.choice([1, 100])) if dice.random() < 0.3 else {}
            yield from dice.choice(
                [
                    [file(name, mark.encode() * dice.choice([0, 1, 3000]), pax_headers=marked)],
                    [file(name, mark.encode(), uid=7), link(f"{place}/hard", name, tarfile.LNKTYPE)],
                    [link(name, mark * dice.choice([1, 20]))],
                    [file(name, type=tarfile.CHRTYPE, devmajor=4, devminor=1, pax_headers=marked)],
                    [folder(f"{place}/a", mtime=dice.randrange(99), pax_headers=marked)],
                    [file(f"{place}/{mark}{number:0200}") for number in range(dice.choice([1, 45]))],
                    [file(f"{place}/.wh.{dice.choice(['a', 'b', 'f', 'g', 'hard', '.wh..opq'])}")],
                ]
            )

    layers, image = [], None
    for generation in range(10):
        layers.append(list(entries()))
        image = write(tmp_path / str(generation), layers[-1], base=image)
        with ImageBuilder(tmp_path / "scratch") as scratch:
            for layer in layers:
                scratch.add_tar(tar(*layer), whiteouts=True)
            scratch.finish()
        assert (tree := tree_of(image)) == tree_of(tmp_path / "scratch")
        found = {mark.decode() for mark in re.findall(rb"<\d{5}>", image.read_bytes())}
        assert found == set(re.findall(r"<\d{5}>", repr(tree)))
        every = blocks_of(image)
        tested = debugfs(image, f"testb 1 {len(every) - 1}")
        free = [int(number) for number in re.findall(rb"Block (\d+) not in use", tested)]
        assert {every[number] for number in free} == {bytes(BLOCK)}


def test_a_file_system_without_holes_or_copying_gives_the_same_bytes(system, monkeypatch):
    def unsupported(*arguments, **options):
        raise OSError(errno.EOPNOTSUPP, "unsupported")

    changes = [file("usr/.wh.3"), file("usr/9/9", b"new")]
    usual = write(system.with_name("usual"), changes, base=system)
    monkeypatch.setattr(os, "copy_file_range", unsupported)
    monkeypatch.setattr(mmap, "mmap", unsupported)
    assert write(system.with_name("plain"), changes, base=system).read_bytes() == usual.read_bytes()


def test_generations_that_replace_their_files_do_not_grow_or_move_the_base(system):
    image, sizes, highest = system, [], []
    for step in range(16):
        many = (file(f"work/{step}-{number}") for number in range(200))
        changes = [file("work/.wh..wh..opq"), file("work/large", bytes([step + 1]) * (2 << 20)), *many]
        image = write(system.with_name("next"), changes, base=image, limits=ImageLimits(11 << 20))
        sizes.append(image.stat().st_size)
        highest.append(max(numbers(image).values()))
    assert max(sizes) < sizes[0] + (5 << 20)
    assert max(highest) <= highest[0] + 1024
    assert debugfs(image, "stat usr/59/19") == debugfs(system, "stat usr/59/19")


def test_an_image_shrinks_when_most_of_it_is_deleted(system):
    image = write(system.with_name("small"), [file(".wh.usr"), file("left", b"left")], base=system)
    assert (image.stat().st_size, numbers(image)) == (1 << 20, {"left": 11})


@pytest.mark.parametrize("limits", [ImageLimits(size=5000 * len(SYSTEM)), ImageLimits(entries=1261)])
def test_the_base_counts_against_the_limits(system, limits):
    write(system.with_name("same"), base=system, limits=limits)
    with pytest.raises(TooLarge):
        write(system.with_name("more"), [file("one", b"1")], base=system, limits=limits)


def test_a_template_that_release_0_1_0_wrote_is_a_base(tmp_path):
    old = tmp_path / "old"
    old.write_bytes(lzma.decompress(Path(__file__).with_name("written_by_0.1.0.ext4.xz").read_bytes()))
    assert old.read_bytes().count(b"hush") > 1000
    new = derive(old, file(".wh.secret"), file("new", b"new"))
    kept = {path: facts for path, facts in tree_of(old).items() if not path.startswith("secret")}
    assert {path: facts for path, facts in tree_of(new).items() if path != "new"} == kept
    assert {"long", "marked", "null", f"many/{99:0100}"} < kept.keys()
    assert b"hush" not in new.read_bytes()
    assert debugfs(new, "stat many") == debugfs(old, "stat many")


@pytest.fixture
def tree(tmp_path):
    tree = Tree(tmp_path / "tree", {"bin/su": Owner(70000, 42), "bin/hard": Owner(70000, 42)})
    tree.write("bin/su", b"su" * 3000, 0o4755)
    os.link(tree.path / "bin/su", tree.path / "bin/hard")
    tree.link("linked", "bin")
    tree.link("bin/long", "x" * 100)
    tree.mkdir("tmp", 0o1777)
    tree.write("etc/empty é", "")
    os.mkfifo(tree.path / "pipe")
    if os.geteuid() == 0:
        os.mknod(tree.path / "null", 0o20666, os.makedev(300, 70000))
    os.utime(tree.path / "bin/su", (1_234_567.9, 1_234_567.9))
    return tree


def test_a_stock_image_has_what_mke2fs_would_write(tree, tmp_path):
    ext4.write_template_image(tree, ours := tmp_path / "ours")
    ext4.write_image(tree, theirs := tmp_path / "theirs")
    assert_sound(ours)
    assert tree_of(ours) == tree_of(theirs)
    assert debugfs(ours, "cat linked/hard") == b"su" * 3000
    changed = derive(ours, file("etc/new", b"new"))
    assert debugfs(changed, "stat bin/su") == debugfs(ours, "stat bin/su")
    assert tree_of(derive(theirs, file("etc/new", b"new"))) == tree_of(changed)
