"""The addresses at which a guest finds a registry."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

import httpx

from sandfleet.models.spec.network import WEB_PORTS


@dataclass(frozen=True)
class Site:
    registry: str
    host: str  # may hold `*`
    path: str = "/"
    ports: frozenset[int] = WEB_PORTS
    links: str | None = None  # the address that its answers point to, unless that is its own
    part: str = ""  # which of a registry's sites, where they serve different things
    mirror: bool = False  # an operator's name for it, and not a public one

    @classmethod
    def at(
        cls, registry: str, address: str, *, links: str | None = None, part: str = "", mirror: bool = False
    ) -> Self:
        """`address` is a URL, with or without its scheme."""
        url = httpx.URL(address if "://" in address else f"https://{address}")
        ports = frozenset({url.port}) if url.port and url.port not in WEB_PORTS else WEB_PORTS
        return cls(registry, url.raw_host.decode(), url.path.rstrip("/") + "/", ports, links, part, mirror)


class Sites:
    """Those of one VM. Of several at the same address, the first counts."""

    def __init__(self, sites: Iterable[Site] = ()) -> None:
        # Most paths could be npm's, so it comes last where registries share an address.
        self._sites = sorted(sites, key=lambda site: (-len(site.path), site.registry == "npm"))
        self.hosts = {site.host for site in self._sites}
        self.all_ports = {port for site in self._sites for port in site.ports}

    def ports(self, host: str) -> set[int]:
        return {port for site in self._sites if fnmatchcase(host, site.host) for port in site.ports}

    def find(self, host: str, path: str) -> list[Site]:
        """Those that a request may be for, the longest path first."""
        return [site for site in self._sites if path.startswith(site.path) and fnmatchcase(host, site.host)]
