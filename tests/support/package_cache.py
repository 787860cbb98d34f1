"""A worker's package cache on loopback, for tests that need no VM."""

import asyncio
from contextlib import AsyncExitStack

import httpx

from sandfleet.models.spec.network import BUILT_IN_REGISTRIES, PackageRules
from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.network.address_discovery import AddressDiscovery
from sandfleet_workers.network.packages import PackageAccess, PackageCache

HOSTS = {"pypi": ["registry.test/pypi"], "npm": ["registry.test/npm"], "apt": ["registry.test/apt"]}


async def workers():
    return ["10.0.0.7:8701"]


class _ToPort(httpx.AsyncHTTPTransport):
    """Whatever host a URL names, it goes to the cache, as in a guest."""

    def __init__(self, port):
        super().__init__()
        self._port = port

    async def handle_async_request(self, request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=self._port)
        return await super().handle_async_request(request)


class LocalCache(AsyncExitStack):
    def __init__(self, folder, **settings):
        super().__init__()
        self.settings = Settings.load(**{"egress_proxy": "none", "package_hosts": HOSTS, **settings})
        self.cache = PackageCache(self.settings, folder / "cache", AddressDiscovery(self.settings, workers))
        self.push_async_callback(self.cache.close)

    async def guest(self, rules=None, enabled=BUILT_IN_REGISTRIES, private=(), scheme="https"):
        """An HTTP client, with the `records` of what it was served and denied."""
        records, sites = [], await self.cache.sites(enabled)
        access = PackageAccess(enabled, sites, PackageRules.parse(rules or {}), records.append, private)
        server = await asyncio.start_server(
            lambda *ends: self.cache.serve(*ends, access, scheme), "127.0.0.1"
        )
        self.callback(server.close)
        transport = _ToPort(port := server.sockets[0].getsockname()[1])
        client = httpx.AsyncClient(base_url="https://registry.test", transport=transport, timeout=60)
        client.records, client.sites, client.address = records, sites, f"http://127.0.0.1:{port}"
        return await self.enter_async_context(client)
