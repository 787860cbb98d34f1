"""Programs from within npm's packages: Yarn's own releases, and corepack, which knows where they are."""

import json
import re
import tarfile
import zlib
from contextlib import closing
from functools import partial
from typing import Any

from sandfleet.models.spec.network import PackageRules
from sandfleet.models.spec.units import MIB

from ..downloads import Download, RemoteFile
from ..errors import PackageMissing
from ..file_cache import CachedContent
from ..indexes import dump_json
from ..rules import VersionRules
from ..tasks import off_loop
from ..upstreams.tool_defaults import COREPACK_SOURCE
from . import npm
from .common import IndexPage, PackageRequest, SharedCache

RELEASES = "yarn releases"
# It has the very file that Yarn's site has, so the hash in a `packageManager` field matches.
_PACKAGE, _PROGRAM = "@yarnpkg/cli-dist", "bin/yarn.js"
_LARGEST = 32 * MIB


def parse(path: str) -> PackageRequest:
    if path == "tags":
        return PackageRequest(_PACKAGE)
    if (match := re.fullmatch(rf"([^/]+)/packages/yarnpkg-cli/{_PROGRAM}", path)) and npm.is_version(
        match[1]
    ):
        return PackageRequest(_PACKAGE, match[1], _PROGRAM)
    raise PackageMissing("this is not a release of Yarn")


async def answer(
    shared: SharedCache, wanted: PackageRequest, rules: VersionRules, *, granted: bool
) -> IndexPage | RemoteFile:
    if wanted.file:
        return await _unpacked(shared, await npm.answer(shared, wanted, rules, "", granted=granted))
    document = await _document(shared, wanted, rules, granted=granted)
    latest = document["dist-tags"].get("latest")
    aliases = dict.fromkeys(("stable", "canary", "berry"), latest)
    tags = {"latest": aliases, "aliases": aliases, "tags": list(document["versions"])[::-1]}
    return IndexPage("application/json", None, iter([dump_json(tags)]))


async def corepack_source(shared: SharedCache) -> str:
    rules = VersionRules.of(PackageRules(), "npm", "corepack")
    document = await _document(shared, PackageRequest("corepack", path="latest"), rules, granted=True)
    wanted = PackageRequest("corepack", document["version"], COREPACK_SOURCE)
    tarball = await npm.answer(shared, wanted, rules, "", granted=True)
    assert isinstance(tarball, RemoteFile)
    async with shared.downloads.whole(tarball) as download:
        return (await off_loop(partial(_member, download, COREPACK_SOURCE))).decode(errors="replace")


async def _document(
    shared: SharedCache, wanted: PackageRequest, rules: VersionRules, *, granted: bool
) -> Any:
    page = await npm.answer(shared, wanted, rules, "", granted=granted)
    assert isinstance(page, IndexPage)
    with closing(page):
        return await off_loop(lambda: json.loads(b"".join(page.pieces)))


async def _unpacked(shared: SharedCache, tarball: IndexPage | RemoteFile) -> RemoteFile:
    """The program, stored as a file of its own."""
    assert isinstance(tarball, RemoteFile)
    program = RemoteFile(tarball.upstream, f"{_PROGRAM} of {tarball.key}", (), None, version=tarball.version)
    if stored := shared.store.open(program.key):
        with stored:
            return program
    async with shared.downloads.whole(tarball) as download:
        await off_loop(lambda: shared.downloads.add(program, _member(download, _PROGRAM)))
    return program


def _member(download: Download, name: str) -> bytes:
    try:
        with tarfile.open(fileobj=CachedContent(download.file, download.size), mode="r|gz") as archive:
            for member in archive:
                if member.name == f"package/{name}" and member.isfile() and member.size <= _LARGEST:
                    content = archive.extractfile(member)
                    assert content
                    return content.read()
    except (tarfile.TarError, zlib.error, EOFError):
        pass
    raise PackageMissing(f"the npm upstream's package has no {name}")
