"""The mirrors that the host's own apt uses, and mmdebstrap's defaults for the archives that it does not."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import httpx

from sandfleet_store.runtime.settings import Settings
from sandfleet_templates import system

from ...outbound import basic_login
from .host_programs import ask, read
from .source import DIRECT, UpstreamSource

# The host's other sources may be private, so guests get only these.
ARCHIVES = ("debian", "debian-security", "ubuntu", "ubuntu-ports")


def archives(settings: Settings) -> dict[str, UpstreamSource]:
    found = dict(reversed(built_in())) | _configured()
    if settings.mirror and settings.mirror.startswith("http"):
        found["debian"] = settings.mirror
    dump = ask("apt-config", "dump", "--format", "%f=%v%n") or ""
    config = {name.lower(): value for name, value in re.findall(r"(?m)^(.+?)=(.+)$", dump)}
    return {name: _with_options(UpstreamSource.parse("apt", url), config) for name, url in found.items()}


def built_in() -> list[tuple[str, str]]:
    """Each of mmdebstrap's default mirrors, after the name of its archive."""
    script = read(shutil.which("mmdebstrap", path=system.search_path()) or os.devnull)
    defaults = re.findall(r"\$\w*mirror\s*=\s*'(https?://[^'/]+/([\w-]+))'", script)
    return [(name, url) for url, name in defaults if name in ARCHIVES]


def _configured() -> dict[str, str]:
    found: dict[str, str] = {}
    # A Release file says what a mirror is of, whatever its path.
    for line in _targets("$(LABEL)|$(ORIGIN)|$(REPO_URI)"):
        label, origin, url = line.split("|", 2)
        if origin in ("Debian", "Ubuntu") and label.lower() in ARCHIVES:
            found.setdefault("ubuntu-ports" if "ubuntu-ports" in url else label.lower(), url)
    # Before the host's first `apt-get update` there is none, and only the path can tell.
    for url in [] if found else _targets("$(REPO_URI)", "--no-release-info"):
        if match := re.fullmatch(r"https?://[^/]+/([\w-]+)/?", url):
            found.setdefault(match[1], url)
    mirrors = {name: _first_mirror(url) for name, url in found.items() if name in ARCHIVES}
    return {name: url for name, url in mirrors.items() if url.startswith("http")}


def _targets(form: str, *options: str) -> list[str]:
    return (ask("apt-get", "indextargets", *options, "--format", form) or "").splitlines()


def _first_mirror(url: str) -> str:
    """Cloud images name a file that lists their mirrors."""
    if not url.startswith("mirror+file:"):
        return url
    listed = re.search(r"(?m)^https?://\S+", read("/" + url.partition(":")[2].strip("/")))
    return listed[0] if listed else ""


def _with_options(source: UpstreamSource, config: dict[str, str]) -> UpstreamSource:
    url = httpx.URL(source.url)

    def option(*names: str) -> str | None:
        keys = [f"acquire::{scheme}::{name}" for scheme in (url.scheme, "http") for name in names]
        return next((config[key] for key in keys if key in config), None)

    proxy = option(f"proxy::{url.host}", "proxy")
    exempt = [name.strip() for name in os.environ.get("no_proxy", "").split(",") if name.strip()]
    if not proxy and not url.host.endswith(tuple(exempt)):
        proxy = os.environ.get(f"{url.scheme}_proxy")
    bundle, certificate, key = (
        option(f"{url.host}::{name}", name) for name in ("cainfo", "sslcert", "sslkey")
    )
    folder = Path(config.get("dir", "/"), config.get("dir::etc", "etc/apt"))
    logins = [folder / "auth.conf", *sorted(folder.glob("auth.conf.d/*.conf"))]
    return replace(
        source,
        authorization=source.authorization or _login("\n".join(map(read, logins)), url),
        proxy=proxy if not proxy or "://" in proxy else DIRECT,
        authorities=(bundle,) if bundle else (),
        client_cert=(certificate, key) if certificate else None,
    )


def _login(text: str, url: httpx.URL) -> str | None:
    """As apt reads auth.conf: an entry without a scheme is for HTTPS only, and without a port for any."""
    for machine, user, password in re.findall(r"machine\s+(\S+)\s+login\s+(\S+)\s+password\s+(\S+)", text):
        entry = httpx.URL(machine if "://" in machine else f"https://{machine}")
        same = (entry.scheme, entry.host) == (url.scheme, url.host) and entry.port in (None, url.port)
        if same and url.path.startswith(entry.path):
            return basic_login(user, password)
    return None
