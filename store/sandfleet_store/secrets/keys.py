"""The keys that encrypt what is stored. The fleet key only wraps them, so it can change while they stay."""

import base64
import hmac
import json
import secrets
from dataclasses import dataclass, field
from datetime import datetime

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sandfleet.errors import HostError

from ..ledger.connection import LedgerConnection, datetime_of, ms

_KEY, _NONCE = 32, 12


def derive(secret: bytes, purpose: str) -> bytes:
    return hmac.digest(secret, purpose.encode(), "sha256")


@dataclass(frozen=True)
class Keyring:
    """Each rotation adds a generation. New data takes the newest, and old data names its own."""

    generations: tuple[bytes, ...] = field(repr=False)

    @property
    def newest(self) -> int:
        return len(self.generations) - 1

    def derive(self, purpose: str, generation: int) -> bytes:
        if not 0 <= generation <= self.newest:
            raise ValueError(f"it needs key {generation}, which this fleet does not have")
        return derive(self.generations[generation], purpose)

    def seal(self, data: bytes, place: str) -> str:
        """The result decrypts only with the same `place`, which is the encryption's associated data."""
        nonce = secrets.token_bytes(_NONCE)
        sealed = AESGCM(self.derive("seal", self.newest)).encrypt(nonce, data, place.encode())
        return f"1.{self.newest}.{base64.b64encode(nonce + sealed).decode()}"

    def unseal(self, text: str, place: str) -> bytes:
        try:
            _, generation, encoded = text.split(".")
            sealed = base64.b64decode(encoded)
            cipher = AESGCM(self.derive("seal", int(generation)))
            return cipher.decrypt(sealed[:_NONCE], sealed[_NONCE:], place.encode())
        except (ValueError, InvalidTag):
            raise HostError(f"{place} does not decrypt: it was changed in Redis") from None


@dataclass(frozen=True)
class Rotation:
    """Which generation webhook secrets, tenants' authorities and placeholders follow.

    It is the newest, except in a fleet last rotated by release 0.1.0, which left them at the first.
    """

    generation: int
    overlaps: dict[int, datetime]  # until when each earlier one signs webhooks too
    unfinished: str | None  # the fingerprint of the fleet key that began it, while old objects may remain


def fingerprint(fleet_key: bytes) -> str:
    return derive(fleet_key, "fingerprint").hex()[:16]


def _wrap(keyring: Keyring, fleet_key: bytes) -> str:
    return Keyring((fleet_key,)).seal(b"".join(keyring.generations), "the keyring")


def _unwrap(text: str, fleet_key: bytes) -> Keyring:
    joined = Keyring((fleet_key,)).unseal(text, "the keyring")
    return Keyring(tuple(joined[at : at + _KEY] for at in range(0, len(joined), _KEY)))


class KeyStore:
    """The ledger holds the keyring once for each fleet key that is valid."""

    def __init__(
        self, connection: LedgerConnection, fleet_key: str, old_fleet_key: str | None = None
    ) -> None:
        self._connection = connection
        self._own = fleet_key.encode()
        self._old = old_fleet_key.encode() if old_fleet_key else None

    async def load(self) -> Keyring:
        """Read at each use, so that a rotation needs no restart to take effect."""
        return (await self._load())[0]

    async def _load(self) -> tuple[Keyring, str]:
        while True:
            found = await self._connection.hash("keyring")
            if wrapped := found.get(fingerprint(self._own)):
                return _unwrap(wrapped, self._own), wrapped
            known = self._old and found.get(fingerprint(self._old))
            if self._old and known:
                keyring = _unwrap(known, self._old)
            elif found:
                raise HostError(
                    f"SANDFLEET_FLEET_KEY is not the key of the fleet that uses {self._connection.name}"
                )
            else:
                # Not random, so that until a rotation the fleet key alone opens the object store.
                keyring = Keyring((derive(self._own, "first generation"),))
            await self._put(keyring, known or None)

    async def rotation(self) -> Rotation:
        """Read it before the keyring, which then has its generation."""
        found = await self._connection.hash("rotation")
        overlaps = {
            int(each): datetime_of(ends) for each, ends in json.loads(found.get("overlaps", "{}")).items()
        }
        return Rotation(int(found.get("generation", 0)), overlaps, found.get("unfinished"))

    async def rotate(self, overlap: float) -> Rotation:
        """Add a generation that no other fleet key opens, and take the keyring from all of those.

        If this fleet key has done so, and has not called `finish` since, that rotation stands.
        """
        while True:
            keyring, wrapped = await self._load()
            if (rotation := await self.rotation()).unfinished == fingerprint(self._own):
                return rotation
            keyring = Keyring((*keyring.generations, secrets.token_bytes(_KEY)))
            await self._put(keyring, wrapped, generation=keyring.newest, overlap=ms(overlap))

    async def finish(self, rotation: Rotation) -> None:
        await self._connection.run("secrets/finish_rotation", generation=rotation.generation)

    async def _put(self, keyring: Keyring, seen: str | None, **rotation: int) -> None:
        own, wrapped = fingerprint(self._own), _wrap(keyring, self._own)
        await self._connection.run("secrets/put_keyring", own=own, wrapped=wrapped, seen=seen, **rotation)
