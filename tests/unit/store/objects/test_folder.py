"""The folder backend, and the store's threads."""

import asyncio
import errno
import io
import os
import subprocess
import sys
import threading

import pytest

from sandfleet.errors import Conflict, Forbidden, HostError, InvalidRequest
from sandfleet_store.objects import open_store
from sandfleet_store.objects.backend import UploadCancelled
from sandfleet_store.objects.folder import FolderBackend
from sandfleet_store.objects.threads import THREADS, StoreThreads


@pytest.fixture
def root(tmp_path):
    return tmp_path / "new place" / "objects"


@pytest.fixture
async def store(root):
    store = open_store(root.as_uri())
    yield store
    await store.close()


def contents(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


@pytest.mark.parametrize(
    "url",
    ["", "/folder", "file://relative", "file:///", "s3://", "s3://bucket/a/../b", "s3://key:hunter@bucket"],
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(InvalidRequest) as caught:
        open_store(url)
    assert "hunter" not in str(caught.value)


def test_the_folder_store_does_not_load_boto3(tmp_path):
    program = (
        "import asyncio, sys; from sandfleet_store.objects import open_store;"
        f"asyncio.run(open_store({tmp_path.as_uri()!r}).check()); print('botocore' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"


async def test_files_and_folders_are_private(store, root):
    await store.put_bytes("a/b/c", b"1")
    assert (root / "a/b/c").read_bytes() == b"1"
    assert not any(path.stat().st_mode & 0o077 for path in (root.parent, root, *root.rglob("*")))


async def test_an_object_and_the_folders_above_it_are_synced(store, root, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    await store.put_bytes("a/b", b"1")
    assert synced >= {path.stat().st_ino for path in (root / "a/b", root / "a", root, root.parent)}


async def test_deleting_leaves_no_empty_folders(store, root):
    for key in ("a/b/c/d", "a/b/e", "f/g/h"):
        await store.put_bytes(key, b"1")
    await store.delete_prefix("a/b/")
    await store.delete("f/g/h")
    assert contents(root) == [".uploads"]


async def test_puts_survive_the_pruning_of_their_folder(store):
    async def churn(name):
        for _ in range(20):
            await store.put_bytes(f"a/b/{name}", b"1")
            assert await store.get_bytes(f"a/b/{name}") == b"1"
            await store.delete(f"a/b/{name}")

    await asyncio.gather(*map(churn, range(4)))


@pytest.mark.parametrize("key", ["a", "a/b/c", "a/b/c/d"])
async def test_a_key_cannot_be_the_folder_of_another(store, root, key):
    await store.put_bytes("a/b", b"1")
    with pytest.raises(Conflict):
        await store.put_bytes(key, b"2")
    assert contents(root) == [".uploads", "a", "a/b"]


@pytest.mark.parametrize(
    ("number", "error", "words"),
    [(errno.ENOSPC, HostError, "is full"), (errno.EACCES, Forbidden, "is denied")],
)
async def test_a_refused_write_names_the_folder_and_leaves_nothing(
    store, root, monkeypatch, number, error, words
):
    def refuse(_):
        raise OSError(number, os.strerror(number))

    await store.check()
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(error, match=f"{root} {words}"):
        await store.put_bytes("a", b"1")
    assert contents(root) == [".uploads"]


def test_a_cancelled_put_leaves_nothing(root):
    stop = threading.Event()
    stop.set()
    with pytest.raises(UploadCancelled):
        FolderBackend(root).put("a", io.BytesIO(b"1"), None, stop)
    assert contents(root) == [".uploads"]


async def test_only_old_temporary_files_are_removed_and_none_is_listed(store, root):
    await store.check()
    for name in ("old", "new"):
        (root / ".uploads" / name).touch()
    os.utime(root / ".uploads/old", (0, 0))
    assert [info async for info in store.list("")] == []
    assert await store.abort_stale_uploads(3600) == 1
    assert contents(root) == [".uploads", ".uploads/new"]


async def test_stalled_calls_leave_the_default_executor_free():
    threads, stall = StoreThreads(), threading.Event()
    calls = asyncio.gather(*(threads.call(stall.wait) for _ in range(2 * THREADS)))
    await asyncio.sleep(0)
    await asyncio.to_thread(stall.set)
    assert all(await calls)
    threads.close()


async def test_a_read_cancelled_inside_a_thread_is_closed_afterwards():
    threads, inside, go_on, closed = StoreThreads(), threading.Event(), threading.Event(), threading.Event()

    def chunks():
        try:
            inside.set()
            go_on.wait()
            yield b"1"
        finally:
            closed.set()

    source = chunks()
    reading = asyncio.ensure_future(anext(threads.iterate(source)))
    await asyncio.to_thread(inside.wait)
    reading.cancel()
    await asyncio.wait([reading])
    go_on.set()
    assert await asyncio.to_thread(closed.wait, 60)
    threads.close()
