import json
import os
import time

import pytest

from sandfleet_cli.embedded.layout import ask
from sandfleet_templates.kit import ensure_kit
from sandfleet_workers.vm.driver import Shape
from sandfleet_workers.vm.drivers import open_driver
from sandfleet_workers.vm.factory import MachineFactory
from tests.support import firecracker, vms
from tests.support.cluster import SMALL, clean_environment, sandfleet, vms_in, wait_for_output
from tests.support.processes import scaled, wait_until


def until_warm(host):
    """The ledger may still show the VM that the last job took, so look at the worker's processes too."""

    def warm():
        [worker] = ask(host.home, "/v1/workers")["workers"]
        return worker["warm"] and len(vms_in(host.home)) == 1

    wait_until(warm, "the pool to fill", 120)


def pooled(host, fleet, command):
    """Run a job in a VM that waited, paused, in the pool."""
    for _ in range(10):
        result = fleet.run(command, **SMALL)
        if result.start == "pool":
            return result
        until_warm(host)
    raise AssertionError("no job started from the pool")


def test_the_probe_accepts_kvm_only_where_a_guest_boots_on_it_and_doctor_says_why(vmm, accel, tmp_path):
    report = json.loads(sandfleet("doctor", "--json", env=clean_environment(home=tmp_path, vmm=vmm)).stdout)
    assert [check["detail"].split()[0] for check in report["checks"] if check["name"] == "vmm"] == [vmm]
    [kvm] = [check for check in report["checks"] if check["name"] == "kvm"]
    with open("/proc/cpuinfo") as cpuinfo:
        has_hardware = {"vmx", "svm"} & set(cpuinfo.read().split())
    if accel == "kvm" or (has_hardware and os.access("/dev/kvm", os.R_OK | os.W_OK)):
        assert (kvm["status"], kvm["detail"]) == ("ok", "a guest booted on KVM")
    else:
        cause = "neither vmx nor svm" if os.access("/dev/kvm", os.R_OK | os.W_OK) else "/dev/kvm"
        assert (kvm["status"], kvm["detail"].startswith("unusable"), cause in kvm["detail"]) == (
            "note",
            True,
            True,
        )


def test_a_job_takes_an_input_and_gives_an_artifact(vmm, accel, fleet, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "words").write_bytes(b"one\ntwo\n\xff")
    command = (
        "mkdir out; wc -c < in/words > out/size; cat in/words; dmesg | grep -c 'Hypervisor detected: KVM' >&2"
    )
    job = fleet.submit(f"{command}; true", inputs=[tmp_path / "in"], artifacts=["out"], **SMALL)
    result = job.wait()
    assert (result.state, result.stdout, result.accel) == ("succeeded", b"one\ntwo\n\xff", accel), (
        result.reason
    )
    assert result.vmm == vmm
    assert result.stderr == (b"1\n" if accel == "kvm" else b"0\n"), (
        "the guest itself sees another accelerator"
    )
    job.download(tmp_path)
    assert (tmp_path / "out" / "size").read_text() == "9\n"


def test_pooled_clones_have_the_hosts_time_and_entropy_of_their_own(host, fleet):
    randoms = set()
    for _ in range(3):
        before = time.time()
        seconds, random = pooled(host, fleet, "date +%s; head -c 16 /dev/urandom | md5sum").stdout.split()[:2]
        assert before - 1 <= int(seconds) <= time.time() + 1
        randoms.add(random)
    assert len(randoms) == 3


def test_a_timeout_keeps_the_output_and_kills_the_tree(fleet):
    command = "printf partial; touch early; (sleep 10000; touch late) & wait"
    result = fleet.run(command, timeout=scaled(3), artifacts=["*"], **SMALL)
    assert (result.state, result.stdout) == ("timed_out", b"partial")
    assert [artifact.path for artifact in result.artifacts] == ["early"]


def test_a_cancel_ends_the_vm(host, fleet):
    job = fleet.submit("echo started; sleep 10000", **SMALL)
    wait_for_output(job, b"started")
    with_job = vms_in(host.home)
    job.cancel()
    assert (job.wait().state, job.wait().stdout) == ("cancelled", b"started\n")
    wait_until(lambda: with_job - vms_in(host.home), "its VMM to end")


@pytest.mark.full
async def test_two_vcpus_of_the_chosen_model_work_after_a_boot_and_after_a_restore(vmm, accel, tmp_path):
    model, name = ("qemu64", "QEMU Virtual CPU") if vmm == "qemu" else ("host", "(AMD|Intel)")
    driver = await open_driver(vmm, accel=accel, cpu_model=model, **firecracker.settings())
    machines = MachineFactory(driver, ensure_kit(vms.cache()), tmp_path, deadline_scale=vms.DEADLINE_SCALE)
    on_each = "for mask in 1 2; do taskset $mask cut -d ' ' -f 39 /proc/self/stat; done"
    for start in (machines.boot, machines.restore):
        async with vms.holding(start(vms.stock("base"), Shape(2, 128, 64))) as machine:
            assert await vms.shell(machine, on_each) == "0\n1"
            assert await vms.shell(machine, f"grep -Ec 'name.*{name}' /proc/cpuinfo") == "2"
    await machines.close()
