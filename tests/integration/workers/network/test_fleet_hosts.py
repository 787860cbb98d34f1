"""A worker learns from Redis where the hosts are that its own settings do not name."""

import asyncio
import os
import shutil
from functools import partial
from ipaddress import ip_address, ip_network

import pytest

from sandfleet_store.ledger import Ledger
from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.network.address_discovery import AddressDiscovery, fleet_hosts
from sandfleet_workers.network.egress_policy import refusal
from tests.support.cluster import SANDFLEET, clean_environment
from tests.support.processes import scaled
from tests.support.redis import RedisServer, SentinelGroup
from tests.support.stand_in import eventually

SERVER = ip_address("10.1.0.9")


async def protected(url):
    ledger = Ledger(url, timeout=scaled(30))
    try:
        settings = Settings.load(redis_url=url, egress_proxy="none")
        return await AddressDiscovery(settings, partial(fleet_hosts, ledger)).protected()
    finally:
        await ledger.close()


@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="it needs root and iproute2")
async def test_the_host_of_a_server_is_closed_to_a_broad_grant(tmp_path_factory):
    async def known():
        return SERVER in (await protected(redis.url)).hosts

    folder = tmp_path_factory.mktemp("host")
    # The server's host is a network namespace with no link. Nothing is sent to its address.
    host = [
        "unshare",
        "--net",
        "sh",
        "-ec",
        f'ip link set lo up; ip address add {SERVER} dev lo; exec "$@"',
        "-",
    ]
    with RedisServer(folder, unix=True) as redis:
        env = clean_environment(
            redis_url=redis.url, store_url=folder.as_uri(), fleet_key="k" * 32, home=folder
        )
        server = await asyncio.create_subprocess_exec(*host, *SANDFLEET, "server", env=env)
        try:
            await eventually(known)
        finally:
            server.kill()
            await server.wait()
        found = await protected(redis.url)
    assert refusal(SERVER, 443, found, [ip_network("10.0.0.0/8")], [])
    assert not refusal(SERVER, 443, found, [ip_network(SERVER)], [])


async def test_an_address_that_no_server_announces_any_more_is_dropped(tmp_path):
    with RedisServer(tmp_path) as redis:
        ledger = Ledger(redis.url, timeout=scaled(30))
        await ledger.servers.announce(["10.1.0.1"], keep=0)
        await ledger.servers.announce(["10.1.0.2"], keep=3600)
        await ledger.servers.announce([], keep=3600)
        assert await ledger.servers.addresses() == ["10.1.0.2"]
        await ledger.close()


async def test_the_master_and_replica_behind_sentinels_are_known(tmp_path):
    with SentinelGroup(tmp_path, down_after=600) as group:
        found = await protected(group.url)
    assert {(ip_address(each.bind), each.port) for each in group.servers} <= found.services
