import os
import re
from pathlib import Path

import pytest

from sandfleet_workers.jail.cgroups import ProcessCgroups
from sandfleet_workers.jail.spawner_main import JAILER_CAPABILITIES, OWN_FOLDER
from tests.support import vms
from tests.support.cluster import SMALL, vms_in
from tests.support.internet import GREETING
from tests.support.processes import wait_until


def status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


@pytest.mark.full
def test_egress_reaches_what_is_allowed_and_nothing_else_also_after_a_freeze(fleet, internet):
    port = internet.echo.port
    script = f"wget -qO- http://a.test/; echo hi | nc a.test {port}; wget -qO- http://b.test/ || echo denied"
    expected = f"{internet.address}\n".encode() + GREETING + b"hi\ndenied\n"
    with fleet.sandbox(network={"allow": ["a.test", f"a.test:{port}"]}, idle_timeout=0, **SMALL) as box:
        assert box.exec(script).stdout == expected
        box.freeze()
        assert box.exec(script).stdout == expected
    assert "b.test" not in internet.names.asked


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can set the jail up")
def test_each_vmm_is_jailed_and_held_by_a_cgroup_of_its_own(vmm, host, fleet):
    with fleet.sandbox(idle_timeout=0, **SMALL) as one, fleet.sandbox(idle_timeout=0, **SMALL) as other:
        names = [box.exec("hostname").stdout.decode().strip() for box in (one, other)]
        pids = [pid for pid in vms_in(host.home) if any(name in _argv(pid) for name in names)]
        assert len({0, *(int(status(pid)["Uid"][0]) for pid in pids)}) == 3
        for kind in ("mnt", "pid", "net", "ipc"):
            assert len({os.readlink(f"/proc/{pid}/ns/{kind}") for pid in ("self", *pids)}) == 3
        groups = [_assert_jailed(vmm, pid, host.home) for pid in pids]
    assert groups[0] != groups[1]
    wait_until(lambda: not any(folder.exists() for group in groups for folder in group), "its cgroup to go")


@pytest.mark.full
async def test_a_guest_gets_no_nested_virtualisation_and_its_pages_are_never_merged(machines, machine):
    async with vms.holding(machines.boot(vms.stock("base"), vms.SMALL)) as booted:
        for each in (machine, booted):
            flags = set((await vms.shell(each, "grep ^flags /proc/cpuinfo")).split())
            assert flags & {"sse2", "vmx", "svm"} == {"sse2"}
            areas = re.findall(r"^VmFlags:(.*)", Path(f"/proc/{each.pid}/smaps").read_text(), re.MULTILINE)
            assert {flag for area in areas for flag in area.split()} & {"wr", "mg"} == {"wr"}


def _argv(pid):
    return Path(f"/proc/{pid}/cmdline").read_text()


def _assert_jailed(vmm, pid, home):
    found, root = status(pid), Path(f"/proc/{pid}/root")
    assert (found["Seccomp"], found["NoNewPrivs"], found["Groups"]) == (["2"], ["1"], [])
    assert {int(found[name][0], 16) for name in ("CapEff", "CapPrm", "CapInh", "CapAmb")} == {0}
    # Firecracker's jailer starts as root, and has no way to give up what it could once have had.
    bound = sum(1 << capability for capability in JAILER_CAPABILITIES) if vmm == "firecracker" else 0
    assert int(found["CapBnd"][0], 16) == bound
    environ = Path(f"/proc/{pid}/environ").read_text()
    assert re.fullmatch(r"(SANDFLEET_VM=\w+\0G_SLICE=always-malloc\0)?", environ)
    assert not any((root / name).exists() for name in ("etc/passwd", "proc", "sys", "bin/sh"))
    inside = root / home.relative_to("/")
    assert [path.name for path in inside.iterdir()] == ["worker"], "it sees the fleet's key or its store"
    [folder] = [*inside.glob("worker/machines/vms/*"), *root.glob(OWN_FOLDER)]  # and no other VM's
    assert (folder.stat().st_uid, folder.stat().st_mode & 0o022) == (0, 0), "it can plant links there"
    group = ProcessCgroups.of(pid)
    names = ["memory.max", "cpu.max"] if group.version == 2 else ["memory.limit_in_bytes", "cpu.cfs_quota_us"]
    memory, cpu = ((group.folders[name.partition(".")[0]] / name).read_text().split()[0] for name in names)
    assert (128 << 20 < int(memory) < 1 << 30, cpu) == (True, "150000")
    members = (group.folders["pids"] / "cgroup.procs").read_text().split()
    assert list(filter(_argv, members)) == [str(pid)]  # KVM adds a thread of the kernel's
    return group.distinct
