"""The kit and the stock templates, as this host builds and caches them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sandfleet_store.runtime.settings import Settings
from sandfleet_templates import kit, stock
from sandfleet_templates.models import Image, Kit, Progress

IMAGE = "image"


@dataclass(frozen=True)
class LocalBuild:
    digest: str
    files: Mapping[str, Path]  # by role

    @property
    def exists(self) -> bool:
        """Somebody may have emptied the cache."""
        return all(path.exists() for path in self.files.values())


@dataclass(frozen=True)
class Buildable:
    """Both calls block."""

    key: str
    title: str
    find: Callable[[], LocalBuild | None]
    build: Callable[[Progress], LocalBuild]  # unless it is cached
    is_kit: bool = False


def buildable_kit(settings: Settings) -> Buildable:
    def local(made: Kit) -> LocalBuild:
        files = {"kernel": made.kernel, "initramfs": made.initramfs, "tools": made.tools}
        return LocalBuild(made.digest, files)

    def find() -> LocalBuild | None:
        return local(found) if (found := kit.cached_kit(settings.cache)) else None

    def build(progress: Progress) -> LocalBuild:
        return local(kit.ensure_kit(settings.cache, mirror=settings.mirror, progress=progress))

    return Buildable(f"kit-{kit.source_fingerprint()}", "the guest kit", find, build, is_kit=True)


def buildable_stock(settings: Settings, ref: str) -> Buildable:
    name, version = stock.resolve(ref)
    cache, mirror = settings.cache, settings.mirror
    index = settings.pypi_url.get_secret_value() if settings.pypi_url else None

    def local(image: Image) -> LocalBuild:
        return LocalBuild(image.digest, {IMAGE: image.path})

    def find() -> LocalBuild | None:
        return local(found) if (found := stock.cached_stock(name, cache, version=version)) else None

    def build(progress: Progress) -> LocalBuild:
        return local(
            stock.ensure_stock(name, cache, version=version, mirror=mirror, index=index, progress=progress)
        )

    return Buildable(f"{name}@{version}", f"the template {name}@{version}", find, build)


def buildables(settings: Settings) -> dict[str, Buildable]:
    """All of this release, by key."""
    refs = (f"{name}@{version}" for name in stock.STOCK for version in stock.versions(name))
    every = [buildable_kit(settings), *(buildable_stock(settings, ref) for ref in refs)]
    return {each.key: each for each in every}
