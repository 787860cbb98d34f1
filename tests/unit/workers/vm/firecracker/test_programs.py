import pytest

from sandfleet import HostError
from sandfleet_cli.host import doctor
from sandfleet_workers.jail import jail
from sandfleet_workers.vm.drivers import open_driver
from sandfleet_workers.vm.firecracker.programs import find_firecracker, find_jailer


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Programs that only tell a version."""
    monkeypatch.setattr("sandfleet_templates.system.search_path", lambda: str(tmp_path))

    def install(name, says):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\necho '{says}'\n")
        path.chmod(0o755)
        return path

    return install


@pytest.mark.parametrize("version", ["1.16.1", "1.16.10", "1.17.0-dev", "2.0.0"])
def test_it_is_found_on_path(install, version):
    path = install("firecracker", f"Firecracker v{version}")
    assert find_firecracker(None) == (str(path), version)


@pytest.mark.parametrize("version", ["1.16.0", "1.9.9", "0.25.2"])
def test_an_older_version_is_refused(install, version):
    with pytest.raises(HostError, match=f"is Firecracker {version}; install 1.16.1 or later"):
        find_firecracker(install("firecracker", f"Firecracker v{version}"))


def test_a_setting_comes_first_and_brings_the_jailer_of_its_release(install):
    install("firecracker", "Firecracker v1.17.0")
    install("jailer", "Jailer v1.17.0")
    firecracker = find_firecracker(install("release/firecracker-v1.16.1-x86_64", "Firecracker v1.16.1"))
    with pytest.raises(HostError, match=r"is version 1.17.0; install the jailer of version 1.16.1"):
        find_jailer(None, firecracker)
    jailer = install("release/jailer-v1.16.1-x86_64", "Jailer v1.16.1")
    assert find_jailer(None, firecracker) == (str(jailer), "1.16.1")


def test_a_wrong_setting_is_named(install, tmp_path):
    with pytest.raises(HostError, match=r"cannot run .*absent: No such file.*SANDFLEET_FIRECRACKER"):
        find_firecracker(tmp_path / "absent")
    with pytest.raises(HostError, match="is not firecracker, as it says `Jailer"):
        find_firecracker(install("jailer", "Jailer v1.16.1"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"accel": "tcg"}, "needs KVM"),
        ({"accel": "kvm", "cpu_model": "EPYC"}, "cannot have the model 'EPYC'"),
    ],
)
async def test_what_only_qemu_can_do_is_refused(options, words):
    with pytest.raises(HostError, match=words):
        await open_driver("firecracker", **options)


def test_doctor_names_each_thing_that_is_missing(install, monkeypatch):
    def findings():
        return {found.name: f"{found.status}: {found.detail}" for found in doctor.examine()}

    for name in ("FIRECRACKER", "JAILER", "ACCEL", "URL"):
        monkeypatch.delenv(f"SANDFLEET_{name}", raising=False)
    monkeypatch.setenv("SANDFLEET_VMM", "firecracker")
    monkeypatch.setenv("SANDFLEET_HOME", str(install("mke2fs", "").parent))
    monkeypatch.setattr(doctor, "kvm_obstacle", lambda: "there is none")
    found = findings()
    assert found["vmm"].startswith("problem: the program firecracker is missing; put `firecracker`")
    assert found["kvm"].startswith("problem: unusable: there is none. Firecracker runs on nothing else")
    install("firecracker", "Firecracker v1.16.1")
    found = findings()
    assert found["vmm"] == "ok: firecracker 1.16.1"
    assert "the program jailer is missing" in found["jail"]
    assert found["network"].startswith("note: jobs with `network` are refused")


@pytest.mark.parametrize(
    ("complaint", "remedy"),
    [
        ("Failed to exec into Firecracker: No such file or directory (os error 2)", "install a statically"),
        ("Failed to unshare into new mount namespace: Operation not permitted", "let the worker make"),
    ],
)
def test_a_jailer_that_fails_gets_the_remedy_for_its_complaint(monkeypatch, complaint, remedy):
    def fail(*_):
        raise OSError(complaint)

    monkeypatch.setattr(jail, "_lack_of_privilege", lambda: None)
    monkeypatch.setattr(jail.ProcessCgroups, "of", fail)
    monkeypatch.setattr(jail, "_test_run", fail)
    reason = jail.open_jail(["firecracker", "--version"], jailer="jailer").missing["user"]
    assert reason.startswith(f"firecracker does not run in it ({complaint}); {remedy}")
