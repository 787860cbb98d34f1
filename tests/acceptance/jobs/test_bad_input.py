"""Each mistake gets one message that names its cause, and leaves nothing behind."""

import shutil

import pytest

from tests.support.cluster import Embedded, processes_in
from tests.support.embedded import assert_one_message


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("arguments", "causes"),
    [
        (["run", "--memory", "lots", "true"], ["memory", "'lots' is not a size"]),
        (["run", "--input", "no-such-folder", "true"], ["no-such-folder", "No such file"]),
        (["run", "--out", "/dev/null/out", "true"], ["--out", "not a folder"]),
        (["up", "--slots", "0"], ["--slots"]),
    ],
    ids=["bad size", "missing input", "bad out", "bad capacity"],
)
def test_a_mistake_in_the_flags_does_not_even_start_a_fleet(tmp_path, arguments, causes):
    with Embedded(tmp_path / "home") as fleet:
        assert_one_message(fleet.cli(*arguments, cwd=tmp_path), *causes)
        assert not processes_in(tmp_path)
        assert not files_in(tmp_path)


@pytest.mark.parametrize(
    ("flags", "causes"),
    [
        (["-t", "cdoe"], ["no template 'cdoe'", "Did you mean 'code'"]),
        (["--memory", "900T"], ["too large", "of memory"]),
        (["--disk", "900000G"], ["too large", "of disk"]),
    ],
    ids=["unknown template", "too much memory", "too much disk"],
)
def test_a_job_that_the_fleet_cannot_run_is_not_queued(embedded, sdk, flags, causes):
    assert_one_message(embedded.cli("run", "-l", "refused=yes", *flags, "true"), *causes)
    assert not list(sdk.jobs(labels={"refused": "yes"}))


def test_an_unknown_job_is_named(embedded):
    assert_one_message(embedded.cli("logs", "job_unknown"), "job_unknown")


def test_a_missing_system_package_is_named_with_its_remedy(tmp_path):
    (programs := tmp_path / "bin").mkdir()
    for name in ("qemu-img", "redis-server", "mmdebstrap", "newuidmap", "lz4"):
        (programs / name).symlink_to(shutil.which(name))
    with Embedded(tmp_path / "home") as fleet:
        fleet.env["PATH"] = str(programs)
        assert_one_message(fleet.cli("run", "true"), "missing: qemu-system-x86;", "sandfleet setup")
        doctor = fleet.cli("doctor")
        assert (doctor.returncode, b"missing: qemu-system-x86;" in doctor.stdout) == (1, True)
        assert not processes_in(fleet.home)
        assert not files_in(fleet.home)
