import hashlib
import io
import os
import tarfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from sandfleet import InvalidRequest, TooLarge
from sandfleet.transfer.inputs import draft
from sandfleet.transfer.packing import pack
from sandfleet.transfer.shared_inputs import SharedInputs


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("project/empty").mkdir(parents=True)
    Path("project/run.sh").write_text("true")
    Path("project/run.sh").chmod(0o755)
    Path("outside").mkdir()
    Path("outside/private").write_text("not for the guest")


def packed(limit=2**20, **fields):
    _, [local] = draft({"command": "true", **fields})
    with ExitStack() as stack:
        found = pack(local, limit, stack)
        found.file.seek(0)
        data = found.file.read()
    assert (found.size, found.sha256) == (len(data), hashlib.sha256(data).hexdigest())
    return data


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("project", {"path": "project", "archive": True}),
        (Path("project"), {"path": "project", "archive": True}),
        (".", {"path": ".", "archive": True}),
        ("project/run.sh", {"path": "run.sh", "executable": True}),
        ({"source": "outside/private", "path": "in/"}, {"path": "in/private", "executable": False}),
        ({"source": "outside/private", "path": "/a/b"}, {"path": "/a/b", "executable": False}),
        ("s3://bucket/a/b.csv", {"path": "b.csv"}),
        ("s3://bucket/a/", {"path": "a"}),
    ],
)
def test_an_input_lands_where_cp_would_put_it(given, expected):
    [entry] = draft({"command": "true", "inputs": given})[0]["inputs"]
    del entry["source"]
    assert entry == expected


def test_a_folder_keeps_modes_and_links_and_follows_none():
    Path("project/link").symlink_to("../outside")
    os.mkfifo("project/fifo")
    data = packed(inputs=["project"])
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        members = {member.name: member for member in tar}
    assert list(members) == ["empty", "link", "run.sh"]
    assert (members["run.sh"].mode, members["link"].linkname) == (0o755, "../outside")
    assert b"not for the guest" not in data


def test_a_folder_packs_to_the_same_bytes_until_it_changes():
    first = packed(inputs=["project"])
    assert packed(inputs=["project"]) == first
    Path("project/run.sh").write_text("exit")
    assert packed(inputs=["project"]) != first


@pytest.mark.parametrize(
    ("touch", "in_a_batch", "dated"),
    [(None, False, True), ("yes", False, False), (None, True, False), ("false", True, True)],
)
def test_a_folder_keeps_its_times_unless_it_is_touched_as_in_a_batch(touch, in_a_batch, dated):
    def read():
        fields = {"command": "true", "inputs": [{"source": "project", "touch": touch}]}
        _, [local] = draft(fields, SharedInputs(watch=False).folders if in_a_batch else None)
        with ExitStack() as stack:
            return local.entry.get("touch", False), pack(local, 2**20, stack).sha256

    touched, before = read()
    for path in ("project/run.sh", "project/empty"):
        os.utime(path, (1000, 1000))
    assert (touched, read()[1] != before) == (not dated, dated)


def test_small_text_travels_in_the_job_and_the_rest_is_uploaded():
    files = {"small": "a", "half": "a" * 40_000, "past": "a" * 40_000, "bytes": b"\xff"}
    job, uploads = draft({"command": "true", "files": files, "stdin": "text"})
    assert (list(job["files"]), job["stdin"]) == (["small", "half"], "text")
    assert [local.entry["path"] for local in uploads] == ["past", "bytes"]


def test_standard_input_may_be_bytes_a_stream_or_long_text():
    assert packed(stdin=b"\xff") == packed(stdin=io.BytesIO(b"\xff")) == b"\xff"
    assert packed(stdin="é" * 70_000) == "é".encode() * 70_000


def test_the_callers_fields_stay_as_they_were():
    fields = {"command": "true", "inputs": [{"source": "project"}], "files": {"a": b"1"}}
    draft(fields)
    assert fields == {"command": "true", "inputs": [{"source": "project"}], "files": {"a": b"1"}}


@pytest.mark.parametrize("fields", [{"inputs": "project"}, {"inputs": "project/run.sh"}, {"stdin": b"1234"}])
def test_an_upload_past_the_limit_is_refused_before_it_is_sent(fields):
    with pytest.raises(TooLarge, match="upload limit"):
        packed(limit=3, **fields)


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"inputs": ["missing"]}, "input missing: No such file"),
        ({"inputs": ["fifo"]}, "neither a file nor a folder"),
        ({"inputs": ["a\0b"]}, "input a"),
        ({"inputs": [{"path": "a"}]}, "needs a `source`"),
        ({"inputs": 5}, "must be a list"),
        ({"stdin": io.StringIO()}, "binary mode"),
        ({"inputs": ["project"], "memory": "lots"}, "not a size"),
    ],
)
def test_a_mistake_is_named_before_anything_is_read(fields, says):
    os.mkfifo("fifo")
    with pytest.raises(InvalidRequest, match=says):
        draft({"command": "true", **fields})
