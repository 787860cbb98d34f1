"""Downloads from a server that reports whatever a lying guest might."""

import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandfleet import Client, SandfleetError

DATA = b"from the guest"
JOB = {
    "id": "job_1",
    "state": "succeeded",
    "tenant": "t",
    "command": "true",
    "template": "base@1",
    "priority": 50,
    "cpus": 1,
    "memory": 128,
    "disk": 64,
    "created_at": "2020-01-01T00:00:00Z",
}


def file(path, **more):
    return {"path": path, "size": len(DATA), "sha256": hashlib.sha256(DATA).hexdigest(), **more}


def link(path, target):
    return {"path": path, "kind": "link", "target": target}


def folder(path):
    return {"path": path, "kind": "folder", "mode": 0o755}


def download(target, *artifacts, content=lambda offset: DATA[offset:]):
    def answer(request):
        if "offset" in request.url.params:
            return httpx.Response(200, content=content(int(request.url.params["offset"])))
        return httpx.Response(200, json={**JOB, "artifacts": artifacts})

    with Client("http://fleet.test", token="any") as fleet:
        fleet._core.session.transport._http = httpx.Client(transport=httpx.MockTransport(answer))
        return fleet.job("job_1").download(target)


def test_modes_links_and_empty_folders_are_kept_but_not_set_uid(tmp_path):
    paths = download(tmp_path, link("a/now", "run"), file("a/run", mode=0o6755), folder("empty"))
    assert paths == [tmp_path / "a/now", tmp_path / "a/run", tmp_path / "empty"]
    assert (os.readlink(paths[0]), paths[1].read_bytes(), list(paths[2].iterdir())) == ("run", DATA, [])
    assert stat.S_IMODE(paths[1].stat().st_mode) == 0o755


@pytest.mark.parametrize("make", [file, folder, lambda path: link(path, "x")])
@pytest.mark.parametrize("path", ["../x", "a/../../x", "{tmp}/x", "", ".", "..", "a//x", "a\0x"])
def test_a_name_that_leaves_the_target_is_refused(tmp_path, make, path):
    with pytest.raises(SandfleetError, match="refusing the artifact"):
        download(tmp_path / "out", make(path.format(tmp=tmp_path)))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("target", [None, "", "a\0b"])
def test_an_impossible_link_is_refused(tmp_path, target):
    with pytest.raises(SandfleetError, match="no link can have its target"):
        download(tmp_path, link("a", target))


def test_a_link_from_an_earlier_job_is_replaced_or_refused_but_never_followed(tmp_path):
    out = tmp_path / "out"
    download(out, link("file", "../victim"), link("folder", ".."))
    download(out, file("file"))
    with pytest.raises(SandfleetError, match="links are never followed"):
        download(out, file("folder/victim"))
    assert list(tmp_path.iterdir()) == [out]


PATHS = st.lists(st.sampled_from(["a", "a", "b", "victim", ".."]), min_size=1, max_size=2).map("/".join)
LINKS = st.builds(link, PATHS, st.sampled_from(["..", "../victim", "../..", "a", "b/.."]))


@settings(max_examples=50)
@given(st.lists(st.lists(LINKS | PATHS.map(file) | PATHS.map(folder), max_size=3), min_size=2, max_size=4))
def test_no_series_of_jobs_changes_anything_outside_the_target(jobs):
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        out, victim = top / "near/out", top / "near/victim"
        out.mkdir(parents=True)
        victim.write_text("mine")
        for artifacts in jobs:
            with suppress(SandfleetError):
                download(out, *artifacts)
        assert (os.listdir(top), sorted(os.listdir(out.parent))) == (["near"], ["out", "victim"])
        assert victim.read_text() == "mine"


def test_damaged_bytes_leave_the_old_file_as_it_was(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(SandfleetError, match="is damaged"):
        download(tmp_path, file("a"), content=lambda offset: b"other bytes")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_a_broken_download_goes_on_where_it_stopped(tmp_path):
    def five_bytes_at_a_time(offset):
        yield DATA[offset : offset + 5]
        if offset + 5 < len(DATA):
            raise httpx.ReadError("connection reset")

    [path] = download(tmp_path, file("a"), content=five_bytes_at_a_time)
    assert path.read_bytes() == DATA
