"""Where each registry's upstream is, by the operator's setting or else by the host's own client."""

import re

from sandfleet_store.runtime.settings import Settings

from ..errors import PackageError
from . import host_apt, host_clients
from .source import UpstreamSource, setting_of

_HOSTS_OWN = {"pypi": host_clients.pip, "npm": host_clients.npm, "apt": host_apt.archives}


def find_sources(settings: Settings, registry: str) -> dict[str, UpstreamSource]:
    """By apt archive, npm scope or added site, where "" stands for the rest. It may run programs."""
    if sites := settings.registries.get(registry):
        urls = {site.url: site.upstream.get_secret_value() if site.upstream else site.url for site in sites}
        return {url: UpstreamSource.parse(registry, upstream) for url, upstream in urls.items()}
    if given := getattr(settings, f"{registry}_url"):
        text = given.get_secret_value().strip()
        return _archives(text) if registry == "apt" else {"": UpstreamSource.parse(registry, text)}
    if found := _HOSTS_OWN[registry](settings):
        return found
    raise PackageError(
        f"this worker knows no {registry} upstream; its operator can set {setting_of(registry)}"
    )


def _archives(text: str) -> dict[str, UpstreamSource]:
    """Each entry is `NAME=URL`, a URL that ends in its archive's name, or a server with the usual ones."""
    found: dict[str, UpstreamSource] = {}
    for entry in re.split(r"[\s,]+", text.strip(",")):
        named = re.fullmatch(r"([\w.-]+)=(.+)", entry)
        source = UpstreamSource.parse("apt", named[2] if named else entry)
        if name := named[1] if named else source.folder:
            found[name] = source
        else:
            found = {name: source.beneath(name) for name in host_apt.ARCHIVES} | found
    return found
