"""What a guest's request asks for, by its host and its path."""

from collections.abc import Collection

from sandfleet_store.runtime.registries import AddedRegistries, serves_images

from .errors import PackageMissing
from .guest_http import HttpRequest
from .registries import apt, images, npm, plain, pypi, yarn
from .registries.common import PackageRequest
from .sites import Site, Sites


def readings(
    request: HttpRequest, sites: Sites, registries: Collection[str], added: AddedRegistries
) -> list[tuple[Site, PackageRequest]]:
    """Those of the first site at whose address the path means anything."""
    found = sites.find(request.host, request.path)
    if request.proxied and "apt" in registries:  # whichever mirror it names
        found.append(Site("apt", request.host))
    missing = PackageMissing("none of this VM's network.packages is at this address")
    for site in found:
        try:
            return [(site, wanted) for wanted in _parse(site, request.path.removeprefix(site.path), added)]
        except PackageMissing as error:
            missing = error
    raise missing


def _parse(site: Site, path: str, added: AddedRegistries) -> list[PackageRequest]:
    if site.registry == "pypi":
        return pypi.parse(path)
    if site.registry == "npm":
        return [yarn.parse(path) if site.part == yarn.RELEASES else npm.parse(path)]
    if site.registry == "apt":
        return [apt.parse(path)]
    if serves_images(added, site.registry):
        return [images.parse(site.part, path)]
    return [plain.parse(added[site.registry], site.part, path)]
