"""Finds the one linux/amd64 image among all that a source holds."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...errors import InvalidRequest, TooLarge
from .documents import (
    Configuration,
    Descriptor,
    DockerSaveManifest,
    OciManifest,
    OciPlatform,
    parse,
)
from .files import ImageFiles, blob_name, document

_NAME_KEYS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_MANIFEST_TYPES = (
    "",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_CONFIG_TYPES = (
    "",
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
)
_MOST_MANIFESTS = 256
_MOST_LAYERS = 256


@dataclass(frozen=True)
class Blob:
    name: str
    digest: str | None  # old archives state none for a layer as it is stored


@dataclass(frozen=True)
class SelectedImage:
    manifest: Descriptor | None
    config: Blob
    layers: Sequence[Blob]
    variant: str


@dataclass
class _Search:
    files: ImageFiles
    others: set[str] = field(default_factory=set)  # platforms that do not fit
    absent: bool = False
    visits: int = 0

    def visit(self) -> None:
        self.visits += 1
        if self.visits > _MOST_MANIFESTS:
            raise TooLarge(f"The source holds more than {_MOST_MANIFESTS} manifests. Save one image alone.")

    def fits(self, platform: OciPlatform) -> bool:
        if not platform.fits and platform.os != "unknown":  # attestations are unknown/unknown
            self.others.add(platform.label)
        return platform.fits

    def images(self, descriptor: Descriptor) -> Iterator[SelectedImage]:
        if descriptor.mediaType not in _MANIFEST_TYPES:  # an index may list any kind of file
            return
        if "vnd.docker.reference.type" in descriptor.annotations or not self.fits(descriptor.platform):
            return
        self.visit()
        name = blob_name(descriptor.digest)
        if self.files(name) is None:  # `docker save` lists all platforms, and holds those that were pulled
            self.absent = True
            return
        manifest = parse(OciManifest, document(self.files, name, descriptor.digest), "manifest")
        for child in manifest.manifests:
            yield from self.images(child)
        signs = any(layer.mediaType.endswith("json") for layer in manifest.layers)  # cosign, in-toto
        if manifest.config and manifest.config.mediaType in _CONFIG_TYPES and not signs:
            blobs = [Blob(blob_name(d.digest), d.digest) for d in (manifest.config, *manifest.layers)]
            yield from self.image(descriptor, blobs[0], blobs[1:])

    def image(
        self, manifest: Descriptor | None, config: Blob, layers: Sequence[Blob]
    ) -> Iterator[SelectedImage]:
        if len(layers) > _MOST_LAYERS:
            raise TooLarge(f"The image has {len(layers)} layers, and the limit is {_MOST_LAYERS}.")
        data = document(self.files, config.name, config.digest)
        if self.fits(platform := parse(OciPlatform, data, "configuration")):
            config = Blob(config.name, config.digest or f"sha256:{hashlib.sha256(data).hexdigest()}")
            variant = (manifest and manifest.platform.variant) or platform.variant or "v1"
            yield SelectedImage(manifest, config, layers, variant)


def select_image(files: ImageFiles, wanted: str | None) -> tuple[SelectedImage, Configuration]:
    """`wanted` is a name, a tag or a digest, and is needed only among several images."""
    search = _Search(files)
    offers = _offers(search)
    if wanted:
        known = [names[0] for names, _ in offers]
        named = [offer for offer in offers if any(_is_named(name, wanted) for name in offer[0])]
        alike = [offer for offer in offers if any(_is_short_for(name, wanted) for name in offer[0])]
        if not (offers := named or alike):
            raise InvalidRequest(f"The source has no image {wanted!r}. It has: {_list(known)}.")
    found: dict[str | None, tuple[str, SelectedImage]] = {}
    for names, images in offers:
        # Later variants of amd64 need instructions that a host may lack.
        if image := min(images, key=lambda image: image.variant, default=None):
            found.setdefault(image.config.digest, (names[0], image))
    if len(found) > 1:
        known = [name for name, _ in found.values()]
        raise InvalidRequest(f"The source holds several images. Name the one to import: {_list(known)}.")
    if not found:
        if search.absent:
            cause = "lists an image that it does not hold"
        else:
            cause = f"is for {_list(sorted(search.others))}" if search.others else "holds no image"
        raise InvalidRequest(
            f"The source {cause}, and Sandfleet needs one for linux/amd64. "
            "Pull or build it with --platform linux/amd64, and save it again."
        )
    [(_, image)] = found.values()
    return image, parse(Configuration, document(files, image.config.name), "configuration")


def _offers(search: _Search) -> list[tuple[list[str], Iterator[SelectedImage]]]:
    """The names of each entry, with its images, which are read only on demand."""
    files = search.files
    index = (
        parse(OciManifest, document(files, "index.json"), "index.json")
        if files("index.json")
        else OciManifest()
    )
    if index.manifests or not files("manifest.json"):
        return [
            ([*filter(None, map(entry.annotations.get, _NAME_KEYS)), entry.digest], search.images(entry))
            for entry in index.manifests
        ]
    offers = []
    for saved in parse(DockerSaveManifest, document(files, "manifest.json"), "manifest.json").root:
        search.visit()
        match = re.search(r"([0-9a-f]{64})(\.json)?$", saved.Config)
        config = Blob(saved.Config, f"sha256:{match[1]}" if match else None)
        images = search.image(None, config, [Blob(name, None) for name in saved.Layers])
        offers.append(([*saved.RepoTags, config.digest or saved.Config], images))
    return offers


def _is_named(name: str, wanted: str) -> bool:
    return name.removesuffix(":latest") == wanted.removesuffix(":latest") or name.endswith(f":{wanted}")


def _is_short_for(name: str, wanted: str) -> bool:
    """Whether one is the other without its registry. Tools differ in whether they write the default one."""

    def shortened(full: str) -> str:
        host, slash, path = full.partition("/")
        if not slash or not (host == "localhost" or "." in host or ":" in host):
            return full
        return re.sub(r"\Alibrary/(?=[^/]+\Z)", "", path)

    name, wanted = name.removesuffix(":latest"), wanted.removesuffix(":latest")
    return shortened(name) == wanted or shortened(wanted) == name


def _list(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.200}" for name in names[:10]) + (" and more" if names[10:] else "") or "none"
