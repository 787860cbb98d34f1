"""The upstreams that the host's own pip and npm use. Their built-in defaults come from them too."""

import ast
import base64
import netrc
import os
import re
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx

from sandfleet.errors import SandfleetError
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates import system
from sandfleet_templates.stock import cached_stock

from ...outbound import basic_login
from .source import UpstreamSource

_URL = r"https?://[^\s'\")]+"


def ask(*argv: str | Path, env: dict[str, str] | None = None) -> str | None:
    """A program's output, or None where it is absent or fails. It runs where no project's settings apply."""
    try:
        done = subprocess.run(
            argv, env=env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace")


def read(path: str | Path) -> str:
    try:
        return Path(path).expanduser().read_text(errors="replace")
    except OSError:
        return ""


def pip(settings: Settings) -> dict[str, UpstreamSource]:
    command, listing = next(
        ((each, text) for each in _pips() if (text := ask(*each, "config", "list")) is not None), ([], "")
    )
    config = {key: ast.literal_eval(value) for key, value in re.findall(r"(?m)^(\S+?)=(['\"].*)$", listing)}

    def option(name: str) -> str | None:
        variable = os.environ.get("PIP_" + name.upper().replace("-", "_"))
        return variable or config.get(f"install.{name}") or config.get(f"global.{name}")

    url = configured = option("index-url")
    if not url and command:
        usage = ask(*command, "install", "--help", env={**os.environ, "COLUMNS": "1000", "NO_COLOR": "1"})
        url = _first(rf"--index-url .*\(default:? ({_URL})", usage)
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
    folders = (
        sysconfig.get_config_var("WHEEL_PKG_DIR"),
        f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled",
    )
    wheels = [wheel for folder in folders if folder for wheel in Path(folder).glob("pip-*.whl")]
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
    if default := config.get("registry") or told.get("registry") or _stock_npm_registry(settings):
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


def _stock_npm_registry(settings: Settings) -> str | None:
    """Many hosts have no npm, but the `code` template has one. That image is the worker's own work."""
    with suppress(SandfleetError):
        if image := cached_stock("code", settings.cache):
            request = "cat /usr/share/nodejs/npm-registry-fetch/lib/default-opts.js"
            return _first(rf"registry: '({_URL})", ask(system.program("debugfs"), "-R", request, image.path))
    return None


def _first(pattern: str, text: str | None) -> str | None:
    return match[1] if (match := re.search(pattern, text or "")) else None
