"""Downloads from a server that reports whatever a lying guest might."""

import hashlib
import os
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandfleet import Client, JobStatus, SandfleetError, Undelivered

DATA = b"from the guest"
JOB = {
    "id": "job_1",
    "state": "succeeded",
    "exit_code": 0,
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


def download(target, *artifacts, content=lambda offset: DATA[offset:], job=(), **options):
    def answer(request):
        if "offset" in request.url.params:
            return httpx.Response(200, content=content(int(request.url.params["offset"])))
        return httpx.Response(200, json={**JOB, **dict(job), "artifacts": artifacts})

    with Client("http://fleet.test", token="any") as fleet:
        fleet._async._session.transport._http = httpx.Client(transport=httpx.MockTransport(answer))
        return fleet.job("job_1").download(target, **options)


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
    download(out, link("file", "../victim"), link("folder", ".."), outside_links=True)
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
                download(out, *artifacts, outside_links=True)
        assert (os.listdir(top), sorted(os.listdir(out.parent))) == (["near"], ["out", "victim"])
        assert victim.read_text() == "mine"


TARGETS = st.lists(st.sampled_from(["a", "b", "mine", ".", ".."]), min_size=1, max_size=4).map("/".join)
ENTRIES = st.builds(link, PATHS, TARGETS) | PATHS.map(folder)


def leads_out(path, root):
    return not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))


@settings(max_examples=100)
@given(st.lists(st.lists(ENTRIES, max_size=4), min_size=1, max_size=3))
def test_no_series_of_jobs_leaves_a_link_that_leads_out(jobs):
    with tempfile.TemporaryDirectory() as name:
        for artifacts in jobs:
            with suppress(Undelivered):
                download(name, *artifacts)
        assert [path for path in Path(name).rglob("*") if leads_out(path, name)] == []


@pytest.mark.parametrize(
    ("links", "made"),
    [
        ({"a": "/etc/passwd", "b": "../x", "d/c": "../../x", "e": "../out/f"}, []),
        ({"a": "b", "b": "c/passwd", "c": "/etc"}, []),
        ({"a": "d/up/..", "d/up": ".."}, ["d/up"]),
        ({"a": "mine/passwd", "b": "here/mine", "here": "."}, ["here"]),
        ({"a": "later/../x"}, []),
        ({"a": "b", "b": "a"}, []),
        ({"a": "mine/passwd", "mine": "d"}, ["a", "mine"]),
        ({"d/a": "../x", "b": "d/../d/a", "c": "b"}, ["d/a", "b", "c"]),
    ],
    ids=[
        "direct",
        "chain",
        "up from a link",
        "through ours",
        "up from nothing",
        "loop",
        "replaced",
        "inside",
    ],
)
def test_a_link_is_made_only_if_it_stays_inside(tmp_path, caplog, links, made):
    (out := tmp_path / "out").mkdir()
    (out / "mine").symlink_to(tmp_path)
    assert download(out, *(link(*pair) for pair in links.items())) == [out / path for path in made]
    assert [path for path in links if (out / path).is_symlink()] == made
    assert len(caplog.messages) == len(links) - len(made)


def test_an_old_file_does_not_pass_for_a_link_that_is_not_made(tmp_path):
    (tmp_path / "report").write_text("old")
    with pytest.raises(Undelivered, match=r"'report'.* is older"):
        download(tmp_path, link("report", "/tmp/report"))


def test_what_cannot_be_written_does_not_stop_the_rest(tmp_path):
    (tmp_path / "folder").mkdir()
    artifacts = [file("folder"), file("x" * 300), file("twice"), file("twice"), file("last")]
    with pytest.raises(Undelivered) as caught:
        download(tmp_path, *artifacts)
    assert len(caught.value.undelivered) == 3
    assert sorted(os.listdir(tmp_path)) == ["folder", "last", "twice"]


@pytest.mark.parametrize("path", ["..\\x", "C:x", "a/NUL", "con.txt", "a./b", "a ", "log:stream", "a?"])
def test_a_name_that_means_something_else_on_windows_is_refused_there(tmp_path, monkeypatch, path):
    assert download(tmp_path / "linux", file(path)) == [tmp_path / "linux" / path]
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(Undelivered, match="Windows allows no file"):
        download(tmp_path / "windows", file(path), file("console.txt"))
    assert os.listdir(tmp_path / "windows") == ["console.txt"]


@pytest.mark.parametrize(
    ("job", "says"),
    [
        ({"state": "cancelled", "exit_code": None}, "ended as cancelled before any artifacts"),
        (
            {"state": "timed_out", "reason": "slow; its artifacts were not all collected: lost"},
            "^its art.*lost$",
        ),
    ],
)
def test_a_job_whose_artifacts_were_not_collected_has_no_empty_download(tmp_path, job, says):
    with pytest.raises(Undelivered, match=says):
        download(tmp_path, job=job)


@pytest.mark.parametrize(
    ("path", "reason", "missing"),
    [
        ("report", "nothing matches this pattern", True),
        ("*.xml", "nothing matches this pattern", False),
        ("out/pipe", "it is a FIFO", False),
        ("a[1]", "withheld: it contains a secret", True),
        ("big", "this and all after it are past the size limit for artifacts", True),
    ],
)
def test_a_result_of_the_first_release_tells_what_is_missing_by_its_reason(path, reason, missing):
    status = JobStatus.model_validate({**JOB, "skipped_artifacts": [{"path": path, "reason": reason}]})
    assert status.undelivered == [f"the artifact {path} is missing: {reason}"] * missing


def test_a_vm_that_was_not_kept_and_a_rejected_export_are_undelivered():
    fields = {"reason": "its VM was not kept: no room", "export": "rejected", "artifacts": [file("a")]}
    assert JobStatus.model_validate({**JOB, **fields}).undelivered == [
        "the export of its artifacts was rejected",
        "its VM was not kept: no room",
    ]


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
