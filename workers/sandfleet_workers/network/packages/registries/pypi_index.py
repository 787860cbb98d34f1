"""A Python project's index: read as JSON or HTML, and kept as a line for each file."""

import codecs
import json
import re
from array import array
from collections.abc import Iterator
from functools import partial
from html.parser import HTMLParser
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote, unquote, urldefrag, urljoin

from sandfleet.models.spec.units import MIB

from ..downloads import RemoteFile
from ..file_cache import CHUNK, CachedFile
from ..indexes import IndexFormat, dump_json, load_json
from ..upstreams.client import Upstream, UpstreamResponse

METADATA = ".metadata"
JSON = "application/vnd.pypi.simple.v1+json"
FILE = re.compile(r"([\w.!+-]{1,250})\.(whl|zip|tar\.gz|tgz|tar\.bz2|tar\.xz)", re.ASCII)
_ALGORITHMS = ("sha256", "sha512", "sha384", "sha224", "sha1", "md5")
_BY_HASH = re.compile(r"/([0-9a-f]{2}/[0-9a-f]{2}/[0-9a-f]{60})/[^/]+\Z")


class FileLink(NamedTuple):
    file: str
    version: str
    url: str
    digest: tuple[str, str] | None
    metadata: tuple[str, str] | None
    size: int | None
    attributes: dict[str, str]

    @property
    def yanked(self) -> str | None:
        return self.attributes.get("data-yanked")

    @property
    def requires_python(self) -> str | None:
        return self.attributes.get("data-requires-python")

    @property
    def upload_time(self) -> str | None:
        return self.attributes.get("data-upload-time")

    @property
    def python(self) -> str:
        """What it is built for, as PyPI says it."""
        return ["", *self.file.split("-")][-3] if self.file.endswith(".whl") else "source"

    def address(self, project: str, base: str) -> str:
        """Its URL at a site that has the public registry's paths, which a lock file may record."""
        url, mark, _ = self.url.partition("?")
        if url.startswith(base) and not mark:
            return url
        # Most mirrors keep PyPI's folders. For the rest, PyPI redirects from a path that needs no hash.
        folder = match[1] if (match := _BY_HASH.search(url)) else f"{self.python}/{project[0]}/{project}"
        return f"{base}packages/{folder}/{quote(self.file)}"

    def remote(self, upstream: Upstream, *, metadata: bool) -> RemoteFile:
        if not metadata:
            return RemoteFile(upstream, self.file, (self.url,), self.digest, self.size, self.version)
        url, mark, query = self.url.partition("?")
        return RemoteFile(upstream, self.file + METADATA, (url + METADATA + mark + query,), self.metadata)


def index_format(project: str) -> IndexFormat:
    accept = f"{JSON}, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"
    return IndexFormat(accept, 128 * MIB, partial(_condense, project))


def links_in(index: CachedFile) -> Iterator[FileLink]:
    return (FileLink(*json.loads(line)) for line in index.lines())


def links_by_version(index: CachedFile) -> Iterator[FileLink]:
    """Those of a version together. Only their places stay in memory, however slowly they are taken."""
    for place in _places_by_version(index):
        index.file.seek(place)
        yield FileLink(*json.loads(index.file.readline()))


def _places_by_version(index: CachedFile) -> "array[int]":
    places: dict[str, list[int]] = {}
    place = 0
    for line in index.lines():
        places.setdefault(FileLink(*json.loads(line)).version, []).append(place)
        place += len(line)
    return array("Q", (each for found in places.values() for each in found))


def find_link(index: CachedFile, file: str) -> FileLink | None:
    start = b"[" + dump_json(file)
    return next((FileLink(*json.loads(line)) for line in index.lines() if line.startswith(start)), None)


def version_of(name: str, file: str) -> str | None:
    """None unless it is a wheel or a source archive of this project."""
    if not (match := FILE.fullmatch(file)):
        return None
    if not (rest := re.fullmatch("[-_.]+".join(name.split("-")) + "-(v?[0-9].*)", match[1], re.IGNORECASE)):
        return None
    return rest[1].partition("-")[0].replace("_", "-") if match[2] == "whl" else rest[1]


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
        link = FileLink(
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
