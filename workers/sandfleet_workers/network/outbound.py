"""The operator's proxy and certificates, which hold for all that a worker fetches on a guest's behalf."""

import base64
import ipaddress
import os
import ssl
from contextlib import suppress

import httpx

from sandfleet.errors import HostError
from sandfleet_store.runtime.settings import Settings


def proxy_for(settings: Settings, host: str) -> str | None:
    """The URL of the proxy through which to reach `host`. It may hold a password."""
    if settings.egress_proxy:
        url, origin = settings.egress_proxy.get_secret_value(), "SANDFLEET_EGRESS_PROXY"
    else:
        url, origin = _variable("https_proxy"), "HTTPS_PROXY"
        if any(_exempts(entry.strip().lower(), host.lower()) for entry in _variable("no_proxy").split(",")):
            return None
    if url.lower() in ("", "none"):
        return None
    url = url if "://" in url else f"http://{url}"
    with suppress(httpx.InvalidURL):
        if (parsed := httpx.URL(url)).scheme == "http" and parsed.host:
            return url
    raise HostError(
        f"{origin} is not like http://[USER:PASSWORD@]HOST:PORT; "
        "set SANDFLEET_EGRESS_PROXY to such a URL, or to `none`"
    )


def basic_login(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.upper(), "")


def _exempts(entry: str, host: str) -> bool:
    """Whether an entry of NO_PROXY covers `host`, as curl reads it."""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    name = entry.lstrip("*.")
    return entry == "*" or (bool(name) and (host == name or host.endswith(f".{name}")))


def trust(settings: Settings) -> ssl.SSLContext:
    """A new context that trusts the host's authorities and the operator's. It takes tens of milliseconds."""
    context = ssl.create_default_context()
    if not context.cert_store_stats()["x509_ca"]:  # a host without a bundle
        context = httpx.create_ssl_context(trust_env=False)
    if extra := settings.egress_ca_file:
        try:
            context.load_verify_locations(extra)
        except OSError as error:
            raise HostError(f"SANDFLEET_EGRESS_CA_FILE: no certificates in {extra}: {error}") from None
    return context
