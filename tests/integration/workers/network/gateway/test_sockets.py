import os
from contextlib import aclosing, closing

from sandfleet.models.spec.network import Network, PackageRules
from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.network.gateway import GatewayFactory, NetworkAccess, name_service
from sandfleet_workers.network.namespace import GuestNetwork
from tests.support.internet import need_network


async def no_workers():
    return []


async def test_a_flood_of_names_cannot_make_the_gateway_open_ever_more_sockets(tmp_path, monkeypatch):
    need_network()
    monkeypatch.setattr(name_service, "MOST_NAMES", 8)
    access = NetworkAccess(Network(allow=["a.test", "*.many.test:1"]), None, PackageRules(), [], b"", print)
    with closing(GuestNetwork()) as network:
        async with (
            aclosing(GatewayFactory(Settings.load(), tmp_path, no_workers)) as gateways,
            gateways.open(network, access, None) as gateway,
        ):
            first, before = gateway._look_up("a.test"), len(os.listdir("/proc/self/fd"))
            for number in range(2 * name_service.MOST_NAMES):
                assert gateway._look_up(f"{number}.many.test")
            assert gateway._look_up("a.test") == first
            assert len(os.listdir("/proc/self/fd")) <= before
