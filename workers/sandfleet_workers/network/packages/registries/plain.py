"""A registry that an operator has added: plain reads, at paths that its setting describes."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import BinaryIO
from urllib.parse import quote

from sandfleet.models.spec.units import MIB
from sandfleet_store.runtime.registries import RegistrySite, path_pattern

from ..downloads import RemoteFile
from ..errors import PackageMissing
from ..file_cache import CHUNK, CachedContent, CachedFile
from ..indexes import IndexFormat
from ..upstreams.client import UpstreamResponse
from .common import IndexPage, PackageRequest, SharedCache

_pattern = lru_cache(1024)(path_pattern)


def parse(sites: Sequence[RegistrySite], url: str, path: str) -> PackageRequest:
    """`url` says which of the sites is meant."""
    site = next(each for each in sites if each.url == url)
    for template in (*site.files, *site.indexes):
        if (match := _pattern(template).fullmatch(path)) and not {".", ".."} & set(path.split("/")):
            name, version = (_unescaped(match.groupdict().get(each)) for each in ("name", "version"))
            return PackageRequest(name, version, path if template in site.files else None, url, path)
    raise PackageMissing("the registry's setting has no such path")


def _unescaped(text: str | None) -> str | None:
    """Go writes a capital letter as `!` and the small one."""
    return text and re.sub("!([a-z])", lambda match: match[1].upper(), text)


async def answer(
    shared: SharedCache, registry: str, wanted: PackageRequest, *, granted: bool
) -> IndexPage | RemoteFile:
    upstream = await shared.upstream(registry, wanted.archive, granted=granted)
    link = quote(wanted.path, safe="/@!+")
    if wanted.file:
        version = wanted.name and (wanted.version or "")
        return RemoteFile(upstream, wanted.file, (f"./{link}",), None, version=version)
    addresses = {
        source.rstrip("/"): url.rstrip("/") for url, source in (await shared.upstream_urls(registry)).items()
    }
    index = await shared.indexes.open(upstream, link, IndexFormat("*/*", 64 * MIB, _as_it_is))
    return IndexPage("application/octet-stream", index, _with_addresses(addresses, index))


def _as_it_is(raw: BinaryIO, _: UpstreamResponse) -> Iterator[bytes]:
    return iter(partial(raw.read, MIB), b"")


def _with_addresses(addresses: dict[str, str], index: CachedFile) -> Iterator[bytes]:
    """Where a mirror names itself, guests read the address at which they find it."""
    names = "|".join(map(re.escape, sorted(addresses, key=len, reverse=True)))
    pattern, longest = re.compile(rf"(?:{names})(?![\w-])".encode()), max(map(len, addresses))
    content, rest = CachedContent(index.file, index.size), b""
    while text := rest + (chunk := content.read(CHUNK)):
        # An address that begins near the end may go on in the next chunk.
        decided, at = len(text) - longest if chunk else len(text), 0
        for match in pattern.finditer(text):
            if match.start() >= decided:
                break
            yield text[at : match.start()] + addresses[match[0].decode()].encode()
            at = match.end()
        yield text[at : max(at, decided)]
        rest = text[max(at, decided) :]
