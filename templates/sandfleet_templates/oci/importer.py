"""Imports a container image or a tarball: verifies its layers and writes them to an ext4 file."""

import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Literal

from sandfleet.errors import InvalidRequest
from sandfleet.models.oci.config import ImageConfig, ImageRecord
from sandfleet.models.oci.files import ImageFiles, check_digest, in_folder, require
from sandfleet.models.oci.selection import Blob, select_image
from sandfleet_templates.models import Progress
from sandfleet_templates.oci import blobs
from sandfleet_templates.oci.blobs import Hashed
from sandfleet_templates.oci.packages import InstalledPackage, list_packages
from sandfleet_templates.rootfs import ImageBuilder, ImageLimits
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.compression import Decompressed

_MAX_PADDING = 16 << 20


class ImportedImage(ImageRecord):
    format: Literal[1] = 1
    digest: str  # SHA-256 of the ext4 file in bare hex, as `models.Image` has it
    size: int  # of the ext4 file
    entries: int
    source_digest: str  # `sha256:...` of the manifest; without one, of the configuration or the tarball
    config: ImageConfig
    packages: tuple[InstalledPackage, ...]


def import_image(
    source: Path,
    out: Path,
    *,
    image: str | None = None,
    limits: ImageLimits | None = None,
    cancel: threading.Event | None = None,
    progress: Progress = lambda line: None,
) -> ImportedImage:
    """Write the source's files to `out`. `image` picks one of several by name, tag or digest."""
    limits = limits or ImageLimits()
    budget = Budget(replace(limits, entries=ImageLimits.entries), cancel)  # for the archive around the layers
    with ExitStack() as stack:
        if source.is_dir():
            files: ImageFiles | None = in_folder(source)
        else:
            files = blobs.in_archive(source, out.parent, budget, stack)
        if files is None:
            stack.close()  # frees the unpacked copy
        builder = stack.enter_context(ImageBuilder(out, limits, cancel=cancel))
        if files:
            source_digest, config = _add_image(builder, files, image, budget, progress)
        elif image:
            raise InvalidRequest(f"The archive is a root file system, so it has no image {image!r}.")
        else:
            progress("Unpacking the root file system")
            source_digest, config = _add_tarball(builder, source, budget), ImageConfig()
        packages = list_packages(builder.names, builder.read)
        progress("Writing the file system")
        entries = builder.finish()
    try:
        with out.open("rb") as file:
            digest = Hashed(file, budget).digest().partition(":")[2]
    except BaseException:
        out.unlink()
        raise
    return ImportedImage(
        digest=digest,
        size=out.stat().st_size,
        entries=entries,
        source_digest=source_digest,
        config=config,
        packages=packages,
    )


def _add_tarball(builder: ImageBuilder, source: Path, budget: Budget) -> str:
    with source.open("rb") as file:
        stored = Hashed(file, budget)
        plain = Decompressed(stored, "The archive")
        builder.add_tar(plain)
        Hashed(plain, budget).digest(at_most=_MAX_PADDING)  # a compressor's checksum comes last
        if not builder.names.root.children:
            raise InvalidRequest("The archive holds no files. Make it again.")
        return stored.digest()


def _add_image(
    builder: ImageBuilder, files: ImageFiles, wanted: str | None, budget: Budget, progress: Progress
) -> tuple[str, ImageConfig]:
    chosen, configuration = select_image(files, wanted)
    plain_digests, count = configuration.rootfs.diff_ids, len(chosen.layers)
    if len(plain_digests) != count:
        raise InvalidRequest(f"The image has {count} layers, but its configuration has {len(plain_digests)}.")
    for layer in chosen.layers:
        require(files, layer.name)  # before minutes are spent on the others
    for number, (layer, plain_digest) in enumerate(zip(chosen.layers, plain_digests, strict=True), 1):
        progress(f"Unpacking layer {number} of {count}")
        _add_layer(builder, files, layer, plain_digest, f"Layer {number} of {count}", budget)
        builder.end_layer()
    digest = chosen.manifest.digest if chosen.manifest else chosen.config.digest
    assert digest
    return digest, configuration.defaults()


def _add_layer(
    builder: ImageBuilder, files: ImageFiles, layer: Blob, expected: str, what: str, budget: Budget
) -> None:
    stored = Hashed(require(files, layer.name), budget, layer.digest or expected)

    def check_stored() -> None:
        if layer.digest:
            check_digest(what, stored.digest(), layer.digest)

    try:
        plain = Hashed(Decompressed(stored, what), budget, expected)
        builder.add_tar(plain, whiteouts=True, what=what, needs_end=False)
        found = plain.digest(at_most=_MAX_PADDING)
    except InvalidRequest:
        check_stored()  # a wrong digest explains whatever else looked wrong
        raise
    check_stored()
    check_digest(what, found, expected)
