"""The upstreams that the host's own pip and npm use. Their built-in defaults come from them too."""

import ast
import base64
import netrc
import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx

from sandfleet_store.runtime.settings import Settings

from ...outbound import basic_login
from . import tool_defaults
from .host_programs import ask, read
from .source import UpstreamSource


def pip(settings: Settings) -> dict[str, UpstreamSource]:
    listing = next((text for each in _pips() if (text := ask(*each, "config", "list")) is not None), "")
    config = {key: ast.literal_eval(value) for key, value in re.findall(r"(?m)^(\S+?)=(['\"].*)$", listing)}

    def option(name: str) -> str | None:
        variable = os.environ.get("PIP_" + name.upper().replace("-", "_"))
        return variable or config.get(f"install.{name}") or config.get(f"global.{name}")

    url = configured = option("index-url")
    if not url and (defaults := tool_defaults.pip(settings)):
        url = f"{defaults.site}simple"
    if not url:
        return {}
    source = UpstreamSource.parse("pypi", url)
    bundle = option("cert") or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    certificate = option("client-cert")
    source = replace(
        source,
        authorization=source.authorization or _netrc_login(httpx.URL(source.url).host),
        proxy=option("proxy"),
        authorities=(bundle,) if bundle else (),
        client_cert=(certificate, None) if certificate else None,
        public=not configured,
    )
    return {"": source}


def _pips() -> list[list[str]]:
    """Ours, the host's, and the wheel from which `ensurepip` would install one."""
    wheels = tool_defaults.pip_wheels()
    return [[sys.executable, "-m", "pip"], ["pip3"], *([sys.executable, f"{wheel}/pip"] for wheel in wheels)]


def _netrc_login(host: str) -> str | None:
    with suppress(OSError, netrc.NetrcParseError):
        if found := netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").authenticators(host):
            return basic_login(found[0], found[2])
    return None


def npm(settings: Settings) -> dict[str, UpstreamSource]:
    # npm refuses to print logins, so its files are read here.
    variables = {
        key if key.startswith("//") else key.lower().replace("_", "-"): value
        for name, value in os.environ.items()
        if name.lower().startswith("npm_config_") and value and (key := name[len("npm_config_") :])
    }
    told = _npmrc(ask("npm", "config", "get", "globalconfig", "registry") or "")
    files = [told.get("globalconfig"), variables.get("userconfig", "~/.npmrc")]
    config = _npmrc("\n".join(read(file) for file in files if file)) | variables
    urls = {
        key.removesuffix(":registry"): url for key, url in config.items() if re.match("@.*:registry$", key)
    }
    if default := config.get("registry") or told.get("registry") or tool_defaults.npm(settings):
        urls[""] = default
    built_in = None if config.get("registry") else default
    return {scope: replace(_npm_source(url, config), public=url == built_in) for scope, url in urls.items()}


def _npmrc(text: str) -> dict[str, str]:
    text = re.sub(r"\$\{(\w+)\??\}", lambda match: os.environ.get(match[1], ""), text)
    pairs = re.findall(r"(?m)^[ \t]*([^\s;#=]+)[ \t]*=[ \t]*(.*?)[ \t\r]*$", text)
    return {key: value.strip("\"'") for key, value in pairs}


def _npm_source(url: str, config: dict[str, str]) -> UpstreamSource:
    source = UpstreamSource.parse("npm", url)
    place = source.url.partition(":")[2]
    own: dict[str, str] = {}
    for key in sorted(config, key=len):  # the longest path wins
        prefix, _, name = key.rpartition(":")
        if prefix.startswith("//") and place.startswith(prefix.rstrip("/") + "/"):
            own[name] = config[key]
    login = source.authorization
    if own.get("_authToken"):
        login = f"Bearer {own['_authToken']}"
    elif own.get("_auth"):
        login = f"Basic {own['_auth']}"
    elif own.get("username") and own.get("_password"):
        with suppress(ValueError):
            login = basic_login(own["username"], base64.b64decode(own["_password"]).decode())
    inline = config.get("ca", "").replace("\\n", "\n")
    authorities = (config.get("cafile"), os.environ.get("NODE_EXTRA_CA_CERTS"), "-----" in inline and inline)
    proxy = config.get("https-proxy") or config.get("proxy") or ""
    return replace(
        source,
        authorization=login,
        proxy=proxy if "://" in proxy else None,
        authorities=tuple(each for each in authorities if each),
        client_cert=(own["certfile"], own.get("keyfile")) if "certfile" in own else None,
    )
