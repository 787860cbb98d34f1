"""The path of an artifact link, which holds all that it grants, and a signature."""

import base64
import hashlib
import hmac
import json
from contextlib import suppress
from dataclasses import astuple, dataclass
from urllib.parse import quote

from sandfleet_store.secrets.keys import Keyring

PREFIX = "/links/"
_FORMAT = "1"


@dataclass(frozen=True)
class SignedLink:
    tenant: str
    job: str
    sha256: str
    expires_at: float
    name: str  # of the file, without its folder; it decides the media type

    @property
    def label(self) -> str:
        """Of the one origin at which a browser may render it."""
        return f"file-{hashlib.sha256(json.dumps(astuple(self)).encode()).hexdigest()[:32]}"

    def path(self, keyring: Keyring) -> str:
        grant = f"{_FORMAT}.{_encode(json.dumps(astuple(self)[:-1], separators=(',', ':')).encode())}"
        return f"{PREFIX}{grant}.{_signature(keyring, grant, self.name)}/{quote(self.name, safe='')}"

    @classmethod
    def verify(cls, keyring: Keyring, path: str) -> "SignedLink | None":
        """`path` is decoded. Nothing in it is parsed before its signature has been checked."""
        token, _, name = path.removeprefix(PREFIX).partition("/")
        grant, _, signature = token.rpartition(".")
        with suppress(ValueError):
            if hmac.compare_digest(signature.encode(), _signature(keyring, grant, name).encode()):
                version, fields = grant.split(".")
                tenant, job, sha256, expires_at = json.loads(base64.urlsafe_b64decode(fields + "=="))
                return cls(tenant, job, sha256, expires_at, name) if version == _FORMAT else None
        return None


def _encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _signature(keyring: Keyring, grant: str, name: str) -> str:
    """Only the newest key counts, so that whoever has a retired one can sign nothing."""
    key = keyring.derive("artifact links", keyring.newest)
    return _encode(hmac.digest(key, f"{grant}/{name}".encode(), "sha256"))
