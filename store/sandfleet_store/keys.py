"""The keys that encrypt what is stored. The fleet key only opens them, so it can change while they stay."""

import base64
import hmac
import secrets
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sandfleet._errors import HostError

from .ledger.connection import Connection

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
        """The result opens only for the same `place`, so it cannot be moved to another's."""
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


def _fingerprint(fleet_key: bytes) -> str:
    return derive(fleet_key, "fingerprint").hex()[:16]


def _wrap(keyring: Keyring, fleet_key: bytes) -> str:
    return Keyring((fleet_key,)).seal(b"".join(keyring.generations), "the keyring")


def _unwrap(text: str, fleet_key: bytes) -> Keyring:
    joined = Keyring((fleet_key,)).unseal(text, "the keyring")
    return Keyring(tuple(joined[at : at + _KEY] for at in range(0, len(joined), _KEY)))


class Keys:
    """The ledger holds the keyring once for each fleet key that is valid."""

    def __init__(self, connection: Connection, fleet_key: str, old_fleet_key: str | None = None) -> None:
        self._connection = connection
        self._own = fleet_key.encode()
        self._old = old_fleet_key.encode() if old_fleet_key else None

    async def load(self) -> Keyring:
        """Read at each use, so that a rotation needs no restart to take effect."""
        return (await self._load())[0]

    async def _load(self) -> tuple[Keyring, str]:
        while True:
            found = await self._connection.hash("keyring")
            if wrapped := found.get(_fingerprint(self._own)):
                return _unwrap(wrapped, self._own), wrapped
            known = self._old and found.get(_fingerprint(self._old))
            if self._old and known:
                keyring = _unwrap(known, self._old)
            elif found:
                raise HostError(
                    f"SANDFLEET_FLEET_KEY is not the key of the fleet that uses {self._connection.name}"
                )
            else:
                keyring = Keyring((derive(self._own, "first generation"),))
            await self._put(keyring, known or None, alone=False)

    async def rotate(self) -> Keyring:
        """Add a generation that no other fleet key opens, and take the keyring from all of those."""
        while True:
            keyring, wrapped = await self._load()
            keyring = Keyring((*keyring.generations, secrets.token_bytes(_KEY)))
            if await self._put(keyring, wrapped, alone=True):
                return keyring

    async def _put(self, keyring: Keyring, seen: str | None, *, alone: bool) -> bool:
        own, wrapped = _fingerprint(self._own), _wrap(keyring, self._own)
        return bool(
            await self._connection.run("put_keyring", own=own, wrapped=wrapped, seen=seen, alone=alone)
        )
