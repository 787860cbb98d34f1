"""Finds each registry's sites. Nothing that a guest sends, or that a tenant's image holds, adds to them."""

import asyncio
import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import httpx
import structlog

from sandfleet.errors import HostError
from sandfleet.models.spec.network import BUILT_IN_REGISTRIES
from sandfleet_store.runtime.settings import Settings

from .errors import PackageError
from .registries import yarn
from .registries.common import SharedCache
from .sites import Site, Sites
from .tasks import SingleFlight, off_loop
from .upstreams import host_apt, tool_defaults

log = structlog.get_logger()

# Release 0.1.0 pointed guests at this name, so it lives on in its snapshots' processes and in their files.
_OLD_HOST = "packages.sandfleet.internal"
_OLD_PATHS = {"pypi": "/_pypi/", "npm": "/", "apt": "/_apt/"}
_RETRY_AFTER = 30.0
_ASK_UPSTREAM_WITHIN = 15.0


class SiteDirectory:
    def __init__(self, settings: Settings, shared: SharedCache) -> None:
        self._settings, self._shared = settings, shared
        self._flights = SingleFlight()  # not the shared one, which a guest can fill
        self._found: dict[str, list[Site]] = {}
        self._good_until: dict[str, float] = {}

    async def sites(self, registries: Iterable[str]) -> Sites:
        found = await asyncio.gather(*map(self._sites_of, registries))
        return Sites(site for each in found for site in each)

    async def close(self) -> None:
        await self._flights.close()

    async def _sites_of(self, registry: str) -> list[Site]:
        if added := self._settings.registries.get(registry):
            return [Site.at(registry, each.url, part=each.url) for each in added]
        if registry not in BUILT_IN_REGISTRIES:
            raise HostError(f"The registry {registry} is not among this worker's `registries`.")
        if time.monotonic() >= self._good_until.get(registry, 0):
            await self._flights.join(registry, partial(self._find, registry))
        return self._found[registry]

    async def _find(self, registry: str) -> None:
        finding = {"pypi": self._pypi, "npm": self._npm, "apt": self._apt}[registry]()
        public, own = await asyncio.gather(finding, self._of_upstreams(registry))
        listed = self._settings.package_hosts.get(registry, ())
        given = [Site.at(registry, address, mirror=True) for address in listed]
        old = Site(registry, _OLD_HOST, _OLD_PATHS[registry], frozenset({80}))
        self._found[registry] = [*public, *given, *own, old]
        # An old template knows npm's own name, but not Yarn's.
        complete = any(site.part == yarn.RELEASES for site in public) if registry == "npm" else bool(public)
        self._good_until[registry] = math.inf if complete else time.monotonic() + _RETRY_AFTER
        if not complete:
            log.warning("a registry's public names are not all known; set package_hosts", registry=registry)

    async def _pypi(self) -> list[Site]:
        if not (found := await off_loop(partial(tool_defaults.pip, self._settings))):
            return []
        return [Site.at("pypi", each, links=found.files) for each in (found.site, found.files)]

    async def _npm(self) -> list[Site]:
        found = await off_loop(partial(tool_defaults.corepack, self._settings))
        if not found:
            with suppress(PackageError, TimeoutError):
                async with asyncio.timeout(_ASK_UPSTREAM_WITHIN):
                    await self._shared.load()
                    found = tool_defaults.read_corepack(await yarn.corepack_source(self._shared))
        if not found:
            default = await off_loop(partial(tool_defaults.npm, self._settings))
            return [Site.at("npm", default, links=default)] if default else []
        registries = [Site.at("npm", each, links=found.npm) for each in (found.npm, found.yarn)]
        return [*registries, Site.at("npm", found.yarn_releases, part=yarn.RELEASES)]

    async def _apt(self) -> list[Site]:
        hosts = set()
        for archive, url in await off_loop(host_apt.built_in):
            host = httpx.URL(url).host
            hosts |= {host, f"*.{host}"}  # Ubuntu's mirrors for countries and clouds
            if archive == "debian":
                hosts |= {f"{name}.{host.partition('.')[2]}" for name in ("ftp", "ftp*.*", "httpredir")}
        return [Site("apt", host) for host in sorted(hosts)]

    async def _of_upstreams(self, registry: str) -> list[Site]:
        """For a project whose own settings or lock file name the operator's mirror."""
        try:
            urls = await self._shared.upstream_urls(registry)
        except PackageError:  # each request will say why
            return []
        sites = []
        for part, url in urls.items():
            # PyPI's paths begin above its index, and apt's above the archive.
            tail = {"pypi": r"\+?simple/", "apt": re.escape(part) + "/"}.get(registry, "")
            if match := re.fullmatch(f"(.*/){tail}", url):
                sites.append(Site.at(registry, match[1], mirror=True))
        return [site for site in sites if not re.fullmatch(r"[0-9.]+|.*:.*", site.host)]
