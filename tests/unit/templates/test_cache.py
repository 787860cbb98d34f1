import errno
import hashlib
import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandfleet.errors import HostError
from sandfleet_templates.cache import CacheSlot, installed, remove_replaced, staging, stamp
from sandfleet_templates.progress import silent


def writing(content):
    def build(out, work, progress):
        (out / "file").write_bytes(content)
        (work / "scrap").write_bytes(b"scrap")
        return stamp(out / "file")

    return build


def failing(error):
    def build(out, work, progress):
        (out / "file").write_bytes(b"half")
        raise error

    return build


def names(folder):
    return {path.name for path in folder.iterdir()} - {".lock"}


@pytest.fixture
def slot(tmp_path):
    return CacheSlot(tmp_path / "things", "key", "the thing")


def test_an_entry_is_built_once_and_then_found(slot):
    assert slot.find() is None
    entry = slot.ensure(writing(b"first"), silent)
    assert slot.ensure(writing(b"second"), silent) == slot.find() == entry
    assert entry.file("file").read_bytes() == b"first"
    assert entry.facts["digest"] == hashlib.sha256(b"first").hexdigest()
    assert names(slot.family) == {"key"}


def rewrite_format(entry):
    manifest = entry.path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 0}))


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.file("file").write_bytes(b"cut"),
        lambda entry: entry.file("file").unlink(),
        lambda entry: (entry.path / "manifest.json").write_text("{"),
        lambda entry: (entry.path / "manifest.json").write_text("[]"),
        lambda entry: shutil.rmtree(entry.path),
        rewrite_format,
    ],
)
def test_a_damaged_entry_is_rebuilt_under_other_file_names(slot, damage):
    old = slot.ensure(writing(b"first"), silent)
    damage(old)
    assert slot.find() is None
    assert slot.ensure(writing(b"second"), silent).file("file").read_bytes() == b"second"
    assert not old.file("file").exists()


def test_the_second_of_two_builds_says_that_it_waits_and_builds_nothing(slot):
    building, waiting = threading.Event(), threading.Event()

    def slow(out, work, progress):
        building.set()
        assert waiting.wait(60)
        return writing(b"first")(out, work, progress)

    def notice(line):
        if line == "Waiting for another build of the thing":
            waiting.set()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(slot.ensure, slow, silent)
        assert building.wait(60)
        assert slot.ensure(failing(AssertionError("built twice")), notice) == first.result()


def test_a_full_disk_is_named_and_leaves_nothing(slot):
    with pytest.raises(HostError, match=f"the thing: the disk that holds {slot.family} is full"):
        slot.ensure(failing(OSError(errno.ENOSPC, "No space left on device")), silent)
    assert names(slot.family) == set()


def test_ctrl_c_leaves_nothing(slot):
    with pytest.raises(KeyboardInterrupt):
        slot.ensure(failing(KeyboardInterrupt()), silent)
    assert names(slot.family) == set()


def test_a_cache_that_is_not_a_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(HostError, match=r"file/things: Not a directory.*SANDFLEET_CACHE"):
        CacheSlot(tmp_path / "file/things", "key", "the thing").ensure(writing(b""), silent)


def other_process(family, key, build):
    """A process that ensures an entry, prints a line, and lives until its input closes."""
    code = f"""
import pathlib, sys
from sandfleet_templates.cache import CacheSlot
def wait(*folders): print(flush=True); sys.stdin.read()
CacheSlot(pathlib.Path({str(family)!r}), {key!r}, "it").ensure({build}, lambda line: None)
wait()
"""
    process = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def test_the_leftovers_of_a_killed_build_go_with_the_next(slot):
    with other_process(slot.family, slot.key, "wait") as builder:
        builder.kill()
    assert names(slot.family)
    assert slot.find() is None
    slot.ensure(writing(b"whole"), silent)
    assert names(slot.family) == {"key"}


def test_superseded_entries_go_unless_a_live_process_was_given_them(tmp_path):
    with other_process(tmp_path, "used", "lambda *folders: {}"):
        with other_process(tmp_path, "unused", "lambda *folders: {}"):
            pass
        CacheSlot(tmp_path, "new", "it", keep=0).ensure(writing(b""), silent)
        assert names(tmp_path) == {"used", "new"}
    CacheSlot(tmp_path, "newer", "it", keep=0).ensure(writing(b""), silent)
    assert names(tmp_path) == {"new", "newer"}


def refresh(cache, content, during=lambda: None):
    with staging(cache) as staged:
        CacheSlot(staged / "things", "key", "the thing").ensure(writing(content), silent)
        with installed(staged, cache):
            during()


def test_a_refresh_replaces_an_entry_unless_it_fails(slot, tmp_path):
    def fail():
        assert slot.find().file("file").read_bytes() == b"lost"
        raise HostError("the store is away")

    slot.ensure(writing(b"old"), silent)
    with pytest.raises(HostError, match="the store is away"):
        refresh(tmp_path, b"lost", fail)
    assert slot.find().file("file").read_bytes() == b"old"
    for content in (b"new", b"newer"):
        refresh(tmp_path, content)
        assert (slot.find().file("file").read_bytes(), len(names(slot.family))) == (content, 1)
    assert names(tmp_path / ".refresh") == set()


def test_an_entry_that_was_in_use_during_a_refresh_goes_later(slot, tmp_path):
    with other_process(slot.family, slot.key, "lambda *folders: {}"):
        refresh(tmp_path, b"new")
        remove_replaced(tmp_path)
        assert names(slot.family) == {"key", "key.1"}
    remove_replaced(tmp_path)
    assert names(slot.family) == {"key.1"}


def test_nobody_removes_an_entry_before_its_refresh_has_succeeded(slot, tmp_path):
    def fail():
        slot.remove_replaced()
        raise HostError("the store is away")

    slot.ensure(writing(b"old"), silent)
    with pytest.raises(HostError, match="the store is away"):
        refresh(tmp_path, b"lost", fail)
    assert slot.find().file("file").read_bytes() == b"old"
