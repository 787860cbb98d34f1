"""API keys, which are our tokens, and the two tokens that E2B's SDKs get for each sandbox.

Those two are signatures over the sandbox and the key that asked for them. So they are stored nowhere, grant
no more than that key does, and end with it. The same holds for a file URL that an SDK signs with one.
"""

import hmac
import re
from collections.abc import Mapping
from functools import partial
from typing import Literal

from sandfleet.errors import Unauthorized
from sandfleet.models.http.e2b import token_of_key
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.jobs.access import AccessPair

from ..api.auth import Caller
from .signatures import FileSignature, IssuedTokens

Purpose = Literal["access", "traffic", "upload"]
_TOKEN = re.compile(r"sfe([0-9a-f]{12})[0-9a-f]{64}([0-9a-f]{25})?")


def sandbox_in(token: str) -> str | None:
    """An access token ends in its sandbox's id, since the Python SDK 2.20 names none after a `connect`."""
    return f"sbx_{match[2]}" if (match := _TOKEN.fullmatch(token)) and match[2] else None


class Access:
    def __init__(self, backends: Backends) -> None:
        self._keys, self._tokens = backends.keys, backends.ledger.tokens
        self._index = backends.ledger.access
        self._issued: tuple[bytes, IssuedTokens] | None = None  # with the key that they were made with

    async def check_key(self, key: str | None) -> Caller:
        if not key:
            raise Unauthorized("this needs an API key: set E2B_API_KEY to what `sandfleet e2b env` prints")
        return Caller.of(await self._tokens.check(token_of_key(key)))

    async def token(self, purpose: Purpose, sandbox: str, key_id: str) -> str:
        return _token(await self._signing_key(), purpose, AccessPair(sandbox, key_id))

    async def _signing_key(self) -> bytes:
        """Only the newest of the fleet's keys counts, so that whoever has a retired one can sign nothing."""
        keyring = await self._keys.load()
        return keyring.derive("e2b tokens", keyring.newest)

    async def issue(self, sandbox: str, caller: Caller) -> str:
        """The access token of a sandbox that the caller has been shown to have."""
        assert caller.id
        if caller.has("submit"):  # no other reaches a file
            await self._index.note(AccessPair(sandbox, caller.id))
        return await self.token("access", sandbox, caller.id)

    async def check(self, purpose: Purpose, sandbox: str, token: str | None) -> Caller:
        match = _TOKEN.fullmatch(token or "")
        if not (match and hmac.compare_digest(match[0], await self.token(purpose, sandbox, match[1]))):
            raise Unauthorized(f"this needs the sandbox's {purpose} token; connect to it again to get one")
        return Caller.of(await self._tokens.check_id(match[1]))

    async def check_signature(self, signature: FileSignature, sandbox: str | None) -> tuple[str, Caller]:
        """The sandbox that it is for, which a URL names only in a host name, and on whose behalf."""
        key = await self._signing_key()
        sign = partial(_token, key, "access")
        tokens: Mapping[AccessPair, bytes]
        if sandbox:
            tokens = {pair: sign(pair).encode() for pair in await self._index.of(sandbox)}
        else:
            if not self._issued or self._issued[0] != key:
                self._issued = key, IssuedTokens(self._index, sign)
            tokens = await self._issued[1].current()
        if not (pair := await signature.signer(tokens)):
            raise Unauthorized("invalid signature")
        return pair.sandbox, Caller.of(await self._tokens.check_id(pair.key_id))


def _token(key: bytes, purpose: Purpose, pair: AccessPair) -> str:
    signed = f"{purpose}/{pair.sandbox}/{pair.key_id}".encode()
    tail = pair.sandbox.removeprefix("sbx_") if purpose == "access" else ""
    return f"sfe{pair.key_id}{hmac.digest(key, signed, 'sha256').hex()}{tail}"
