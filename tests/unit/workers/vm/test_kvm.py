import asyncio
from types import SimpleNamespace

import pytest

from sandfleet_workers.vm import kvm
from sandfleet_workers.vm.driver import AccelFault, VmFault
from sandfleet_workers.vm.kvm import KvmProbe, probe_kvm

KIT = SimpleNamespace(digest="k", tools=None)


class Host:
    """Stands in for the driver, the machines and the machine."""

    vmm, version = "qemu", "7.2.0"
    boots = 0
    outcome = None

    async def open(self, accel):
        return self

    async def boot(self, image, shape):
        self.boots += 1
        if self.outcome == "hang":
            await asyncio.Event().wait()
        if self.outcome:
            raise self.outcome
        return self

    async def sweep(self):
        pass

    destroy = sweep


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host()
    for name, text in (("DEVICE", ""), ("CPUINFO", "flags\t: fpu svm sse\n"), ("_BOOT_ID", "first")):
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(kvm, name, tmp_path / name)
    monkeypatch.setattr(kvm, "open_driver", host.open)
    monkeypatch.setattr(kvm, "MachineFactory", lambda *arguments, **options: host)
    return host


async def test_a_missing_device_or_cpu_flag_needs_no_boot(host, tmp_path):
    kvm.CPUINFO.write_text("flags\t: fpu svm_lock\n")
    assert "neither vmx nor svm" in (await probe_kvm(KIT, tmp_path)).reason
    kvm.DEVICE.unlink()
    assert "does not exist" in (await probe_kvm(KIT, tmp_path)).reason
    assert host.boots == 0


async def test_an_answer_holds_until_the_host_reboots_or_the_vmm_changes(host, tmp_path):
    assert (await probe_kvm(KIT, tmp_path)).usable
    host.outcome = AccelFault("internal error")
    assert (await probe_kvm(KIT, tmp_path)).usable
    host.version = "10.0.0"
    assert await probe_kvm(KIT, tmp_path) == KvmProbe(False, "internal error")
    host.outcome = None
    assert not (await probe_kvm(KIT, tmp_path)).usable
    kvm._BOOT_ID.write_text("second")
    assert (await probe_kvm(KIT, tmp_path)).usable


@pytest.mark.parametrize("outcome", ["hang", VmFault("the host's disk is full")])
async def test_a_passing_trouble_does_not_stick(host, tmp_path, outcome):
    host.outcome = outcome
    assert not (await probe_kvm(KIT, tmp_path, deadline_scale=0.001)).usable
    host.outcome = None
    assert (await probe_kvm(KIT, tmp_path)).usable
