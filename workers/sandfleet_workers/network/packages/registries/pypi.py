"""Python's simple repository API: read as JSON or HTML, and served as HTML, which every pip knows."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import partial
from html import escape
from html.parser import HTMLParser
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote, unquote, urldefrag, urljoin

from sandfleet.models.units import MIB

from ..downloads import RemoteFile
from ..errors import PackageDenied, PackageMissing
from ..file_cache import CHUNK, CachedFile
from ..guest_config import PYPI
from ..indexes import IndexFormat, dump_json, load_json
from ..rules import VersionRules, normalise
from ..tasks import off_loop
from ..upstreams.client import UpstreamResponse
from .common import IndexPage, PackageRequest, SharedCache

METADATA = ".metadata"
_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,200}[A-Za-z0-9])?"
_FILE = re.compile(r"([\w.!+-]{1,250})\.(whl|zip|tar\.gz|tgz|tar\.bz2|tar\.xz)", re.ASCII)
_ALGORITHMS = ("sha256", "sha512", "sha384", "sha224", "sha1", "md5")


class _Link(NamedTuple):
    file: str
    version: str
    url: str
    digest: tuple[str, str] | None
    metadata: tuple[str, str] | None
    size: int | None
    attributes: dict[str, str]


def parse(path: str) -> PackageRequest:
    if match := re.fullmatch(rf"simple/({_NAME})/?", path):
        return PackageRequest(normalise("pypi", match[1]))
    if match := re.fullmatch(rf"files/({_NAME})/([^/]+)", path):
        name = normalise("pypi", match[1])
        if version := version_of(name, match[2].removesuffix(METADATA)):
            return PackageRequest(name, version, match[2])
    raise PackageMissing("this is neither the index nor a file of a Python package")


def version_of(name: str, file: str) -> str | None:
    """None unless it is a wheel or a source archive of this project."""
    if not (match := _FILE.fullmatch(file)):
        return None
    if not (rest := re.fullmatch("[-_.]+".join(name.split("-")) + "-(v?[0-9].*)", match[1], re.IGNORECASE)):
        return None
    return rest[1].partition("-")[0].replace("_", "-") if match[2] == "whl" else rest[1]


async def answer(
    shared: SharedCache, wanted: PackageRequest, rules: VersionRules, *, granted: bool
) -> IndexPage | RemoteFile:
    upstream = await shared.upstream("pypi", granted=granted)
    accept = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"
    kind = IndexFormat(accept, 128 * MIB, partial(_condense, rules.name))
    index = await shared.indexes.open(upstream, f"{rules.name}/", kind)
    if wanted.file is None:
        return IndexPage("text/html; charset=utf-8", index, _render(index, rules))
    with index:
        link = await off_loop(partial(_find, index, wanted.file.removesuffix(METADATA)))
    if link and link.file == wanted.file:
        return RemoteFile(upstream, link.file, (link.url,), link.digest, link.size, link.version)
    if link and link.metadata:
        url, mark, query = link.url.partition("?")
        return RemoteFile(upstream, wanted.file, (url + METADATA + mark + query,), link.metadata)
    raise PackageMissing(f"the index of {rules.name} does not list this file")


def _find(index: CachedFile, file: str) -> _Link | None:
    start = b"[" + dump_json(file)
    return next((_Link(*json.loads(line)) for line in index.lines() if line.startswith(start)), None)


def _links(index: CachedFile) -> Iterator[_Link]:
    return (_Link(*json.loads(line)) for line in index.lines())


def _render(index: CachedFile, rules: VersionRules) -> Iterator[bytes]:
    reason = None
    for link in _links(index):
        if not (reason := rules.refusal(link.version)):
            break
    if reason:
        raise PackageDenied(f"{reason}, and the index has no version that is allowed")
    yield b'<!DOCTYPE html>\n<html><head><meta name="pypi:repository-version" content="1.0"></head><body>\n'
    for link in _links(index):
        fragment = "#" + "=".join(link.digest) if link.digest else ""
        attributes = {"href": f"{PYPI}files/{rules.name}/{quote(link.file)}{fragment}", **link.attributes}
        # Resolvers pass over a yanked file. Whoever insists on its version asks for it, and is told why not.
        if reason := rules.refusal(link.version):
            attributes["data-yanked"] = reason
        elif link.metadata:
            attributes["data-core-metadata"] = "=".join(link.metadata)
        text = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items())
        yield f"<a {text}>{link.file}</a><br>\n".encode(errors="replace")
    yield b"</body></html>\n"


def _condense(name: str, raw: BinaryIO, answer: UpstreamResponse) -> Iterator[bytes]:
    base = str(answer.url)
    is_json = "json" in answer.headers.get("content-type", "")
    for entry in load_json(raw)["files"] if is_json else _read_html(raw):
        if not (version := version_of(name, entry["filename"])):
            continue
        attributes = {
            f"data-{key}": entry[key]
            for key in ("requires-python", "upload-time")
            if isinstance(entry.get(key), str)
        }
        if yanked := entry.get("yanked"):
            attributes["data-yanked"] = yanked if isinstance(yanked, str) else "no reason given"
        link = _Link(
            entry["filename"],
            version,
            urldefrag(urljoin(base, entry["url"])).url,
            _digest(entry.get("hashes")),
            _digest(entry.get("core-metadata") or entry.get("dist-info-metadata")),
            entry["size"] if isinstance(entry.get("size"), int) else None,
            attributes,
        )
        yield dump_json(link) + b"\n"


def _digest(hashes: object) -> tuple[str, str] | None:
    if not isinstance(hashes, dict):
        return None
    return next(((name, hashes[name].lower()) for name in _ALGORITHMS if hashes.get(name)), None)


class _Anchors(HTMLParser):
    """Turns the HTML form's links into the JSON form's entries."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[dict[str, Any]] = []
        self._base = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = {name.removeprefix("data-"): value or "" for name, value in attrs}
        if tag == "base":
            self._base = self._base or found.get("href", "")
        if tag != "a" or "href" not in found:
            return
        url, fragment = urldefrag(urljoin(self._base, found["href"]))
        entry: dict[str, Any] = {**found, "url": url, "hashes": _pair(fragment)}
        entry["filename"] = unquote(url.partition("?")[0].rpartition("/")[2])
        entry["yanked"] = "yanked" in found and (found["yanked"] or True)
        entry["core-metadata"] = _pair(found.get("core-metadata") or found.get("dist-info-metadata", ""))
        self.entries.append(entry)


def _pair(text: str) -> dict[str, str]:
    name, _, value = text.partition("=")
    return {name: value}


def _read_html(raw: BinaryIO) -> Iterator[dict[str, Any]]:
    parser, unparsed = _Anchors(), 0
    for text in codecs.iterdecode(iter(partial(raw.read, CHUNK), b""), "utf-8", "replace"):
        before = parser.getpos()
        parser.feed(text)
        unparsed = unparsed + len(text) if parser.getpos() == before else 0
        if unparsed > CHUNK:  # it would scan a tag that never ends again and again
            raise ValueError("a tag is too long")
        yield from parser.entries
        parser.entries.clear()
