import pytest

from sandfleet.errors import HostError
from sandfleet_templates import system


@pytest.fixture
def sbin(tmp_path, monkeypatch):
    """The only folder with programs, and not on PATH."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(system, "_SBIN", [str(tmp_path)])
    return tmp_path


def test_a_program_is_found_in_sbin_though_not_on_the_path(sbin):
    (sbin / "mke2fs").touch(0o755)
    assert system.program("mke2fs") == str(sbin / "mke2fs")


def test_a_missing_program_names_its_package_and_the_fix(sbin):
    with pytest.raises(HostError, match=r"qemu-img.*sandfleet setup.*qemu-utils"):
        system.program("qemu-img")


def test_each_missing_package_is_listed_once(sbin):
    for name in system.PROGRAMS.keys() - {"mke2fs", "debugfs", "qemu-img"}:
        (sbin / name).touch(0o755)
    assert system.missing_packages() == ["e2fsprogs", "qemu-utils"]
