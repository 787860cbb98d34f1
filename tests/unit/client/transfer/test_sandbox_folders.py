import io
import tarfile

import pytest

from sandfleet import SandfleetError
from sandfleet.transfer.sandbox_files import unpack
from tests.support.vms import archive


def link(name, target, kind=tarfile.SYMTYPE):
    return name, b"", {"type": kind, "linkname": target}


def test_files_folders_and_links_arrive_without_special_files_or_setuid(tmp_path):
    members = [
        (".", b"", {"type": tarfile.DIRTYPE}),
        ("./empty", b"", {"type": tarfile.DIRTYPE, "mode": 0o755}),
        ("bin/run", b"#!", {"mode": 0o4755}),
        ("pipe", b"", {"type": tarfile.FIFOTYPE}),
        link("dangling", "nowhere"),
    ]
    unpack(io.BytesIO(archive(*members)), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bin", "dangling", "empty"]
    assert (tmp_path / "bin/run").read_bytes() == b"#!"
    assert (tmp_path / "bin/run").stat().st_mode & 0o7777 == 0o755
    assert str((tmp_path / "dangling").readlink()) == "nowhere"


@pytest.mark.parametrize(
    "members",
    [
        lambda outside: [("../outside/file", b"x", {})],
        lambda outside: [(f"{outside}/file", b"x", {})],
        lambda outside: [link("way", str(outside)), ("way/file", b"x", {})],
        lambda outside: [link("way", str(outside)), link("way/file", "x")],
        lambda outside: [link("copy", f"{outside}/kept", tarfile.LNKTYPE), ("copy", b"x", {})],
    ],
    ids=["dots", "absolute", "file below a link", "link below a link", "hard link"],
)
def test_a_lying_guest_touches_nothing_outside_the_target(members, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("kept")
    with pytest.raises(SandfleetError):
        unpack(io.BytesIO(archive(*members(outside))), tmp_path / "target")
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"kept": "kept"}


def test_an_archive_that_is_cut_short_leaves_no_half_file(tmp_path):
    with pytest.raises(SandfleetError, match="refusing"):
        unpack(io.BytesIO(archive(("file", bytes(5000), {}))[:3000]), tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_an_archive_that_is_cut_between_two_files_is_no_success(tmp_path):
    whole = archive(("a", b"x", {}), ("b", b"x", {}), format=tarfile.GNU_FORMAT)
    with pytest.raises(SandfleetError, match="cut short"):
        unpack(io.BytesIO(whole[:1024]), tmp_path)
