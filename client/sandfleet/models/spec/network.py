"""What a VM may reach."""

import ipaddress
import re
from itertools import product
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, Field

from .validation import CString, RequestModel, SchemaHints, Size

BUILT_IN_REGISTRIES = ("pypi", "npm", "apt")
MOST_REGISTRIES = 32
_REGISTRY = r"[a-z][a-z0-9-]{0,31}"
# A built-in one, or one that the fleet's operator has added.
Registry = Annotated[str, Field(pattern=f"^{_REGISTRY}$"), SchemaHints(examples=list(BUILT_IN_REGISTRIES))]
WEB_PORTS = frozenset({80, 443})
ANY = "*"

_LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
_NAME = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_LONGEST_NAME = 253
_DESTINATION = rf"^(\*|(\*\.)?{_NAME.pattern.replace('a-z', 'A-Za-z')})\.?(:[1-9][0-9]{{0,4}})?$"
_PACKAGE = rf"^({_REGISTRY}):([A-Za-z0-9_@/.+*~-]+)(?:==([A-Za-z0-9_.+:~!*-]+))?$"


class Destination(NamedTuple):
    """`host` is a name, an IPv4 address, `*.NAME` for all names beneath one, or `*`."""

    host: str
    ports: frozenset[int]

    @classmethod
    def parse(cls, text: str) -> Self:
        host, colon, port = text.strip().lower().partition(":")
        if "/" in text or "[" in text or ":" in port:
            raise ValueError(
                f"{text!r:.70} is not like NAME or NAME:PORT; URLs, ranges and IPv6 cannot stand here"
            )
        if colon and not (port.isascii() and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
            raise ValueError(f"{text!r:.70} does not end in a port from 1 to 65535")
        return cls(_host(host.removesuffix(".")), frozenset({int(port)}) if colon else WEB_PORTS)

    def names(self, host: str) -> bool:
        """Whether `host`, in lower case, is among its hosts. It may be a pattern itself."""
        if self.host.startswith(ANY):
            return host.endswith(self.host[1:])
        return host == self.host


def _host(pattern: str) -> str:
    if pattern == ANY:
        return pattern
    name = pattern.removeprefix("*.")
    if not name.isascii():
        raise ValueError(f"{name!r:.70} is not ASCII; write an international name in its xn-- form")
    if len(name) > _LONGEST_NAME or not _NAME.fullmatch(name):
        raise ValueError(f"{pattern!r:.70} is not a host name; a wildcard is `*` or starts with `*.`")
    if name.rpartition(".")[2].isdecimal():
        try:
            ipaddress.IPv4Address(pattern)
        except ValueError:
            raise ValueError(f"{pattern!r:.70} is neither a host name nor an IPv4 address") from None
    return pattern


def _canonical(text: str) -> str:
    host, ports = Destination.parse(text)
    return host if ports == WEB_PORTS else f"{host}:{min(ports)}"


DestinationText = Annotated[
    CString,
    Field(max_length=300),
    AfterValidator(_canonical),
    SchemaHints(pattern=_DESTINATION, examples=["api.example.test"]),
]


def permits(allowed: list[str], host: str, port: int) -> bool:
    return any(each.names(host) and port in each.ports for each in map(Destination.parse, allowed))


def first_not_allowed(wanted: list[str], allowed: list[str]) -> str | None:
    """The first of `wanted` that reaches something which `allowed` does not."""
    limits = [Destination.parse(text) for text in allowed]
    for text in wanted:
        host, ports = Destination.parse(text)
        if ports.difference(*(limit.ports for limit in limits if limit.names(host))):
            return text
    return None


class Network(RequestModel):
    allow: list[DestinationText] = Field(
        [], max_length=256, description="`NAME`, `*.NAME` or `*`, each with `:PORT` or else for 80 and 443"
    )
    packages: list[Registry] = Field(
        [], max_length=MOST_REGISTRIES, description="Registries, through the fleet's cache"
    )

    @classmethod
    def _prepare(cls, fields: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in fields.items() if value is not None}
        return {name: [value] if isinstance(value, str) else value for name, value in given.items()}

    def __bool__(self) -> bool:
        return bool(self.allow or self.packages)

    def covers(self, other: "Network") -> bool:
        """Whether it reaches all that `other` does."""
        return not first_not_allowed(other.allow, self.allow) and set(other.packages) <= set(self.packages)

    def within(self, other: "Network") -> "Network":
        """What both of them reach."""
        if other.covers(self):
            return self
        allow: list[str] = []
        for ours, theirs in product(*(map(Destination.parse, each.allow) for each in (self, other))):
            host = ours.host if theirs.names(ours.host) else theirs.host
            if ours.names(host) and (ports := ours.ports & theirs.ports):
                allow.append(host if ports == WEB_PORTS else f"{host}:{min(ports)}")
        packages = [registry for registry in self.packages if registry in other.packages]
        return Network.parse({"allow": list(dict.fromkeys(allow)), "packages": packages})


class PackagePattern(NamedTuple):
    registry: str
    name: str  # may hold `*`
    version: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(_PACKAGE, text)):
            raise ValueError(f"{text!r:.70} is not like pypi:NAME, npm:NAME==VERSION or apt:lib*")
        return cls(match[1], match[2], match[3])


def _package_pattern(text: str) -> str:
    PackagePattern.parse(text)
    return text


_Patterns = Annotated[
    list[
        Annotated[str, Field(max_length=300), AfterValidator(_package_pattern), SchemaHints(pattern=_PACKAGE)]
    ],
    Field(max_length=2000),
]


class PackageRules(RequestModel):
    """Each entry is `REGISTRY:NAME` or `REGISTRY:NAME==VERSION`, where `*` stands for any text."""

    allow: _Patterns | None = Field(None, description="Only these; null means all")
    deny: _Patterns = Field([], description="Never these, even if allowed")
    pin: _Patterns = Field([], description="These packages only in the versions listed")
    max_size: Annotated[Size, Field(ge=1)] | None = Field(None, description="Of one package's file")

    def registries(self) -> list[str]:
        """Those that its entries name."""
        return [text.partition(":")[0] for text in (*(self.allow or ()), *self.deny, *self.pin)]
