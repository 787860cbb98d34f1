"""Deliver webhooks, signed as Standard Webhooks specifies."""

import asyncio
import ipaddress
import json
import ssl
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial

import httpx
import structlog

from sandfleet import __version__
from sandfleet.errors import NotFound, SandfleetError
from sandfleet.models.http.webhooks import SandboxWebhookBody, signature
from sandfleet.models.results import JobStatus
from sandfleet.models.sandboxes import SandboxStatus
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.connection import datetime_of
from sandfleet_store.ledger.jobs.webhooks import StateChange
from sandfleet_store.runtime.aio import stop

from .network.addresses import AddressRange, Resolver, may_dial, resolve

log = structlog.get_logger()

_TIMEOUT = 15.0
_CONNECT_TIMEOUT = 5.0
_AT_ONCE = 256
_FOR_EACH_TENANT = 16  # also beyond `_AT_ONCE`, which other tenants' slow receivers may have filled


class WebhookRefused(Exception):
    """Trying again cannot help."""


async def allowed_addresses(
    url: httpx.URL, granted: Sequence[AddressRange], resolver: Resolver = resolve
) -> list[str]:
    """The addresses to dial. They are looked up once, so the name cannot change between check and use."""
    found = await resolver(url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80))
    allowed = [address for address in found if may_dial(ipaddress.ip_address(address), granted)]
    if not allowed:
        raise WebhookRefused(
            f"{url.host} is not a public address; an operator can grant it in SANDFLEET_WEBHOOK_ALLOW"
        )
    return allowed


def signed_request(status: JobStatus, keys: Sequence[bytes], now: int) -> tuple[dict[str, str], bytes]:
    """The id is the same on every try, so that a receiver can drop repeats."""
    data = status.model_dump(mode="json", exclude={"webhook"})
    event = {"type": f"job.{status.state}", "timestamp": data["finished_at"], "data": data}
    headers, body = _signed("msg_" + status.id.removeprefix("job_"), event, keys, now)
    return headers | ({"traceparent": status.traceparent} if status.traceparent else {}), body


def signed_change(
    status: SandboxStatus, change: StateChange, keys: Sequence[bytes], now: int
) -> tuple[dict[str, str], bytes]:
    """`status` is the sandbox as it is by now."""
    if status.state != change.state:
        past = {"state": change.state, "reason": None, "waiting": None, "finished_at": None}
        status = status.model_copy(update=past)
    event = SandboxWebhookBody(type=f"sandbox.{change.state}", timestamp=datetime_of(change.at), data=status)
    message = f"msg_{status.id.removeprefix('sbx_')}_{change.number}"
    return _signed(message, event.model_dump(mode="json", exclude={"data": {"webhook"}}), keys, now)


def _signed(message: str, event: object, keys: Sequence[bytes], now: int) -> tuple[dict[str, str], bytes]:
    body = json.dumps(event).encode()
    headers = {
        "content-type": "application/json",
        "user-agent": f"sandfleet/{__version__}",
        "webhook-id": message,
        "webhook-timestamp": str(now),
        "webhook-signature": " ".join(signature(key, message, now, body) for key in keys),
    }
    return headers, body


class _SendSlots:
    def __init__(self) -> None:
        self._sending: Counter[str] = Counter()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def take(self, tenant: str) -> AsyncIterator[None]:
        while self._sending.total() >= _AT_ONCE and self._sending[tenant] >= _FOR_EACH_TENANT:
            self._freed.clear()
            await self._freed.wait()
        self._sending[tenant] += 1
        try:
            yield
        finally:
            self._sending[tenant] -= 1
            self._freed.set()


class WebhookSender:
    def __init__(self, backends: Backends) -> None:
        self._ledger, self._records, self._settings = backends.ledger, backends.records, backends.settings
        self._signing_keys = backends.webhook_keys
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._slots = _SendSlots()
        # A lookup cannot be cancelled, so a tenant's slow name server must hold only threads of its own.
        self._lookups: dict[str, Executor] = defaultdict(lambda: ThreadPoolExecutor(4, "webhook-lookup"))

    def deliver(self, tenant: str, job: str) -> None:
        """The ledger hands out a bounded number for each tenant, and each again until it is settled."""
        if job not in self._tasks:
            self._tasks[job] = asyncio.create_task(self._deliver(tenant, job))
            self._tasks[job].add_done_callback(lambda _: self._tasks.pop(job))

    async def close(self) -> None:
        await asyncio.gather(*map(stop, list(self._tasks.values())))

    async def _deliver(self, tenant: str, job: str) -> None:
        try:
            async with self._slots.take(tenant):
                if await self._ledger.webhooks.pending(tenant, job):
                    await self._try(tenant, job)
        except SandfleetError as error:
            log.warning("webhook postponed", job=job, tenant=tenant, cause=str(error))

    async def _try(self, tenant: str, job: str) -> None:
        pauses, change = self._settings.webhook_retries, None
        if job.startswith("sbx_") and not (change := await self._ledger.webhooks.next_change(tenant, job)):
            return
        try:
            request = await self._prepare(tenant, job, change)  # the fleet's own time is not the receiver's
            failure = await self._send(tenant, *request)
        except (WebhookRefused, NotFound, httpx.InvalidURL, UnicodeError) as error:
            failure, pauses = str(error), []
        outcome = await self._ledger.webhooks.settle(
            tenant, job, failure=failure, pauses=pauses, change=change.number if change else None
        )
        log.info("webhook", job=job, tenant=tenant, outcome=outcome, cause=failure)

    async def _prepare(
        self, tenant_name: str, job: str, change: StateChange | None
    ) -> tuple[httpx.URL, dict[str, str], bytes]:
        record = await self._records.get(tenant_name, job, "sandbox" if change else "job")
        tenant = await self._ledger.tenants.get(tenant_name)
        assert tenant is not None
        url, keys = httpx.URL(record.webhook or ""), await self._signing_keys(tenant)
        if change:
            return url, *signed_change(record.sandbox_status(), change, keys, int(time.time()))
        return url, *signed_request(await self._records.status(record), keys, int(time.time()))

    async def _send(self, tenant: str, url: httpx.URL, headers: dict[str, str], body: bytes) -> str | None:
        """Return what went wrong, if anything."""
        try:
            async with asyncio.timeout(_TIMEOUT):
                return await self._dial(tenant, url, headers, body)
        except (TimeoutError, httpx.TimeoutException):
            return "the receiver did not answer in time"
        except (OSError, httpx.HTTPError) as error:
            return str(error) or type(error).__name__

    async def _dial(self, tenant: str, url: httpx.URL, headers: dict[str, str], body: bytes) -> str | None:
        resolver = partial(resolve, threads=self._lookups[tenant])
        *others, last = await allowed_addresses(url, self._settings.webhook_allow, resolver)
        for address in others:
            with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await self._post(url, address, headers, body)
        return await self._post(url, last, headers, body)

    async def _post(self, url: httpx.URL, address: str, headers: dict[str, str], body: bytes) -> str | None:
        # No proxy and no redirect, as either would dial an address that was not checked.
        timeout = httpx.Timeout(_TIMEOUT, connect=_CONNECT_TIMEOUT)
        async with (
            httpx.AsyncClient(verify=self._trust, trust_env=False, timeout=timeout) as http,
            http.stream(
                "POST",
                url.copy_with(host=address),
                content=body,
                headers={**headers, "host": url.netloc.decode()},
                extensions={"sni_hostname": url.raw_host.decode()},
            ) as response,
        ):
            if response.status_code == httpx.codes.GONE:
                raise WebhookRefused("the receiver answered 410")
            return None if response.is_success else f"the receiver answered {response.status_code}"

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        context = httpx.create_ssl_context()
        if extra := self._settings.webhook_ca_file:
            context.load_verify_locations(extra)
        return context
