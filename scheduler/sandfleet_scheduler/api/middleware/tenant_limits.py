"""What each tenant has open on this server, against its `max_requests` and `max_waiting`."""

import hashlib
import math
import time
from collections import Counter
from typing import Literal

from sandfleet.errors import RateLimited
from sandfleet_store.ledger.accounts.tenants import Tenant, Tenants

from .client_connections import ClientConnection
from .turns import TimeAccount, Turns

# Each kind has places of its own. So waits for queued work never keep a tenant from the calls that end it.
CallKind = Literal["request", "wait", "stream"]
_KINDS: dict[CallKind, str] = {
    "request": "requests in progress",
    "wait": "waiting calls",
    "stream": "sandbox streams",
}
_FEWEST_REQUESTS = 100  # in progress, however low `max_waiting` is
# A second. Calls that read a tenant's data add audit events, and no quota may refuse them or drop an event.
_REQUESTS_WITH_FULL_TRAIL = 10
_READ_RULES_EVERY = 1.0
_KNOWN_TOKENS = 50_000
_BETWEEN_REFUSALS, _SLOWEST_REFUSAL = 0.001, 1.0


class _Bucket:
    """A token bucket, which starts full."""

    def __init__(self) -> None:
        self._level, self._filled_at = math.inf, 0.0

    def take(self, rate: float, size: float) -> bool:
        now = time.monotonic()
        self._level, self._filled_at = min(self._level + (now - self._filled_at) * rate, size), now
        if self._level < 1:
            return False
        self._level -= 1
        return True


class TenantLoad:
    """Of one tenant. Without a `tenant`, of callers who are not known, and whom only their turns limit."""

    def __init__(self, turns: Turns, tenant: str | None = None) -> None:
        self.tenant, self.account = tenant, TimeAccount(turns, anonymous=tenant is None)
        self.max_requests: int | None = None
        self.max_waiting: int | None = None
        self.rules_read_at = -math.inf
        self.open = Counter[CallKind]()
        self.bytes = Counter[str]()  # of the bodies on their way in
        self.slow_readers: dict[ClientConnection, None] = {}  # oldest first
        self._requests = _Bucket()
        self._rate_rule = "`max_requests`"
        self._refusal_due = 0.0

    def apply_rules(self, tenant: Tenant) -> None:
        self.max_requests, self.max_waiting = tenant.rules.max_requests, tenant.rules.max_waiting
        self._rate_rule = "`max_requests`"
        if tenant.trail_exceeds_quota and (self.max_requests or math.inf) > _REQUESTS_WITH_FULL_TRAIL:
            self.max_requests = _REQUESTS_WITH_FULL_TRAIL
            self._rate_rule = "its audit trail alone is past `max_stored`"

    def count_request(self) -> None:
        if self.max_requests and not self._requests.take(self.max_requests, self.max_requests):
            raise RateLimited(
                f"tenant {self.tenant} may make {self.max_requests:,} requests a second ({self._rate_rule}); "
                "ask again shortly"
            )

    def check_room(self, kind: CallKind, *, urgent: bool = False) -> None:
        if (most := self.max_waiting) is None:
            return
        if kind == "request":
            most = max(most, _FEWEST_REQUESTS) * (2 if urgent else 1)
        if self.open[kind] >= most:
            raise RateLimited(
                f"tenant {self.tenant} has {most:,} {_KINDS[kind]} on this server, which is all that its "
                "`max_waiting` allows; ask again when one has ended"
            )

    def refusal_delay(self) -> float:
        """Spreads a burst of refusals out, so that others are served in between. That also slows a flood."""
        now = time.monotonic()
        due = max(self._refusal_due, now)
        self._refusal_due = min(due + _BETWEEN_REFUSALS, now + _SLOWEST_REFUSAL)
        return due - now


class TenantLimits:
    def __init__(self, tenants: Tenants) -> None:
        self._tenants, self.turns = tenants, Turns()
        self._load: dict[str, TenantLoad] = {}
        # This decides only who waits or is refused before a token is checked, and never who is let in.
        self._by_token: dict[bytes, TenantLoad] = {}
        self.unknown, self.public, self.probes = (TenantLoad(self.turns) for _ in range(3))

    def expected(self, token: str | None) -> TenantLoad:
        """Of the tenant that the token belonged to when it was last checked."""
        return self._by_token.get(_digest(token), self.unknown)

    def of(self, tenant: str) -> TenantLoad:
        if tenant not in self._load:
            self._load[tenant] = TenantLoad(self.turns, tenant)
        return self._load[tenant]

    def remember(self, token: str | None, tenant: str) -> TenantLoad:
        if len(self._by_token) >= _KNOWN_TOKENS:
            del self._by_token[next(iter(self._by_token))]
        self._by_token[_digest(token)] = load = self.of(tenant)
        return load

    def forget(self, token: str | None) -> None:
        self._by_token.pop(_digest(token), None)

    def rules_changed(self, tenant: str) -> None:
        """Other servers notice within a second."""
        if load := self._load.get(tenant):
            load.rules_read_at = -math.inf

    async def refresh(self, load: TenantLoad) -> None:
        """One request a second reads the rules. Others use the last reading, unless the rules changed."""
        if load.tenant and time.monotonic() - load.rules_read_at >= _READ_RULES_EVERY:
            if load.rules_read_at > -math.inf:
                load.rules_read_at = time.monotonic()
            if tenant := await self._tenants.get(load.tenant):
                load.apply_rules(tenant)
            load.rules_read_at = time.monotonic()


def _digest(token: str | None) -> bytes:
    return hashlib.sha256((token or "").encode()).digest()
