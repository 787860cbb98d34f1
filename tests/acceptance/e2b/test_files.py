"""Files, watches and signed file URLs through E2B's stock Python SDK."""

import asyncio
import gzip
import io
import os
from datetime import UTC, datetime

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    NotFoundException,
    Sandbox,
    SandboxException,
)

from sandfleet.models.http.e2b import key_of_token
from tests.support.processes import scaled

BYTES = {"content-type": "application/octet-stream"}


@pytest.fixture(scope="module")
def http():
    with httpx.Client(timeout=scaled(60), trust_env=False) as client:
        yield client


def sh(box, script):
    return box.commands.run(script, timeout=0).stdout


def changes(handle):
    return [(event.type.value, event.name) for event in handle.get_new_events()]


def test_a_file_is_written_read_described_moved_and_removed(box):
    written = box.files.write("one/é b.txt", "héllo", metadata={"Author": "me"})
    assert (written.name, written.path) == ("é b.txt", "/workspace/one/é b.txt")
    assert box.files.read(written.path) == "héllo"
    moved = box.files.rename(written.path, "one/deep/c")
    assert (moved.path, moved.type, moved.size) == ("/workspace/one/deep/c", FileType.FILE, 6)
    assert (moved.mode, moved.permissions, moved.owner, moved.group) == (0o644, "-rw-r--r--", "root", "root")
    assert abs((datetime.now(UTC) - moved.modified_time).total_seconds()) < 3600
    assert written.metadata == moved.metadata == {"author": "me"}
    box.files.write(moved.path, "")
    assert (box.files.read(moved.path), box.files.get_info(moved.path).metadata) == ("", None)
    for _ in range(2):
        box.files.remove("one")
    assert not box.files.exists("one")


def test_a_listing_has_the_depth_asked_for_and_resolves_links(box):
    sh(
        box,
        "mkdir -p tree/a/b; cd tree; touch a/b/c $'odd\\xff'; ln -s a/../a link; ln -s no broken; chmod +t a",
    )
    folder, inner, broken, link, odd = box.files.list("tree", depth=2)
    assert (folder.type, folder.permissions, inner.path) == (
        FileType.DIR,
        "dtrwxr-xr-x",
        "/workspace/tree/a/b",
    )
    assert (link.type, link.symlink_target_type) == (FileType.SYMLINK, FileType.DIR)
    assert (link.symlink_target, broken.symlink_target) == ("/workspace/tree/a", "no")
    assert odd.name == "odd\\xff"
    assert [each.path for each in box.files.list("tree/link")] == ["/workspace/tree/link/b"]


def test_a_user_gives_the_home_and_the_owner_but_limits_nothing(box):
    sh(box, "echo ada:x:1234:77::/home/ada:/bin/sh >>/etc/passwd; mkdir -m 700 /private; touch /private/f")
    assert box.files.write("notes", "a", user="ada").path == "/home/ada/notes"
    assert box.files.read("~/notes", user="ada") == "a"
    assert box.files.make_dir("/private/made", user="ada")
    box.files.write("/private/f", "b", user="ada")
    box.files.rename("notes", "/private/new/notes", user="ada")
    found = [(each.name, each.owner, each.group) for each in box.files.list("/private", user="ada")]
    assert found == [(name, "ada", "77") for name in ("f", "made", "new")]
    for call in (box.files.read, box.files.list, box.files.remove):
        with pytest.raises(AuthenticationException, match="invalid username 'nobody-such'"):
            call("/private", user="nobody-such")


def test_mistakes_are_the_exceptions_that_the_sdk_documents(box):
    files = box.files
    files.write("bad/file", "a")
    assert not files.make_dir("bad")
    for call in (
        files.read,
        files.get_info,
        files.list,
        files.watch_dir,
        lambda path: files.rename(path, "b"),
    ):
        with pytest.raises(FileNotFoundException):
            call("bad/none")
    for call in (files.list, files.make_dir, files.watch_dir):
        with pytest.raises(InvalidArgumentException):
            call("bad/file")
    for call in (files.read, lambda path: files.write(path, "a")):
        with pytest.raises(InvalidArgumentException):
            call("bad")
    with pytest.raises(InvalidArgumentException, match="empty"):
        files.remove("", user="root")
    with pytest.raises(InvalidArgumentException, match="4,096 bytes"):
        files.write("bad/file", "a", metadata={"a": "b" * 5000})


def test_several_files_arrive_in_one_form_whatever_their_size(box):
    contents = {"many/empty": b"", "many/large": os.urandom(300_000), "/tmp/many/x;y": b"\r\n--"}
    written = box.files.write_files([{"path": path, "data": data} for path, data in contents.items()])
    assert [each.path for each in written] == [
        "/workspace/many/empty",
        "/workspace/many/large",
        "/tmp/many/x;y",
    ]
    assert {path: box.files.read(path, format="bytes") for path in contents} == contents
    with pytest.raises(InvalidArgumentException, match="several files"):
        box.files.write_files([{"path": "many/a", "data": "1"}, {"path": "./many/a", "data": "2"}])


@pytest.mark.parametrize("zipped", [False, True])
def test_a_stream_goes_in_and_comes_out(box, zipped):
    data = os.urandom(100_000) + bytes(500_000)
    box.files.write("stream", io.BytesIO(data), gzip=zipped)
    with box.files.read("stream", format="stream", gzip=zipped) as stream:
        assert b"".join(stream) == data


@pytest.mark.parametrize("size", [10, 200_000])
def test_an_upload_that_is_cut_short_leaves_the_old_file(box, http, size):
    box.files.write("kept", "old")
    cut = gzip.compress(os.urandom(size))[:-4]
    answer = http.post(box.upload_url("kept"), content=cut, headers=BYTES | {"content-encoding": "gzip"})
    assert (answer.status_code, answer.json()["message"]) == (
        400,
        "the body is not valid gzip: it is cut short",
    )
    assert box.files.read("kept") == "old"


@pytest.mark.full
def test_a_full_disk_is_the_exception_for_that(create):
    box = create()
    sh(box, "mkdir /full && mount -t tmpfs -o size=8k none /full")
    for size in (30_000, 20_000_000):
        with pytest.raises(NotEnoughSpaceException):
            box.files.write("/full/file", bytes(size))


@pytest.mark.full
def test_a_listing_of_several_pages_is_whole(box):
    sh(box, "mkdir /pages; cd /pages; seq 10500 | xargs touch")
    listed = box.files.list("/pages", request_timeout=scaled(300))
    assert sorted(int(each.name) for each in listed) == list(range(1, 10501))


def test_a_watcher_has_each_change_as_soon_as_that_is_made(box):
    box.files.make_dir("watched")
    handle = box.files.watch_dir("watched", recursive=True, include_entry=True)
    box.files.write("watched/a", "1")
    assert changes(handle) == [("create", "a"), ("chmod", "a"), ("write", "a")]
    box.files.write("watched/a", "22")
    *_, last = events = handle.get_new_events()
    assert ([each.type.value for each in events], last.entry.size) == (["chmod", "write"], 2)
    box.files.write("watched/sub/b", "1")
    assert {("create", "sub"), ("write", "sub/b")} <= set(changes(handle))
    sh(box, "cd watched; mv a c; rm c")
    assert changes(handle) == [("rename", "a"), ("create", "c"), ("remove", "c")]
    box.files.remove("watched")
    assert changes(handle)[-1] == ("remove", ".")
    assert changes(handle) == []
    handle.stop()
    with pytest.raises(NotFoundException):
        handle.stop()


async def test_a_streamed_watch_calls_back(box):
    twin, seen = await AsyncSandbox.connect(box.sandbox_id), asyncio.Queue()
    await twin.files.make_dir("streamed")
    handle = await twin.files.watch_dir("streamed", seen.put_nowait, timeout=0)
    await twin.files.write("streamed/a", "1")
    events = [await asyncio.wait_for(seen.get(), scaled(60)) for _ in range(3)]
    assert [(each.type.value, each.name) for each in events] == [
        (kind, "a") for kind in ("create", "chmod", "write")
    ]
    await handle.stop()
    with pytest.raises(FileNotFoundException):
        await twin.files.watch_dir("streamed/none", seen.put_nowait)


@pytest.mark.full
def test_a_watcher_lasts_through_a_pause_and_says_when_it_has_missed_changes(create):
    box = create()
    sh(box, "mkdir /w; echo 20 >/proc/sys/fs/inotify/max_queued_events")
    handle = box.files.watch_dir("/w")
    sh(box, "mkdir /w/before")
    box.pause()
    box.connect(request_timeout=scaled(300))
    sh(box, "mkdir /w/after")
    assert changes(handle) == [("create", "before"), ("create", "after")]
    sh(box, "cd /w; seq 2000 | xargs mkdir")
    with pytest.raises(SandboxException, match="were missed"):
        handle.get_new_events()


def test_a_signed_url_downloads_a_file_or_a_range_that_no_browser_renders(box, http):
    box.files.write("page.html", "<script>0123")
    whole = http.get(url := box.download_url("page.html", use_signature_expiration=600))
    assert (whole.text, whole.headers["content-type"]) == ("<script>0123", "application/octet-stream")
    assert whole.headers["content-disposition"] == "attachment; filename*=utf-8''page.html"
    assert whole.headers["content-security-policy"] == "sandbox"
    part = http.get(url, headers={"range": "bytes=-4"})
    assert (part.status_code, part.text, part.headers["content-range"]) == (206, "0123", "bytes 8-11/12")
    assert http.get(url, headers={"range": "bytes=12-"}).status_code == 416


def test_a_signed_url_uploads_also_by_the_host_name_of_its_sandbox(box, http):
    url = box.upload_url("sent", user="root")
    for headers in ({}, {"host": box.get_host(49983)}):
        answer = http.post(
            url, data={"other": "x"}, files={"file": ("ignored", str(headers))}, headers=headers
        )
        assert answer.json() == [{"name": "sent", "path": "/root/sent", "type": "file"}]
        assert box.files.read("/root/sent") == str(headers)


def test_a_signature_grants_only_what_was_signed(box, http):
    box.files.write("signed", "a")
    url = httpx.URL(box.download_url("signed", use_signature_expiration=600))
    later = int(url.params["signature_expiration"]) + 1
    refused = [
        http.get(url.copy_set_param("path", "/etc/passwd")),
        http.get(url.copy_add_param("path", "/etc/passwd")),
        http.get(url.copy_set_param("signature_expiration", later)),
        http.get(url.copy_remove_param("signature_expiration")),
        http.get(url.copy_set_param("username", "root")),
        http.get(url, auth=("root", "")),
        http.get(url, headers={"e2b-sandbox-id": "sbx" + "0" * 25}),
        http.post(url, content="b", headers=BYTES),
    ]
    assert {(each.status_code, each.json()["message"]) for each in refused} == {(401, "invalid signature")}
    assert http.get(url.copy_remove_param("signature")).status_code == 401
    stat = url.copy_with(path="/filesystem.Filesystem/Stat")
    assert (
        http.post(stat, json={"path": "signed"}, headers={"e2b-sandbox-id": box.sandbox_id}).status_code
        == 401
    )
    expired = http.get(box.download_url("signed", use_signature_expiration=-5))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}
    assert http.get(url).text == "a"


def test_a_signed_url_acts_as_the_key_that_made_it_and_ends_with_that(front, box, http):
    box.files.write("audited", "a")
    token = front.call("POST", "/v1/tokens", json={"roles": ["submit"]})
    url = Sandbox.connect(box.sandbox_id, api_key=key_of_token(token["token"])).download_url("audited")
    assert http.get(url).text == "a"
    with front.client() as fleet:
        reads = [each for each in fleet.audit() if each.get("actor") == f"token {token['id']}"]
        assert [each["event"] for each in reads] == ["sandbox.read"]
        fleet.revoke_token(token["id"])
    assert http.get(url).status_code == 401
