"""npm's registry API: a package's document, and its tarballs."""

import base64
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, BinaryIO
from urllib.parse import urljoin

from sandfleet.models.spec.units import MIB

from ..downloads import RemoteFile
from ..errors import PackageDenied, PackageMissing
from ..file_cache import CachedFile
from ..indexes import IndexFormat, dump_json, load_json
from ..rules import VersionRules
from ..tasks import off_loop
from ..upstreams.client import UpstreamResponse
from .common import IndexPage, PackageRequest, SharedCache

_PART = r"[A-Za-z0-9~-][\w.~-]{0,213}"
_SCOPE = r"@[A-Za-z0-9_~-][\w.~-]{0,213}/"
_VERSION = re.compile(r"[0-9]{1,20}\.[0-9]{1,20}\.[0-9]{1,20}[0-9A-Za-z.+-]{0,190}")
_DOCUMENT = re.compile(rf"({_SCOPE}_*{_PART}|{_PART})(?:/([\w.+-]{{1,250}}))?/?", re.ASCII)
# A lock file's address may begin with the path of the registry that it was made with.
_TARBALL = re.compile(rf"(?:\A|/)(?:({_SCOPE})(_*{_PART})|({_PART}))/-/(?:{_SCOPE})?([^/]+)\.tgz\Z", re.ASCII)
_KEYS = "-/npm/v1/keys"
_ALGORITHMS = ("sha512", "sha384", "sha256", "sha1")
_OF_DIST = ("integrity", "shasum", "fileCount", "unpackedSize", "signatures")
_OF_PACKAGE = ("dist-tags", "time", "description", "license", "homepage", "repository")
# What the registry's short form of a document, which installers ask for, says of a version.
_SHORT = "application/vnd.npm.install-v1+json"
_IN_SHORT = frozenset(
    {
        *("name", "version", "deprecated", "bin", "directories", "engines", "funding", "cpu", "os"),
        *("dependencies", "optionalDependencies", "devDependencies", "acceptDependencies"),
        *("bundleDependencies", "bundledDependencies", "peerDependencies", "peerDependenciesMeta"),
        *("hasInstallScript", "_hasShrinkwrap"),
    }
)
# Bulk that no install reads, and notes of the upstream's that may hold its addresses.
_DROPPED = ("readme", "maintainers", "contributors", "_resolved", "_from", "_npmOperationalInternal")


def is_version(text: str) -> bool:
    return bool(_VERSION.fullmatch(text))


def parse(path: str) -> PackageRequest:
    if path == _KEYS:
        return PackageRequest(None, path=_KEYS)
    # Beneath `-/` are the registry's other calls, such as `whoami`.
    if (match := _DOCUMENT.fullmatch(path)) and not (match[1] == "-" and match[2]):
        # What follows the name is a version or a tag, so the rules are checked once that is resolved.
        return PackageRequest(match[1], path=match[2] or "")
    if match := _TARBALL.search(path):
        base = match[2] or match[3]
        version = match[4].removeprefix(f"{base}-")
        if _VERSION.fullmatch(version):
            return PackageRequest((match[1] or "") + base, version, f"{base}-{version}.tgz")
    raise PackageMissing("this is neither the document nor a tarball of an npm package")


async def keys(shared: SharedCache, *, granted: bool) -> IndexPage:
    """Those with which the registry signs."""
    index = await shared.indexes.open(await shared.upstream("npm", granted=granted), _KEYS, _KEYS_KIND)
    return IndexPage("application/json", index, index.lines())


async def answer(
    shared: SharedCache,
    wanted: PackageRequest,
    rules: VersionRules,
    base: str,
    accept: str = "",
    *,
    granted: bool,
) -> IndexPage | RemoteFile:
    name = rules.name
    upstream = await shared.upstream("npm", name.rpartition("/")[0], granted=granted)
    index = await shared.indexes.open(upstream, name.replace("/", "%2f"), _KIND)
    if wanted.path:
        return IndexPage("application/json", index, _render_one(index, rules, base, wanted.path))
    if wanted.version is None:
        short = _SHORT in accept
        return IndexPage(
            _SHORT if short else "application/json", index, _render(index, rules, base, short=short)
        )
    with index:
        found = await off_loop(partial(_find, index, wanted.version))
    if not found:
        raise PackageMissing(f"the npm upstream lists no version {wanted.version} of {name}")
    url, digest = found
    return RemoteFile(upstream, f"{name}@{wanted.version}", (url,), digest, version=wanted.version)


def _condense(raw: BinaryIO, answer: UpstreamResponse) -> Iterator[bytes]:
    """A line about the package. Then one for each version: it, its source, its `dist`, and the rest."""
    document, base = load_json(raw, _slim), str(answer.url)
    head = {key: document[key] for key in _OF_PACKAGE if key in document}
    head["dist-tags"] = {tag: str(version) for tag, version in head.get("dist-tags", {}).items()}
    yield dump_json(head) + b"\n"
    for version, manifest in document.get("versions", {}).items():
        dist = manifest.pop("dist", None)
        if _VERSION.fullmatch(version) and isinstance(dist, dict) and "tarball" in dist:
            source = (urljoin(base, dist["tarball"]), _digest(dist))
            kept = {key: dist[key] for key in _OF_DIST if key in dist}
            parts = (source, kept, manifest | {"version": version})
            yield b"\t".join([version.encode(), *map(dump_json, parts)]) + b"\n"


_KIND = IndexFormat("application/json", 128 * MIB, _condense)
_KEYS_KIND = IndexFormat(
    "application/json", MIB, lambda raw, _: [dump_json({"keys": load_json(raw)["keys"]}), b"\n"]
)


def _slim(found: dict[str, Any]) -> dict[str, Any]:
    if isinstance(found.get("dist"), dict):  # not a list of dependencies, where these are names
        for key in _DROPPED:
            found.pop(key, None)
    return found


def _digest(dist: dict[str, Any]) -> tuple[str, str] | None:
    hashes = dict(re.findall(r"(sha\d+)-([A-Za-z0-9+/]+=*)", dist.get("integrity") or ""))
    for name in _ALGORITHMS:
        if name in hashes:
            return name, base64.b64decode(hashes[name] + "==").hex()
    return ("sha1", dist["shasum"].lower()) if dist.get("shasum") else None


def _versions(index: CachedFile) -> Iterator[tuple[str, bytes, bytes, bytes]]:
    for line in islice(index.lines(), 1, None):
        version, source, dist, manifest = line.rstrip().split(b"\t")
        yield version.decode(), source, dist, manifest


def _find(index: CachedFile, wanted: str) -> Any:
    return next((json.loads(source) for version, source, *_ in _versions(index) if version == wanted), None)


def _rank(version: str) -> tuple[bool, list[int]]:
    return "-" not in version.partition("+")[0], [int(number) for number in re.findall(r"\d+", version)]


def _head(index: CachedFile, rules: VersionRules) -> tuple[dict[str, Any], dict[str, str]]:
    """What the document says of the package, and why each refused version is."""
    head = json.loads(next(index.lines())) | {"name": rules.name}
    refusals = {version: rules.refusal(version) for version, *_ in _versions(index)}
    refused = {version: reason for version, reason in refusals.items() if reason}
    if refused:
        reason = next(iter(refused.values()))
        if len(refused) == len(refusals):
            raise PackageDenied(f"{reason}, and the registry has no version that is allowed")
        tags = {tag: version for tag, version in head["dist-tags"].items() if version not in refused}
        head["dist-tags"] = {"latest": max(refusals.keys() - refused.keys(), key=_rank)} | tags
        # npm shows this message to whoever asks for a range that only these versions are in.
        head["policyRestrictions"] = {
            "message": "; ".join(islice(dict.fromkeys(refused.values()), 3)),
            "versions": {version: {"name": rules.name, "version": version} for version in refused},
        }
    return head, refused


def _render(index: CachedFile, rules: VersionRules, base: str, *, short: bool) -> Iterator[bytes]:
    head, refused = _head(index, rules)
    if short:
        modified = times.get("modified") if isinstance(times := head.get("time"), dict) else None
        head = {key: head[key] for key in ("name", "dist-tags", "policyRestrictions") if key in head}
        head |= {"modified": modified} if modified else {}
    yield dump_json(head)[:-1] + b',"versions":{'
    comma = b""
    for version, _, dist, manifest in _versions(index):
        if version not in refused:
            text = _manifest(rules.name, version, dist, _shortened(manifest) if short else manifest, base)
            yield b'%s"%s":%s' % (comma, version.encode(), text)
            comma = b","
    yield b"}}"


def _render_one(index: CachedFile, rules: VersionRules, base: str, version_or_tag: str) -> Iterator[bytes]:
    wanted = _head(index, rules)[0]["dist-tags"].get(version_or_tag, version_or_tag)
    for version, _, dist, manifest in _versions(index):
        if version == wanted:
            rules.check(version)
            yield _manifest(rules.name, version, dist, manifest, base)
            return
    raise PackageMissing(f"the npm upstream lists no such version or tag of {rules.name}")


def _shortened(manifest: bytes) -> bytes:
    full = json.loads(manifest)
    short = {key: value for key, value in full.items() if key in _IN_SHORT}
    scripts = full.get("scripts")
    if isinstance(scripts, dict) and any(map(scripts.get, ("preinstall", "install", "postinstall"))):
        short["hasInstallScript"] = True
    return dump_json(short)


def _manifest(name: str, version: str, dist: bytes, rest: bytes, base: str) -> bytes:
    tarball = f"{base}{name}/-/{name.rpartition('/')[2]}-{version}.tgz"
    return b'{"dist":%s,%s' % (dump_json(json.loads(dist) | {"tarball": tarball}), rest[1:])
