"""The first release itself freezes a real guest, which today's code must continue."""

import hashlib
import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from sandfleet.models.local import config
from sandfleet_workers.vm.driver import Shape
from sandfleet_workers.vm.qemu import args
from tests.support.cluster import Embedded

RELEASE = "25f3a46"
PACKAGES = ("client", "store", "scheduler", "templates", "workers", "cli")
COUNT = "n=0; while :; do echo $((n += 1)) > /dev/shm/count; sleep 0.1; done"


@pytest.mark.parametrize(
    ("accel", "model", "digest"), [("tcg", "max", "6c5b929d29d18260"), ("kvm", "host", "71250125885ce0bd")]
)
def test_the_devices_that_name_a_platform_are_those_of_the_first_release(accel, model, digest):
    layout = args.machine(accel, model, Shape(1, 1, 1)) + args.devices(0, {}) + args.nic(0)
    assert hashlib.sha256(repr(layout).encode()).hexdigest()[:16] == digest


@pytest.fixture
def released(tmp_path):
    """An interpreter that finds that release's packages before ours."""
    archive = subprocess.run(
        ["git", "archive", RELEASE, *PACKAGES], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(source := tmp_path / "release", filter="data")
    path = ":".join(str(source / package) for package in PACKAGES)
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH={path} exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    return python


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_a_sandbox_that_the_first_release_froze_runs_on_with_its_memory_and_can_be_forked(released, tmp_path):
    home, cache = tmp_path / "home", config.cache() / f"release-{RELEASE}"
    with Embedded(home, python=released, cache=cache, accel="tcg", pool_size=0) as old:
        made = old.cli("sandbox", "create", "-t", "base", "--memory", "128M", check=True, timeout=1200)
        name = made.stdout.decode().strip()
        start = f"echo on disk > a; echo in memory > /dev/shm/b; setsid sh -c '{COUNT}' > /dev/null 2>&1 &"
        old.cli("sandbox", "exec", name, "--", "sh", "-c", start, check=True)
        old.cli("sandbox", "freeze", name, check=True)
    look = "cat a; cd /dev/shm; cat b; rm count; until test -s count; do sleep 0.1; done; ls /sys/module"
    with Embedded(home, accel="tcg", pool_size=0) as new, new.client() as fleet:
        box = fleet.get_sandbox(name)
        seen = box.exec(look, timeout="2m").stdout
        assert seen.startswith(b"on disk\nin memory\n")
        assert (b"virtio_blk" in seen, b"virtio_balloon" in seen) == (True, False), (
            "it is that release's guest"
        )
        box.freeze()
        [child] = box.fork(1)
        assert [each.exec(look, timeout="2m").stdout for each in (box, child)] == [seen, seen]
