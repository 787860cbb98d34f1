"""File URLs that an SDK has signed: with a hash of the path, the operation, the user and an access token."""

import base64
import hashlib
import hmac
import math
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from sandfleet.errors import Unauthorized
from sandfleet_store.ledger.jobs.access import AccessIndex, AccessPair

from ..api.middleware.calls import take_turn

_OPERATIONS = {"GET": "read", "POST": "write"}
_AT_ONCE = 500  # tokens, after which other requests may go first
_FORGET_AFTER = 60.0


@dataclass(frozen=True)
class FileSignature:
    digest: bytes
    before: bytes  # what is hashed before the token
    after: bytes

    @classmethod
    def parse(cls, method: str, query: Mapping[str, str], user: str | None) -> Self:
        """The SDKs' tests look for the very words of these errors."""
        given, expiry = query["signature"], query.get("signature_expiration")
        if not (
            method in _OPERATIONS
            and re.fullmatch(r"v1_[A-Za-z0-9+/]{43}", given)
            and (expiry is None or re.fullmatch(r"-?[0-9]{1,18}", expiry))
            and ":" not in (user or "")  # or the end of a signed path could pass for an operation
        ):
            raise Unauthorized("invalid signature")
        if expiry and int(expiry) < int(time.time()):
            raise Unauthorized("signature is already expired")
        before = f"{query.get('path', '')}:{_OPERATIONS[method]}:{user or ''}:"
        return cls(
            base64.b64decode(given[3:] + "="), before.encode(), f":{expiry}".encode() if expiry else b""
        )

    async def signer(self, tokens: Mapping[AccessPair, bytes]) -> AccessPair | None:
        """The last of `tokens` are tried first."""
        start = hashlib.sha256(self.before)
        for count, pair in enumerate(reversed(list(tokens)), 1):
            (whole := start.copy()).update(tokens[pair] + self.after)
            if hmac.compare_digest(whole.digest(), self.digest):
                return pair
            if not count % _AT_ONCE:
                await take_turn()
        return None


class IssuedTokens:
    """This server's copy of the ledger's index, so that a wrong signature costs Redis one short read."""

    def __init__(self, index: AccessIndex, sign: Callable[[AccessPair], str]) -> None:
        self._index, self._sign = index, sign
        self._tokens: dict[AccessPair, bytes] = {}
        self._mark, self._begun_at = 0, -math.inf

    async def current(self) -> Mapping[AccessPair, bytes]:
        """It may have some that left the index in the last minute. Concurrent calls share the reading."""
        if time.monotonic() - self._begun_at > _FORGET_AFTER:
            self._tokens, self._mark, self._begun_at = {}, 0, time.monotonic()
        while True:
            tokens = self._tokens
            pairs, mark = await self._index.since(self._mark, _AT_ONCE)
            if tokens is not self._tokens:  # another call has begun afresh
                continue
            tokens.update({pair: self._sign(pair).encode() for pair in pairs if pair not in tokens})
            self._mark = max(self._mark, mark)
            if len(pairs) < _AT_ONCE:
                return tokens
            await take_turn()
