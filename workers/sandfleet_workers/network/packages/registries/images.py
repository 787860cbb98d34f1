"""A container registry: the part of the OCI distribution protocol that pulls use."""

import hashlib
import re
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import BinaryIO, Literal

from pydantic import BaseModel, Field, ValidationError

from sandfleet.models.oci.files import DOCUMENT_LIMIT

from ..downloads import RemoteFile, SizeLimit
from ..errors import PackageDenied, PackageError, PackageMissing
from ..file_cache import CachedContent
from ..indexes import IndexFormat
from ..rules import VersionRules
from ..tasks import off_loop
from ..upstreams.client import Upstream, UpstreamResponse
from .common import IndexPage, PackageRequest, SharedCache

MANIFESTS = "manifests"

_INDEX, _MANIFEST = "application/vnd.oci.image.index.v1+json", "application/vnd.oci.image.manifest.v1+json"
_TYPES = (
    _INDEX,
    _MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_ACCEPT = ", ".join(_TYPES)
_WORD = r"[a-z0-9]++(?:(?:\.|__?|-++)[a-z0-9]++)*+"
_DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
_TAG = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}"
_PATH = re.compile(rf"v2/({_WORD}(?:/{_WORD})*)/(?:(blobs)/({_DIGEST})|({MANIFESTS})/({_DIGEST}|{_TAG}))")
_LONGEST_NAME = 255
_REMEMBERED = 5000


class _Descriptor(BaseModel):
    digest: str = Field(max_length=200)


class _Manifest(BaseModel):
    """Of one image, or the index of several."""

    version: Literal[2] = Field(alias="schemaVersion")
    media_type: str = Field("", alias="mediaType")
    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None

    @property
    def content_type(self) -> str:
        """An OCI document need not name its type."""
        if self.media_type in _TYPES:
            return self.media_type
        return _MANIFEST if self.manifests is None else _INDEX

    @property
    def parts(self) -> list[str]:
        return [each.digest for each in (*(self.manifests or ()), self.config, *(self.layers or ())) if each]


@dataclass
class ManifestPage(IndexPage):
    sha256: str = ""
    size: int = 0


class ImagePulls:
    """One guest's. A pull names a version only once, and then asks for that version's parts by digest."""

    def __init__(self) -> None:
        self._versions: OrderedDict[tuple[str, str, str], str] = OrderedDict()

    def version(self, rules: VersionRules, wanted: PackageRequest) -> str:
        """The tag or digest that a request counts as. Raises PackageDenied if the rules refuse it."""
        assert wanted.version
        reference, is_digest = wanted.version, ":" in wanted.version
        rules.check(None)
        if is_digest:
            _check_not_denied(rules, reference)
            if known := self._versions.get((rules.registry, rules.name, reference)):
                return known
            _check_digest(rules, reference, is_layer=wanted.path != MANIFESTS)
        else:
            rules.check(reference)
        return reference

    def allow(self, rules: VersionRules, version: str, digests: list[str]) -> None:
        for digest in digests:
            self._versions[key := (rules.registry, rules.name, digest)] = version
            self._versions.move_to_end(key)
        while len(self._versions) > _REMEMBERED:
            self._versions.popitem(last=False)


def parse(url: str, path: str) -> PackageRequest:
    """Its `version` is a tag or a digest. With no name, it only asks whether this is a registry."""
    if path in ("v2", "v2/"):
        return PackageRequest(None, archive=url)
    if not (match := _PATH.fullmatch(path)) or len(match[1]) > _LONGEST_NAME:
        raise PackageMissing("the cache serves only the manifests and layers of images")
    return PackageRequest(match[1], match[3] or match[5], archive=url, path=match[2] or MANIFESTS)


def greeting() -> IndexPage:
    """It asks for no login, so guests need no token service."""
    return IndexPage(
        "application/json", None, iter([b"{}"]), {"docker-distribution-api-version": "registry/2.0"}
    )


async def answer(
    shared: SharedCache,
    wanted: PackageRequest,
    rules: VersionRules,
    pulls: ImagePulls,
    version: str,
    *,
    granted: bool,
) -> ManifestPage | RemoteFile:
    """`version` is what `pulls` has said of the request."""
    assert wanted.version
    upstream = await shared.upstream(rules.registry, wanted.archive, granted=granted)
    if wanted.path != MANIFESTS:
        return replace(_file(upstream, rules.name, wanted.path, wanted.version), version=version)
    if ":" in wanted.version:
        content = await _by_digest(shared, upstream, rules.name, wanted.version)
    else:
        content = await _by_tag(shared, upstream, rules.name, wanted.version)
    manifest, sha256 = await off_loop(partial(_read, upstream, content), len(content))
    digest = wanted.version if ":" in wanted.version else f"sha256:{sha256}"
    _check_not_denied(rules, digest)
    pulls.allow(rules, version, [*manifest.parts[:_REMEMBERED], digest])
    headers = {"docker-content-digest": digest, "content-length": str(len(content))}
    return ManifestPage(manifest.content_type, None, iter([content]), headers, sha256, len(content))


def _check_not_denied(rules: VersionRules, digest: str) -> None:
    if any(":" in each and fnmatchcase(digest, each) for each in rules.deny):
        rules.check(digest)


def _check_digest(rules: VersionRules, digest: str, *, is_layer: bool) -> None:
    """Nothing says which tags a digest has, or which images have a layer. So it may be a refused one's."""
    allowed = {"*", digest} & set(rules.allow) and (not rules.pin or {"*", digest} & set(rules.pin))
    may_be_denied = any(is_layer or ":" not in each for each in rules.deny)
    if not allowed or (may_be_denied and digest not in (*rules.allow, *rules.pin)):
        raise PackageDenied(
            f"the tenant's rules limit the versions of {rules.registry}:{rules.name}, and do not list this "
            "digest; pull it by a version that they allow"
        )


def _file(upstream: Upstream, name: str, kind: str, digest: str) -> RemoteFile:
    algorithm, _, value = digest.partition(":")
    link, accept = f"./v2/{name}/{kind}/{digest}", _ACCEPT if kind == MANIFESTS else "*/*"
    title = f"{name}@{digest:.19}"
    return RemoteFile(upstream, f"{name} {kind}", (link,), (algorithm, value), title=title, accept=accept)


async def _by_digest(shared: SharedCache, upstream: Upstream, name: str, digest: str) -> bytes:
    async with shared.downloads.open(_file(upstream, name, MANIFESTS, digest)) as download:
        await download.wait(SizeLimit(DOCUMENT_LIMIT, "a manifest's limit"), whole=True)
        return await off_loop(CachedContent(download.file, download.size).read)


async def _by_tag(shared: SharedCache, upstream: Upstream, name: str, tag: str) -> bytes:
    def verify(raw: BinaryIO, answer: UpstreamResponse) -> Iterator[bytes]:
        _, sha256 = _read(upstream, content := raw.read())
        digest = f"sha256:{sha256}"
        if (claimed := answer.headers.get("docker-content-digest", "")).startswith("sha256:") and (
            claimed != digest
        ):
            raise PackageDenied(f"{name}:{tag} from {upstream.title} does not have the digest that it claims")
        # A client asks for it by this digest next, and registries ration the reads of manifests.
        shared.downloads.add(_file(upstream, name, MANIFESTS, digest), content)
        yield content

    kind = IndexFormat(_ACCEPT, DOCUMENT_LIMIT, verify)
    with await shared.indexes.open(upstream, f"v2/{name}/{MANIFESTS}/{tag}", kind) as index:
        return await off_loop(index.read)


def _read(upstream: Upstream, content: bytes) -> tuple[_Manifest, str]:
    try:
        return _Manifest.model_validate_json(content), hashlib.sha256(content).hexdigest()
    except ValidationError:
        raise PackageError(f"{upstream.title} sent no manifest of OCI's or of Docker's schema 2") from None
