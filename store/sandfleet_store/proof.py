"""How a server and a worker prove to each other that they hold the fleet's key.

A request's proof covers its method and target (which names the sandbox), the attempt's token, its body, the
time and a nonce, and is good once. The answer's proof covers the request's proof and the status. Streamed
bodies and the bodies of answers rely on TLS, as does secrecy.
"""

import hashlib
import hmac
import secrets
import time
from collections import OrderedDict
from dataclasses import dataclass

from sandfleet._errors import HostError, Unauthorized

PURPOSE = "sandbox traffic"  # what to give `Keys.for_proofs`
HEADER = "sandfleet-proof"
TOKEN_HEADER = "sandfleet-attempt"
STREAMED = "streamed"
_VERSION = "1"
_CLOCK_SKEW = 120


def digest(body: bytes | None) -> str:
    """None stands for a body that is streamed."""
    return STREAMED if body is None else hashlib.sha256(body).hexdigest()


def _mac(key: bytes, *parts: str) -> str:
    encoded = [part.encode(errors="replace") for part in parts]
    message = b"".join(len(part).to_bytes(4, "big") + part for part in encoded)
    return hmac.digest(key, message, "sha256").hex()


def _equal(expected: str, given: str) -> bool:
    return hmac.compare_digest(expected.encode(), given.encode(errors="replace"))


def prove_request(key: bytes, method: str, target: str, token: str, body: bytes | None) -> str:
    claims = ".".join((_VERSION, str(int(time.time())), secrets.token_hex(12), digest(body)))
    return f"{claims}.{_mac(key, 'request', method, target, token, claims)}"


def prove_answer(key: bytes, request_proof: str, status: int) -> str:
    return _mac(key, "answer", request_proof, str(status))


def answer_is_proven(key: bytes, request_proof: str, status: int, proof: str) -> bool:
    return _equal(prove_answer(key, request_proof, status), proof)


@dataclass(frozen=True)
class Proven:
    body_digest: str

    def check_body(self, body: bytes | None) -> None:
        if not _equal(self.body_digest, digest(body)):
            raise Unauthorized("the body is not the one that the proof covers")


class Verifier:
    """The worker's side. It remembers each nonce for as long as its proof could pass."""

    def __init__(self, *keys: bytes) -> None:
        self._keys = keys
        self._seen: OrderedDict[str, float] = OrderedDict()

    def key_of(self, method: str, target: str, token: str, proof: str) -> bytes | None:
        """The key with which the request was proven, and so the one to answer with."""
        claims, _, mac = proof.rpartition(".")
        return next(
            (key for key in self._keys if _equal(_mac(key, "request", method, target, token, claims), mac)),
            None,
        )

    def check(self, method: str, target: str, token: str, proof: str) -> Proven:
        """Raise Unauthorized for a stranger, and HostError for a server whose clock is off."""
        version, *fields = proof.rpartition(".")[0].split(".")
        if version != _VERSION or not self.key_of(method, target, token, proof):
            raise Unauthorized("this is a worker's endpoint, which serves only the servers of its fleet")
        made, nonce, body_digest = fields
        now = time.time()
        if (skew := abs(now - int(made))) > _CLOCK_SKEW:
            raise HostError(f"the clocks of the server and the worker differ by {skew:.0f} s; set them right")
        while self._seen and next(iter(self._seen.values())) < now:
            self._seen.popitem(last=False)
        if nonce in self._seen:
            raise Unauthorized("this proof has been used before")
        self._seen[nonce] = int(made) + _CLOCK_SKEW
        return Proven(body_digest)
