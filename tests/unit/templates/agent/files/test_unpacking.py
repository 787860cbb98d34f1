import contextlib
import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet_templates.agent.files.unpacking import Extractor
from sandfleet_templates.agent.server import CallRefused
from sandfleet_templates.agent.system.users import GuestUser
from tests.support.vms import archive

ME = GuestUser(os.getuid(), os.getgid(), (), "/")
LONG = "d" * 90 + "/" + "ü" * 40


def unpack(data, root, step=1000, now=None):
    with contextlib.closing(Extractor(str(root), ME, now)) as extractor:
        for start in range(0, len(data), step):
            extractor.feed(data[start : start + step])
        extractor.finish()


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("step", [1, 511, 1 << 20])
def test_each_format_unpacks_however_it_is_split(tmp_path, format, step):
    data = archive(
        ("./folder", b"", {"type": tarfile.DIRTYPE, "mode": 0o750, "mtime": 100}),
        ("folder/file", b"x" * 513, {"mode": 0o755, "mtime": 200}),
        (LONG, b"long", {}),
        ("/empty", b"", {}),
        ("soft", b"", {"type": tarfile.SYMTYPE, "linkname": "folder/file"}),
        ("hard", b"", {"type": tarfile.LNKTYPE, "linkname": "folder/file"}),
        format=format,
    )
    unpack(data, tmp_path, step)
    stats = [(tmp_path / name).stat() for name in ("folder", "hard")]
    assert [(status.st_mode & 0o7777, status.st_mtime) for status in stats] == [(0o750, 100), (0o755, 200)]
    assert [(tmp_path / name).read_bytes() for name in ("soft", LONG, "empty")] == [b"x" * 513, b"long", b""]
    assert (tmp_path / "soft").is_symlink()
    assert (tmp_path / "hard").samefile(tmp_path / "folder/file")


def test_a_file_replaces_a_link_and_a_folder_that_was_there_keeps_its_mode(tmp_path):
    tmp_path.chmod(0o1777)
    (tmp_path / "other").write_text("kept")
    (tmp_path / "name").symlink_to("other")
    unpack(archive((".", b"", {"type": tarfile.DIRTYPE, "mode": 0o700}), ("name", b"new", {})), tmp_path)
    assert [(tmp_path / name).read_text() for name in ("other", "name")] == ["kept", "new"]
    assert tmp_path.stat().st_mode & 0o7777 == 0o1777


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (archive(("../out", b"", {})), "leads out"),
        (archive(("pipe", b"", {"type": tarfile.FIFOTYPE})), "not a file"),
        (archive(("file", b"x" * 2000, {}))[:1500], "cut short"),
        (b"", "cut short"),
        (b"\x1f\x8b" + b"z" * 1000, "not a plain tar"),
    ],
    ids=["parent", "fifo", "cut", "empty", "compressed"],
)
def test_a_bad_archive_is_refused(tmp_path, data, cause):
    with pytest.raises(CallRefused, match=cause):
        unpack(data, tmp_path / "root")
    assert os.listdir(tmp_path) == ["root"]


@given(st.integers(0, 2500), st.binary(min_size=1, max_size=8))
def test_a_garbled_archive_ends_and_stays_inside_its_folder(position, noise):
    data = bytearray(archive((LONG, b"content", {"mtime": 1.5}), ("b", b"", {})))
    data[position : position + len(noise)] = noise
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(CallRefused, ValueError, OSError):
            unpack(bytes(data), Path(folder, "root"))
        assert os.listdir(folder) == ["root"]


def test_with_a_time_only_what_is_new_or_changed_gets_it(tmp_path):
    before = {"same": b"a" * 2000, "edited": b"a" * 2000, "longer": b"a", "linked": b"a"}
    unpack(archive(*((name, data, {"mtime": 100}) for name, data in before.items())), tmp_path)
    (tmp_path / "linked").rename(tmp_path / "target")
    (tmp_path / "linked").symlink_to("target")
    after = before | {"edited": b"a" * 1999 + b"b", "longer": b"aa", "new": b""}
    unpack(archive(*((name, data, {"mtime": 5}) for name, data in after.items())), tmp_path, now=200.5)
    assert {name: (tmp_path / name).read_bytes() for name in after} == after
    times = {name: (tmp_path / name).lstat().st_mtime for name in after}
    assert times == dict.fromkeys(after, 200.5) | {"same": 100}
