"""Python's simple repository API, as JSON or HTML, and the files that it links to."""

import re
from collections.abc import Iterator
from functools import partial
from html import escape
from typing import Any

from ..downloads import RemoteFile
from ..errors import PackageDenied, PackageMissing
from ..file_cache import CachedFile
from ..indexes import dump_json
from ..rules import VersionRules, normalise
from ..tasks import off_loop
from . import pypi_json
from .common import IndexPage, PackageRequest, SharedCache
from .pypi_index import FILE, JSON, METADATA, FileLink, find_link, index_format, links_in, version_of

SIMPLE, _JSON_API = "simple", "json"
_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,200}[A-Za-z0-9])?"
_MOST_READINGS = 3


def parse(path: str) -> list[PackageRequest]:
    """Only a file's name says whose it is, and an old source archive's can be read in several ways."""
    if match := re.fullmatch(rf"\+?simple/({_NAME})/?", path):
        return [PackageRequest(normalise("pypi", match[1]), path=SIMPLE)]
    if match := re.fullmatch(rf"pypi/({_NAME})(?:/([\w.!+-]{{1,100}}))?/json/?", path, re.ASCII):
        return [PackageRequest(normalise("pypi", match[1]), match[2], path=_JSON_API)]
    file, readings = path.rpartition("/")[2], []
    if match := FILE.fullmatch(archive := file.removesuffix(METADATA)):
        ends = [dash.start() for dash in re.finditer("-v?[0-9]", match[1])]
        for end in ends[:1] if match[2] == "whl" else ends[:_MOST_READINGS]:
            name = normalise("pypi", archive[:end])
            if re.fullmatch(_NAME, name) and (version := version_of(name, archive)):
                readings.append(PackageRequest(name, version, file))
    if not readings:
        raise PackageMissing("this is neither the index nor a file of a Python package")
    return readings


async def answer(
    shared: SharedCache, wanted: PackageRequest, rules: VersionRules, base: str, accept: str, *, granted: bool
) -> IndexPage | RemoteFile:
    """`base` is the address beneath which the guest finds files."""
    upstream = await shared.upstream("pypi", granted=granted)
    index = await shared.indexes.open(upstream, f"{rules.name}/", index_format(rules.name))
    if wanted.path == SIMPLE:
        if JSON in accept:
            return IndexPage(JSON, index, _as_json(index, rules, base))
        return IndexPage("text/html; charset=utf-8", index, _as_html(index, rules, base))
    if wanted.file is None:
        try:
            return await pypi_json.answer(shared, upstream, index, wanted.version, rules, base)
        except BaseException:
            index.file.close()
            raise
    with index:
        link = await off_loop(partial(find_link, index, wanted.file.removesuffix(METADATA)))
    if link and (link.file == wanted.file or link.metadata):
        return link.remote(upstream, metadata=link.file != wanted.file)
    raise PackageMissing(f"the index of {rules.name} does not list this file")


def _ruled(index: CachedFile, rules: VersionRules) -> Iterator[FileLink]:
    """Resolvers pass over a yanked file. Whoever insists on its version asks for it, and is told why not."""
    reason = None
    for link in links_in(index):
        if not (reason := rules.refusal(link.version)):
            break
    if reason:
        raise PackageDenied(f"{reason}, and the index has no version that is allowed")
    for link in links_in(index):
        if reason := rules.refusal(link.version):
            yield link._replace(metadata=None, attributes=link.attributes | {"data-yanked": reason})
        else:
            yield link


def _as_html(index: CachedFile, rules: VersionRules, base: str) -> Iterator[bytes]:
    yield b'<!DOCTYPE html>\n<html><head><meta name="pypi:repository-version" content="1.0"></head><body>\n'
    for link in _ruled(index, rules):
        fragment = "#" + "=".join(link.digest) if link.digest else ""
        attributes = {"href": link.address(rules.name, base) + fragment, **link.attributes}
        if link.metadata:
            attributes["data-core-metadata"] = "=".join(link.metadata)
        text = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items())
        yield f"<a {text}>{link.file}</a><br>\n".encode(errors="replace")
    yield b"</body></html>\n"


def _as_json(index: CachedFile, rules: VersionRules, base: str) -> Iterator[bytes]:
    yield b'{"files":['
    versions: dict[str, None] = {}
    sized = True
    for link in _ruled(index, rules):
        entry: dict[str, Any] = {
            "filename": link.file,
            "url": link.address(rules.name, base),
            "hashes": dict([link.digest] if link.digest else []),
            "requires-python": link.requires_python,
            "yanked": link.yanked or False,
        }
        known = {
            "core-metadata": link.metadata and dict([link.metadata]),
            "size": link.size,
            "upload-time": link.upload_time,
        }
        entry |= {key: value for key, value in known.items() if value is not None}
        yield b"," * bool(versions) + dump_json(entry)
        versions[link.version], sized = None, sized and link.size is not None
    # Version 1.1 promises every file's size.
    rest = {
        "name": rules.name,
        "versions": list(versions),
        "meta": {"api-version": "1.1" if sized else "1.0"},
    }
    yield b"]," + dump_json(rest)[1:]
