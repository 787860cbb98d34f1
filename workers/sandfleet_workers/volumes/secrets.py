"""The values of secrets that a volume's files may hold. They are masked for whoever mounts it."""

import secrets
from typing import Self

from pydantic import BaseModel, Field

from sandfleet_store.runtime.aio import in_thread
from sandfleet_workers.parts.part import Part
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.parts.store import PartStore

_ROLE = "volume's list of secrets"


class VolumeSecrets(BaseModel, frozen=True, hide_input_in_errors=True):
    """Stored as a part of its own, since only parts are encrypted."""

    values: list[str] = Field(repr=False)
    minted: list[str] = Field(repr=False)  # those of them that were short-lived, and may be forgotten
    # A part is named by its hash, against which a weak secret could otherwise be guessed.
    salt: str = Field(default_factory=lambda: secrets.token_hex(16))

    @classmethod
    async def fetch(cls, parts: PartStore, tenant: str, part: Part) -> Self:
        with Pins(parts.cache, tenant) as pins:
            path = await parts.fetch(pins, _ROLE, part)
            return cls.model_validate_json(await in_thread(path.read_bytes))

    async def store(self, parts: PartStore, tenant: str) -> tuple[Part, str]:
        """Return the part, and the name of its record."""
        with Pins(parts.cache, tenant) as pins:
            async with parts.cache.draft() as draft:
                await in_thread(draft.write_bytes, self.model_dump_json().encode())
                part = await pins.add(draft)
            return part, await parts.upload(pins, _ROLE, part)
