import contextlib
import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet_templates.agent.files.checkouts import InputPlacement
from sandfleet_templates.agent.files.unpacking import Extractor
from sandfleet_templates.agent.server import CallRefused
from sandfleet_templates.agent.system.users import GuestUser
from tests.support.checkouts import write
from tests.support.vms import archive

ME = GuestUser(os.getuid(), os.getgid(), (), "/")


class Disk:
    """A tree maps each path to its text, or to `-> TARGET`. Every file arrives as a part of its own."""

    def __init__(self, root):
        self.root, self._listing = Path(root), {}

    def job(self, *inputs):
        placement = InputPlacement(self._listing)
        for place, tree, checkout in inputs:
            for name, text in tree.items():
                link = {"type": tarfile.SYMTYPE, "linkname": text[3:]} if text.startswith("-> ") else {}
                extractor = Extractor(str(self.root / place), ME, 1.0, placement=placement, checkout=checkout)
                with contextlib.closing(extractor):
                    extractor.feed(archive((name, b"" if link else text.encode(), link)))
                    extractor.finish()
        list(placement.remove_the_rest())
        self._listing = placement.listing()

    def check_out(self, tree, place="."):
        self.job((place, tree, True))

    def tree(self):
        found = {}
        for folder, folders, files in os.walk(self.root):
            for path in (Path(folder, name) for name in folders + files):
                name = str(path.relative_to(self.root))
                if path.is_symlink():
                    found[name] = f"-> {os.readlink(path)}"
                elif path.is_file() or not any(path.iterdir()):
                    found[name] = path.read_text() if path.is_file() else "an empty folder"
        return found


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path)


def without_clashes(tree):
    return {name: text for name, text in tree.items() if not any(name.startswith(f"{o}/") for o in tree)}


NAMES = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
CONTENTS = st.sampled_from(["1", "2", "-> a", "-> b", "-> .", "-> nowhere"])
TREES = st.dictionaries(NAMES, CONTENTS, min_size=1, max_size=6).map(without_clashes)


@given(st.lists(TREES, min_size=2, max_size=4))
def test_each_checkout_of_a_chain_leaves_exactly_its_own_tree(trees):
    with tempfile.TemporaryDirectory() as folder:
        disk = Disk(folder)
        for tree in trees:
            disk.check_out(tree)
            assert disk.tree() == tree


def test_build_outputs_stay_unless_they_are_in_the_way(disk):
    disk.check_out({"src/a.c": "a", "lib/b.c": "b", "doc/c": "c"})
    write(disk.root, {"src/a.o": "built", "lib/b.o": "built", "new": "built"})
    disk.check_out({"lib": "now a file", "new/d": "d"})
    assert disk.tree() == {"src/a.o": "built", "lib": "now a file", "new/d": "d"}


def test_nothing_is_removed_through_a_link_that_a_command_made(disk):
    disk.check_out({"data/x": "old", "keep": "1"})
    (disk.root / "data").rename(disk.root / "moved")
    (disk.root / "data").symlink_to("moved")
    disk.check_out({"data/y": "new"})
    assert disk.tree() == {"data": "-> moved", "moved/x": "old", "moved/y": "new"}
    disk.check_out({"keep": "2"})
    assert disk.tree() == {"data": "-> moved", "moved/x": "old", "keep": "2"}


def test_a_checkout_replaces_only_what_was_brought_to_its_own_folder(disk):
    disk.job((".", {"a": "1", "src/b": "1"}, True), ("vendor/lib", {"c": "1"}, True), ("x", {"d": "1"}, True))
    disk.check_out({"e": "2"}, "src")
    assert disk.tree().keys() == {"a", "src/e", "vendor/lib/c", "x/d"}
    disk.job((".", {"f": "3"}, True), ("x", {"g": "3"}, True))
    assert disk.tree().keys() == {"f", "src/e", "vendor/lib/c", "x/g"}


def test_what_another_input_brings_is_neither_removed_nor_cleared_away(disk):
    disk.check_out({"config": "old", "a": "1"})
    disk.job((".", {"config": "given"}, False), (".", {"a": "2"}, True))
    disk.check_out({"a": "3"})
    assert disk.tree() == {"config": "given", "a": "3"}
    with pytest.raises(CallRefused, match="data is a folder in one input"):
        disk.job((".", {"data/x": "given"}, False), (".", {"data": "a file"}, True))
