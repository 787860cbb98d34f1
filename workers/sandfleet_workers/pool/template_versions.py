"""The images of templates. A tenant's is fetched once, and pinned in the cache while it is in use."""

from collections.abc import AsyncIterator, Container
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from sandfleet.errors import HostError
from sandfleet_store.ledger.leases.attempts import HeldVersion
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_templates.models import PATH, Image, Progress, Startup
from sandfleet_templates.oci import ImageConfig

from ..snapshots.manifest import Part
from ..snapshots.part_cache import PartCache, Pins
from ..snapshots.store import SnapshotStore
from .stock_images import StockImages


class VersionDocument(BaseModel):
    """What the ledger keeps of a version for workers. Every later release reads it."""

    format: Literal[1] = 1
    digest: str
    size: int
    config: ImageConfig
    startup: Startup

    @classmethod
    def parse(cls, ref: str, text: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError:
            raise HostError(f"{ref} was built by a newer version of Sandfleet; upgrade this worker") from None

    def image(self, ref: str, identity: str, path: Path) -> Image:
        (name, _, version), config = ref.partition("@"), self.config
        env, cwd, user = {"PATH": PATH, **config.env}, config.workdir or Image.cwd, config.user or Image.user
        return Image(name, int(version), self.digest, path, env, cwd, user, self.startup, identity)


@dataclass
class _PinnedImage:
    pins: Pins
    users: int = 0


class TemplateImages:
    def __init__(self, stock: StockImages, snapshots: SnapshotStore, parts: PartCache) -> None:
        self.stock, self._snapshots, self._parts = stock, snapshots, parts
        self._held: dict[str, _PinnedImage] = {}

    @asynccontextmanager
    async def use(self, ref: str, version: HeldVersion | None, progress: Progress) -> AsyncIterator[Image]:
        """Without `version`, it is a stock template."""
        if version is None:
            yield await self.stock.get(ref, progress)
            return
        document = VersionDocument.parse(ref, version.document)
        held = self._held.setdefault(version.id, _PinnedImage(Pins(self._parts)))
        held.users += 1
        try:
            part = Part(sha256=document.digest, size=document.size)
            fetch = partial(self._snapshots.fetch_part, held.pins, "image", part)
            await retry_while_unavailable("fetching a template", fetch)
            yield document.image(ref, version.id, held.pins.path(part.sha256))
        finally:
            held.users -= 1

    def identities(self) -> set[str]:
        return set(self._held)

    def release_unused(self, wanted: Container[str]) -> set[str]:
        """Leave to the cache those that no attempt uses and that are not `wanted`, and say which."""
        unused = {each for each, held in self._held.items() if not held.users and each not in wanted}
        for identity in unused:
            self._held.pop(identity).pins.release()
        return unused
