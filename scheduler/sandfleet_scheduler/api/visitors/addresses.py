"""The origins of previews and artifact links: each is one name under a wildcard."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from sandfleet.models.links import PREVIEW_LABEL
from sandfleet_store.runtime.http_server import UNIX
from sandfleet_store.runtime.settings import Settings

from .loopback import LoopbackPort

_AUTHORITY = re.compile(r"([\w.-]+?|\[[0-9a-f:.]+\])\.?(:[0-9]{1,5})?", re.ASCII)
_LOOPBACK = re.compile(r"127\.0\.0\.1|\[::1\]|(.+\.)?localhost")
E2B_LABEL = re.compile(r"([0-9]{1,5})-(sbx[0-9a-f]{25})")  # a port, and a sandbox's id
_OUR_LABEL = re.compile(rf"{PREVIEW_LABEL.pattern}|{E2B_LABEL.pattern}|file-[0-9a-f]{{32}}")


@dataclass(frozen=True)
class WebOrigin:
    scheme: str
    host: str
    port: str = ""  # with its colon

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}{self.port}"

    @classmethod
    def parse(cls, text: str) -> "WebOrigin":
        """One that is malformed has no host."""
        scheme, _, authority = text.lower().partition("://")
        match = _AUTHORITY.fullmatch(authority[:300])
        return cls(scheme, match[1], match[2] or "") if match else cls(scheme, "")

    @classmethod
    def of(cls, scope: Scope) -> "WebOrigin":
        """As the client named it. So use it only in the answer to that client."""
        headers = Headers(scope=scope)
        scheme = "https" if headers.get("x-forwarded-proto") == "https" else scope["scheme"]
        return cls.parse(f"{scheme}://{headers.get('host', '')}")

    def below(self, label: str) -> "WebOrigin":
        return WebOrigin(self.scheme, f"{label}.{self.host}", self.port)


class VisitorAddresses:
    def __init__(self, settings: Settings) -> None:
        # A browser cannot reach a Unix socket, and nobody but its owner may.
        self.loopback = LoopbackPort(settings.home) if settings.listen.startswith(UNIX) else None
        self.configured: WebOrigin | None = None
        if settings.preview_url and not self.loopback:
            url = urlsplit(settings.preview_url.replace("*.", ""))
            usual = url.port in (None, {"http": 80, "https": 443}[url.scheme])
            self.configured = WebOrigin(url.scheme, url.hostname or "", "" if usual else f":{url.port}")

    def server(self, scope: Scope) -> WebOrigin:
        """Where a browser beside the client of this request reaches this server."""
        return (
            WebOrigin("http", "127.0.0.1", f":{self.loopback.open()}")
            if self.loopback
            else WebOrigin.of(scope)
        )

    def wildcard(self, server: WebOrigin) -> WebOrigin | None:
        """What the names of previews and links end in. Browsers take any `*.localhost` for loopback."""
        local = (
            WebOrigin(server.scheme, "localhost", server.port) if _LOOPBACK.fullmatch(server.host) else None
        )
        return self.configured or local

    def label(self, origin: WebOrigin) -> str | None:
        """The part of its name before the wildcard, if it has one. The API is never served at such a name."""
        suffix = f".{self.configured.host if self.configured else 'localhost'}"
        label = origin.host.removesuffix(suffix)
        return label if label != origin.host and (self.configured or _OUR_LABEL.fullmatch(label)) else None
