"""What every driver must do, through the whole path, with each accelerator that works where the tests run.

tests/testhost/test_conformance.py runs this suite where this machine cannot: on KVM, and on QEMU 10.
"""

from contextlib import nullcontext

import pytest

from sandfleet_workers.vm.kvm import kvm_obstacle
from sandfleet_workers.vm.network import network_obstacle
from tests.support.cluster import Embedded
from tests.support.internet import Internet, need_network
from tests.support.processes import scaled


def pytest_generate_tests(metafunc):
    if "accel" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--accel")
        accels = [chosen] if chosen else ["tcg"] if kvm_obstacle() else ["tcg", "kvm"]
        metafunc.parametrize("accel", accels, scope="session")


@pytest.fixture(scope="session")
def outside(tmp_path_factory):
    with nullcontext() if network_obstacle() else Internet(tmp_path_factory.mktemp("internet")) as internet:
        yield internet


@pytest.fixture
def internet(outside):
    need_network()
    return outside


@pytest.fixture(scope="session")
def host(accel, outside, tmp_path_factory):
    """An embedded fleet. Only emulation is asked for: KVM has to be the probe's own choice."""
    settings = {"lease": scaled(20), "claim_within": scaled(3), "pool_size": 1, "idle_stop": 0}
    settings |= outside.settings if outside else {}
    with Embedded(tmp_path_factory.mktemp(accel), accel="tcg" if accel == "tcg" else "", **settings) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def fleet(host):
    with host.client() as client:
        yield client
