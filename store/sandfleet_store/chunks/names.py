"""The names under which the ledger and the object store know content."""

import base64
import hmac
from collections.abc import Iterable

from ..secrets.keys import Keyring

FLEET = ""
"""Owns what all tenants share: the kit, stock images, and base snapshots in which only the agent has run."""


class Namespace:
    """Names are hashes with a key of their owner's, so equal bytes of two tenants have nothing in common."""

    def __init__(self, keyring: Keyring, owner: str) -> None:
        self._key = keyring.derive(f"names:{owner}", 0)  # a rotation must not rename all that is stored

    def part(self, sha256: str) -> str:
        return self._hash(b"part" + sha256.encode()).hex()

    def pack(self, digests: Iterable[bytes]) -> str:
        return self._hash(b"pack" + b"".join(digests))[:16].hex()

    def chunk(self, digest: bytes) -> str:
        """Redis has one of these for every chunk, so it is as short as is safe."""
        return base64.b64encode(self._hash(b"chunk" + digest)[:15]).decode()

    def _hash(self, content: bytes) -> bytes:
        return hmac.digest(self._key, content, "sha256")
