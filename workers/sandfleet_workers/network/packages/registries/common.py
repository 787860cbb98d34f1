"""What all registries have in common."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from sandfleet.models.spec.units import MIB
from sandfleet_store.runtime.registries import serves_images
from sandfleet_store.runtime.settings import Settings

from ...address_discovery import AddressDiscovery
from ..downloads import Downloads, SizeLimit
from ..errors import PackageDenied, PackageError
from ..file_cache import CachedFile, FileCache
from ..indexes import IndexCache
from ..tasks import SingleFlight, off_loop
from ..upstreams.client import Upstream
from ..upstreams.discovery import find_sources
from ..upstreams.image_registry import ImageUpstream
from ..upstreams.source import UpstreamSource, how_to_grant, setting_of

_RETRY_AFTER = 30.0
_Upstreams = dict[bool, Upstream]  # of one source, by whether the tenant may use its login


class PackageRequest(NamedTuple):
    """All that is taken from a guest's request. Each part has matched a strict pattern."""

    name: str | None  # None for apt's own lists
    version: str | None = None
    file: str | None = None  # None for the package's index
    archive: str = ""  # apt's, or the site of an added registry
    path: str = ""  # which document, where the above does not say


@dataclass
class IndexPage:
    """An index as one guest sees it. Whoever gets it closes it."""

    content_type: str
    source: CachedFile | None
    pieces: Iterator[bytes]
    headers: dict[str, str] = field(default_factory=dict)

    def close(self) -> None:
        if self.source:
            self.source.file.close()


class SharedCache:
    """What all guests of a worker share."""

    def __init__(self, settings: Settings, store: FileCache, discovery: AddressDiscovery) -> None:
        self.store = store
        self.flights = SingleFlight()
        self.indexes = IndexCache(store, self.flights)
        limit = SizeLimit(settings.max_package * MIB, "the worker's max_package")
        if settings.package_cache <= settings.max_package:
            limit = SizeLimit(settings.package_cache * MIB, "the worker's package_cache")
        self.downloads = Downloads(store, limit)
        self.added = settings.registries
        self.apt_suites: dict[str, list[str]] = {}  # by upstream, those that guests have asked for
        self._settings, self._discovery = settings, discovery
        self._upstreams: dict[str, dict[str, _Upstreams]] = {}
        self._failures: dict[str, tuple[float, str]] = {}
        self._loaded = False

    async def load(self) -> None:
        """Comes before any use of the disk."""
        if not self._loaded:
            await self.flights.join("load", self._load)

    async def upstream_urls(self, registry: str) -> dict[str, str]:
        return {part: both[True].url for part, both in (await self._known(registry)).items()}

    async def upstream(self, registry: str, part: str = "", *, granted: bool) -> Upstream:
        """`part` is an apt archive or an npm scope. `granted`: the tenant may use this host's login."""
        known = await self._known(registry)
        if found := known.get(part) or known.get(""):
            if upstream := found.get(granted):
                return upstream
            raise PackageDenied(f"this worker's {registry} upstream is private; {how_to_grant(registry)}")
        raise PackageError(
            f"this worker has no {registry} upstream for {part or 'unscoped names'}, "
            f"only for {', '.join(sorted(known))}; its operator can set {setting_of(registry)}"
        )

    async def close(self) -> None:
        await self.flights.close()
        await self.downloads.close()
        for known in self._upstreams.values():
            for upstream in {each for both in known.values() for each in both.values()}:
                await upstream.close()

    async def _load(self) -> None:
        await off_loop(self.store.load)
        self._loaded = True

    async def _known(self, registry: str) -> dict[str, _Upstreams]:
        if registry not in self._upstreams:
            until, reason = self._failures.get(registry, (0.0, ""))
            if time.monotonic() < until:
                raise PackageError(reason)
            await self.flights.join(f"sources {registry}", partial(self._find, registry))
        return self._upstreams[registry]

    async def _find(self, registry: str) -> None:
        def find() -> dict[str, _Upstreams]:
            sources = find_sources(self._settings, registry)
            return {part: self._upstreams_of(source) for part, source in sources.items()}

        try:
            self._upstreams[registry] = await off_loop(find)
        except PackageError as error:
            self._failures[registry] = time.monotonic() + _RETRY_AFTER, str(error)
            raise

    def _upstreams_of(self, source: UpstreamSource) -> _Upstreams:
        kind = ImageUpstream if serves_images(self.added, source.registry) else Upstream
        upstream = kind(self._settings, source, self._discovery)
        if not source.has_login:
            return {True: upstream, False: upstream}
        if source.public:
            anonymous = Upstream(self._settings, source.without_login(), self._discovery, withheld=True)
            return {True: upstream, False: anonymous}
        # A registry that also mirrors the public one may answer a request without a login with a stranger's
        # package of the same name as a private one.
        return {True: upstream}
