"""API keys, which are our tokens, and the two tokens that E2B's SDKs get for each sandbox.

Those two are signatures over the sandbox and the key that asked for them. So they are stored nowhere, grant
no more than that key does, and end with it.
"""

import hmac
import re
from typing import Literal

from sandfleet.errors import Unauthorized
from sandfleet.models.e2b import token_of_key
from sandfleet_store.backends import Backends

from ..api.auth import Caller

Purpose = Literal["access", "traffic", "upload"]


class Access:
    def __init__(self, backends: Backends) -> None:
        self._keys, self._tokens = backends.keys, backends.ledger.tokens

    async def check_key(self, key: str | None) -> Caller:
        if not key:
            raise Unauthorized("this needs an API key: set E2B_API_KEY to what `sandfleet e2b env` prints")
        return Caller.of(await self._tokens.check(token_of_key(key)))

    async def token(self, purpose: Purpose, sandbox: str, key_id: str) -> str:
        """Only the newest of the fleet's keys counts, so that whoever has a retired one can sign nothing."""
        keyring = await self._keys.load()
        key = keyring.derive("e2b tokens", keyring.newest)
        return f"sfe{key_id}{hmac.digest(key, f'{purpose}/{sandbox}/{key_id}'.encode(), 'sha256').hex()}"

    async def issue(self, sandbox: str, caller: Caller) -> str:
        """The access token of a sandbox that the caller has been shown to have."""
        assert caller.id
        return await self.token("access", sandbox, caller.id)

    async def check(self, purpose: Purpose, sandbox: str, token: str | None) -> Caller:
        match = re.fullmatch(r"sfe([0-9a-f]{12})[0-9a-f]{64}", token or "")
        if not (match and hmac.compare_digest(match[0], await self.token(purpose, sandbox, match[1]))):
            raise Unauthorized(f"this needs the sandbox's {purpose} token; connect to it again to get one")
        return Caller.of(await self._tokens.check_id(match[1]))
