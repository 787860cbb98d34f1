import asyncio
from contextlib import closing

import pytest

from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.network.egress_policy import ProtectedAddresses
from sandfleet_workers.network.gateway.access import EgressFailed
from sandfleet_workers.network.gateway.dialer import Dialer
from sandfleet_workers.network.outbound import proxy_for
from tests.support.internet import GREETING, Echo, Proxy


class Nowhere:
    async def protected(self):
        return ProtectedAddresses()


async def unknown(host, port):
    return []


async def test_a_name_that_only_the_operators_proxy_knows_is_reached_if_that_vets_it():
    with Echo("127.0.0.1") as echo, Proxy({"a.test": "127.0.0.1"}) as proxy:
        settings = Settings.load(egress_proxy=f"http://me:hunter2@127.0.0.1:{proxy.port}")
        with pytest.raises(EgressFailed, match="EGRESS_PROXY_VETS"):
            await Dialer(settings, Nowhere(), unknown).dial("a.test", echo.port, asyncio.Semaphore())
        dialer = Dialer(settings.model_copy(update={"egress_proxy_vets": True}), Nowhere(), unknown)
        with closing(await dialer.dial("a.test", echo.port, asyncio.Semaphore())) as wire:
            assert await wire.receive() == GREETING
        assert "Proxy-Authorization: Basic bWU6aHVudGVyMg==" in proxy.heads[0]
        with pytest.raises(EgressFailed, match="proxy answered 403"):
            await dialer.dial("b.test", echo.port, asyncio.Semaphore())
        with pytest.raises(EgressFailed, match="does not resolve"):
            await dialer.dial("inside", echo.port, asyncio.Semaphore())
        assert len(proxy.heads) == 2


def test_the_usual_variables_are_heeded(monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", "localhost, .near.test")
    proxies = [proxy_for(Settings.load(), host) for host in ("a.test", "a.near.test")]
    assert proxies == ["http://proxy.test:3128", None]
