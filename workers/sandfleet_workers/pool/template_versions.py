"""The images of templates. A tenant's is opened once, and stays open while it is in use."""

from collections.abc import AsyncIterator, Container
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from sandfleet.errors import HostError
from sandfleet_store.ledger.leases.attempts import HeldVersion
from sandfleet_store.ledger.storage.shared_builds import StockPin
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_templates.models import PATH, Image, LazyDrive, Progress, Startup
from sandfleet_templates.oci import ImageConfig

from ..parts.part import Part
from ..parts.pins import Pins
from ..parts.store import PartStore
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

    def image(self, ref: str, identity: str, source: Path | LazyDrive) -> Image:
        (name, _, version), config = ref.partition("@"), self.config
        env, cwd, user = {"PATH": PATH, **config.env}, config.workdir or Image.cwd, config.user or Image.user
        return Image(name, int(version), self.digest, source, env, cwd, user, self.startup, identity)


@dataclass
class _PinnedImage:
    pins: Pins
    users: int = 0


class TemplateImages:
    def __init__(self, stock: StockImages, parts: PartStore) -> None:
        self.stock, self._parts = stock, parts
        self._held: dict[str, _PinnedImage] = {}

    @asynccontextmanager
    async def use(
        self,
        tenant: str,
        ref: str,
        version: HeldVersion | None,
        progress: Progress,
        pin: StockPin | None = None,
    ) -> AsyncIterator[Image]:
        """Without `version`, it is a stock template, of which `pin` chooses the build."""
        if version is None:
            async with self.stock.use(ref, progress, pin) as image:
                yield image
            return
        document = VersionDocument.parse(ref, version.document)
        held = self._held.setdefault(version.id, _PinnedImage(Pins(self._parts.cache, tenant)))
        held.users += 1
        try:
            part = Part(sha256=document.digest, size=document.size)
            if part.sha256 not in held.pins or not await held.pins.is_unchanged(part.sha256):
                open_image = partial(self._parts.open, held.pins, "image", part)
                await retry_while_unavailable("fetching a template", open_image)
            yield document.image(ref, version.id, held.pins.source(part.sha256))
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
