"""What every driver must do, through the whole path, with each accelerator that works where the tests run.

tests/testhost/test_conformance.py runs this suite where this machine cannot: on KVM, and on QEMU 10.
Firecracker takes part wherever its binary is found.
"""

from contextlib import nullcontext

import pytest

from sandfleet_workers.network.namespace import network_obstacle
from sandfleet_workers.vm.kvm import kvm_obstacle
from tests.support import firecracker, vms
from tests.support.cluster import Embedded
from tests.support.internet import Internet, need_network
from tests.support.processes import scaled


def pytest_generate_tests(metafunc):
    if "platform" in metafunc.fixturenames:
        vmm, accel = map(metafunc.config.getoption, ("--vmm", "--accel"))
        accels = [accel] if accel else ["tcg"] if kvm_obstacle() else ["tcg", "kvm"]
        platforms = [pytest.param(("qemu", each), id=each) for each in accels if vmm != "firecracker"]
        if vmm != "qemu" and accel != "tcg":
            reason = firecracker.absence() or (kvm_obstacle() and "no KVM here, so it runs in the test host")
            mark = pytest.mark.skipif(bool(reason), reason=f"Firecracker: {reason}")
            platforms.append(pytest.param(("firecracker", "kvm"), id="firecracker", marks=mark))
        metafunc.parametrize("platform", platforms, scope="session")


def pytest_collection_modifyitems(items):
    def applies(item):
        if item.get_closest_marker("qemu_only"):
            return item.callspec.params["platform"][0] == "qemu"
        return not item.get_closest_marker("second_vmm") or item.callspec.params["platform"][0] != "qemu"

    items[:] = filter(applies, items)


@pytest.fixture(scope="session")
def vmm(platform):
    return platform[0]


@pytest.fixture(scope="session")
def accel(platform):
    return platform[1]


@pytest.fixture(scope="session")
async def machines(vmm, accel, tmp_path_factory):
    """In a folder that is too long for a socket's address."""
    machines = await vms.open_machines(tmp_path_factory.mktemp(vmm) / ("a long, odd: name=" * 8), vmm, accel)
    yield machines
    await machines.close()


@pytest.fixture
async def machine(machines):
    async with vms.holding(machines.restore(vms.stock("base"), vms.SMALL)) as machine:
        yield machine


@pytest.fixture(scope="session")
def outside(tmp_path_factory):
    with nullcontext() if network_obstacle() else Internet(tmp_path_factory.mktemp("internet")) as internet:
        yield internet


@pytest.fixture
def internet(outside):
    need_network()
    return outside


@pytest.fixture(scope="session")
def host(vmm, accel, outside, tmp_path_factory):
    """An embedded fleet. Only emulation is asked for: KVM has to be the probe's own choice."""
    settings = {"lease": scaled(20), "claim_within": scaled(3), "pool_size": 1, "idle_stop": 0}
    settings |= {"vmm": vmm, **(outside.settings if outside else {})}
    with Embedded(tmp_path_factory.mktemp(accel), accel="tcg" if accel == "tcg" else "", **settings) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def fleet(host):
    with host.client() as client:
        yield client
