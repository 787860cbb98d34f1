"""PyPI's JSON API, which Poetry reads. Few mirrors have it, so it is made from the index and the wheels."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from email.parser import HeaderParser
from functools import partial
from itertools import groupby
from typing import Any

from packaging.version import InvalidVersion, Version

from sandfleet.models.spec.units import MIB

from ..downloads import Download
from ..errors import PackageDenied, PackageMissing
from ..file_cache import CachedContent, CachedFile
from ..indexes import dump_json
from ..rules import VersionRules
from ..tasks import off_loop
from ..upstreams.client import Upstream
from .common import IndexPage, SharedCache
from .pypi_index import FileLink, links_by_version, links_in

_LARGEST_WHEEL = 64 * MIB  # that is fetched only for its metadata
_LARGEST_METADATA = 8 * MIB
_FIELDS = ("name", "summary", "license", "author", "home-page", "requires-python")


async def answer(
    shared: SharedCache,
    upstream: Upstream,
    index: CachedFile,
    version: str | None,
    rules: VersionRules,
    base: str,
) -> IndexPage:
    """About one release, or about the project and its latest."""
    files = await off_loop(partial(_release, index, version, rules), index.size)
    yanked = all(link.yanked for link in files) and files[0].yanked
    info = {
        "name": rules.name,
        "summary": "",
        "requires_dist": None,
        "requires_python": files[0].requires_python,
    }
    info |= await _metadata(shared, upstream, files)
    about = {"version": files[0].version, "yanked": bool(yanked), "yanked_reason": yanked or None}
    document = {"info": info | about, "urls": [_file(link, rules.name, base) for link in files]}
    pieces = iter([dump_json(document)]) if version else _with_releases(document, index, rules, base)
    return IndexPage("application/json", index, pieces)


def _release(index: CachedFile, version: str | None, rules: VersionRules) -> list[FileLink]:
    """The files of that version, or else of the latest that is allowed."""
    refusals = {each: rules.refusal(each) for each in dict.fromkeys(link.version for link in links_in(index))}
    allowed = {each: _order(each) for each, refusal in refusals.items() if not refusal}
    if refusals and not allowed:
        raise PackageDenied(f"{next(iter(refusals.values()))}, and the index has no version that is allowed")
    chosen = _order(version) if version else max(allowed.values(), default=None)
    if not (files := [link for link in links_in(index) if allowed.get(link.version, ()) == chosen]):
        raise PackageMissing(f"the index of {rules.name} does not list this version")
    return files


def _with_releases(document: object, index: CachedFile, rules: VersionRules, base: str) -> Iterator[bytes]:
    yield dump_json(document)[:-1] + b',"releases":{'
    comma = b""
    for version, links in groupby(links_by_version(index), lambda link: link.version):
        if not rules.refusal(version):
            yield comma + dump_json({version: [_file(link, rules.name, base) for link in links]})[1:-1]
            comma = b","
    yield b"}}"


def _order(version: str) -> tuple[bool, Version, str]:
    try:
        return not Version(version).is_prerelease, Version(version), ""
    except InvalidVersion:
        return False, Version("0"), version


def _file(link: FileLink, name: str, base: str) -> dict[str, Any]:
    return {
        "filename": link.file,
        "url": link.address(name, base),
        "digests": dict([link.digest] if link.digest else []),
        "packagetype": "sdist" if link.python == "source" else "bdist_wheel",
        "python_version": link.python,
        "requires_python": link.requires_python,
        "size": link.size,
        "upload_time": link.upload_time and link.upload_time[:19],
        "upload_time_iso_8601": link.upload_time,
        "yanked": bool(link.yanked),
        "yanked_reason": link.yanked,
    }


async def _metadata(shared: SharedCache, upstream: Upstream, files: Sequence[FileLink]) -> dict[str, Any]:
    """Where it is not at hand, Poetry reads it from the files itself."""
    wheels = [link for link in files if link.python != "source"]
    link = min(wheels, key=lambda each: (not each.metadata, each.size or 0), default=None)
    if not link or (not link.metadata and (link.size or 0) > _LARGEST_WHEEL):
        return {}
    async with shared.downloads.whole(link.remote(upstream, metadata=bool(link.metadata))) as download:
        text = await off_loop(partial(_read, download, in_wheel=not link.metadata))
    fields = HeaderParser().parsestr(text)
    found: dict[str, Any] = {name.replace("-", "_"): fields[name] for name in _FIELDS if name in fields}
    return found | {"requires_dist": fields.get_all("requires-dist", []) if text else None}


def _read(download: Download, *, in_wheel: bool) -> str:
    content = CachedContent(download.file, download.size)
    if not in_wheel:
        return content.read(_LARGEST_METADATA).decode(errors="replace")
    try:
        with zipfile.ZipFile(content) as wheel:
            for name in wheel.namelist():
                if name.endswith(".dist-info/METADATA") and name.count("/") == 1:
                    with wheel.open(name) as file:
                        return file.read(_LARGEST_METADATA).decode(errors="replace")
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
        pass
    return ""
