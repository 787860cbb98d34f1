"""Runs the conformance suite on what this machine lacks."""

import os
import re
import subprocess
import sys

import pytest

from sandfleet_workers.vm.kvm import kvm_obstacle
from tests.support import firecracker
from tests.support.processes import scaled
from tests.testhost import build, qemu_10_folder, run_in_test_host

PYTEST = ["-m", "pytest", "-v", "--timeout=0", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"]
SLOWDOWN = 5  # by the test host's own clock

pytestmark = [pytest.mark.full, pytest.mark.timeout(0)]  # the runs below have deadlines of their own
without_kvm = pytest.mark.skipif(
    not kvm_obstacle(), reason="KVM works here, so the suite runs on it directly"
)


def assert_all_passed(code, output):
    print(output)
    assert code == 0
    assert re.search(r"= \d+ passed(, \d+ (deselected|warnings?))* in ", output), "a test was skipped"


def on_kvm(*, vmm="qemu", programs=None):
    argv = ["python", *PYTEST, "-p", "tests.testhost.early_failures", f"--vmm={vmm}", "--accel=kvm"]
    argv += ["--full", "tests/conformance"]
    env = {"SANDFLEET_DEADLINE_SCALE": str(scaled(SLOWDOWN))}
    assert_all_passed(*run_in_test_host(argv, env=env, programs=programs, timeout=scaled(4 * 3600)))


@without_kvm
def test_the_suite_passes_on_kvm_with_qemu_10():
    on_kvm()


@without_kvm
@pytest.mark.skipif(bool(firecracker.absence()), reason=f"Firecracker: {firecracker.absence()}")
def test_the_suite_passes_on_firecracker():
    on_kvm(vmm="firecracker", programs=firecracker.binaries())


def test_the_suite_passes_under_emulation_with_qemu_10():
    env = {**os.environ, "PATH": f"{qemu_10_folder()}{os.pathsep}{os.environ['PATH']}"}
    argv = [sys.executable, *PYTEST, "--accel=tcg", "--full", "tests/conformance"]
    argv += ["-k", "not jailed"]  # its libraries are in the cache, which a jail does not show
    done = subprocess.run(
        argv, env=env, cwd=build.PROJECT, capture_output=True, text=True, timeout=scaled(3600)
    )
    assert_all_passed(done.returncode, done.stdout + done.stderr)


def test_a_worker_offers_no_more_memory_than_its_cgroup_v2_allows():
    limit = "echo 800M > /sys/fs/cgroup/command/memory.max"
    offer = "from sandfleet_workers.host.capacity import host_memory; print(host_memory())"
    assert run_in_test_host(["sh", "-c", f"{limit}; python -c '{offer}'"], timeout=scaled(900)) == (
        0,
        "800\n",
    )
