"""One upstream's address and login."""

from dataclasses import dataclass, field, replace
from typing import Self

import httpx

from sandfleet.models.spec.network import BUILT_IN_REGISTRIES

from ...outbound import basic_login
from ..errors import PackageError

DIRECT = "none"


def setting_of(registry: str) -> str:
    return f"SANDFLEET_{registry.upper()}_URL" if registry in BUILT_IN_REGISTRIES else "SANDFLEET_REGISTRIES"


def how_to_grant(registry: str) -> str:
    return f"the worker's login is only for tenants whose private_packages has {registry}"


@dataclass(frozen=True)
class UpstreamSource:
    registry: str
    url: str  # ends in a slash, and holds no login
    authorization: str | None = field(default=None, repr=False)
    proxy: str | None = field(default=None, repr=False)  # that of the host's client, or DIRECT
    authorities: tuple[str, ...] = ()  # files, folders or PEM text
    client_cert: tuple[str, str | None] | None = None
    public: bool = False  # the client's built-in registry, where a name means the same package to everybody

    @classmethod
    def parse(cls, registry: str, text: str) -> Self:
        try:
            url = httpx.URL(text)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
            raise PackageError(
                f"this worker's {registry} upstream is not like http[s]://[USER:PASSWORD@]HOST/PATH; "
                f"its operator can set {setting_of(registry)}"
            )
        login = None
        if url.userinfo:
            login = basic_login(url.username, url.password) if url.username else f"Bearer {url.password}"
        return cls(registry, str(url.copy_with(userinfo=b"")).rstrip("/") + "/", login)

    @property
    def has_login(self) -> bool:
        return bool(self.authorization or self.client_cert)

    def without_login(self) -> Self:
        return replace(self, authorization=None, client_cert=None)

    @property
    def folder(self) -> str:
        """The last part of its path."""
        return httpx.URL(self.url).path.rstrip("/").rpartition("/")[2]

    def beneath(self, folder: str) -> Self:
        return replace(self, url=f"{self.url}{folder}/")
