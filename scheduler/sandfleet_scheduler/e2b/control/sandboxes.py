"""The life cycle of sandboxes, with E2B's meanings."""

import asyncio
import hashlib
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Request, Response
from pydantic import Field
from starlette.requests import ClientDisconnect

from sandfleet import AsyncSandbox, SandboxStatus
from sandfleet.errors import Conflict, InvalidRequest, NotFound, SandfleetError
from sandfleet.models.spec.network import Network
from sandfleet_store.runtime.aio import uncancellable

from .. import labels, waking
from ..context import Current, Session
from ..errors import Unsupported, no_sandbox
from ..messages import Message
from .names import names_a_template, template_fields
from .network import EgressRules, default_network, network_of
from .reports import detailed
from .snapshots import find_snapshots

router = APIRouter()

Seconds = Annotated[int, Field(ge=0, le=30 * 86400)]
Report = dict[str, Any]
_DISCARD_WITHIN = 5.0
_BEFORE_THE_LIMIT = 5.0  # seconds that a request to extend may take


class _Network(EgressRules):
    allow_public_traffic: bool = True
    expose_localhost_ports: bool = True
    mask_request_host: Annotated[str, Field(pattern=r"^([A-Za-z0-9._:-]|\$\{PORT\}){0,255}$")] = ""


class _AutoResume(Message):
    enabled: bool = False


class _Sized(Message):
    timeout: Seconds = waking.DEFAULT_TIMEOUT
    cpu_count: int | None = None
    memory_mb: int | None = Field(None, alias="memoryMB")


class _Create(_Sized):
    template_id: str = Field(alias="templateID", min_length=1, max_length=256)
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: _AutoResume = _AutoResume()
    secure: bool = True  # each sandbox is, as on E2B
    allow_internet_access: bool | None = None
    network: _Network = _Network()
    metadata: dict[str, str] = Field({})
    env_vars: dict[str, str] = Field({})


class _Connect(_Sized):
    memory: bool = True


class _Pause(Message):
    memory: bool = True


class _Timeout(Message):
    timeout: Seconds


class _Refresh(Message):
    duration: Seconds = 15


class _Fork(Message):
    timeout: Seconds = waking.DEFAULT_TIMEOUT
    count: int = 1


async def _domain(request: Request, session: Current) -> str:
    """What `get_host` puts after a port and a sandbox. Without it the SDKs would name E2B's own service."""
    addresses = session.front.services.addresses
    wildcard = addresses.wildcard(addresses.server(request.scope))
    return f"{wildcard.host}{wildcard.port}" if wildcard else "preview-url-is-not-set.invalid"


Domain = Annotated[str, Depends(_domain)]


@router.post("/sandboxes", status_code=201)
@router.post("/v2/sandboxes", status_code=201)
async def create_sandbox(
    asked: _Create, session: Current, domain: Domain, idempotency_key: Annotated[str | None, Header()] = None
) -> Report:
    """Answers when it runs. If it does not, or the client hangs up first, nothing is left."""
    began, fields = time.monotonic(), _fields(asked)
    fields["lifetime"] = await waking.first_lifetime(session, asked.timeout)
    if idempotency_key:
        fields["idempotency_key"] = f"e2b:{hashlib.sha256(idempotency_key.encode()).hexdigest()}"
    box = await _queue(session, asked, fields)
    if idempotency_key and (status := await box.status()).worker:  # it may be in use, and must stay as it is
        if round((status.expires_at - status.created_at).total_seconds() - fields["lifetime"], 2) == 0:
            await waking.start_timeout(box, status, asked.timeout, 0)
        return await detailed(session, status, domain)
    try:
        async with session.waiting_for(box):
            status = await box.resume()
        await waking.start_timeout(box, status, asked.timeout, time.monotonic() - began)
        return await detailed(session, status, domain)
    except BaseException:
        await uncancellable(_discard(box))
        raise


def _fields(asked: _Create) -> dict[str, Any]:
    if not asked.network.expose_localhost_ports:
        raise Unsupported("exposeLocalhostPorts: false", "a port is always reached on the guest's loopback")
    if asked.auto_resume.enabled and not asked.auto_pause_memory:
        raise InvalidRequest("autoResume needs a pause that keeps the memory")
    own: dict[str, str | bool] = {
        labels.TEMPLATE: asked.template_id,
        labels.AUTO_RESUME: asked.auto_resume.enabled,
        labels.PUBLIC: asked.network.allow_public_traffic,
        labels.HOST_MASK: asked.network.mask_request_host,
        labels.INTERNET: asked.allow_internet_access is not None,
    }
    pause = "pause" if asked.auto_pause_memory else "pause-disk-only"
    size = {"cpus": asked.cpu_count, "memory": asked.memory_mb}
    return {
        "labels": labels.with_metadata(asked.metadata, own),
        "env": asked.env_vars,
        "idle_timeout": 0,  # on E2B, what a command leaves in the background runs on
        "on_expiry": pause if asked.auto_pause else "destroy",
        **{name: value for name, value in size.items() if value is not None},
    }


async def _queue(session: Session, asked: _Create, fields: dict[str, Any]) -> AsyncSandbox:
    """From a template or, if there is none of that name, from a snapshot."""
    name, default = asked.template_id, await default_network(session)

    async def queue(origin: dict[str, Any], default: Network) -> AsyncSandbox:
        network = network_of(asked.network, default, internet=asked.allow_internet_access is not False)
        return await session.fleet.queue_sandbox(**{**origin, **fields, "network": network})

    try:
        return await queue(await template_fields(session, name), default)
    except (InvalidRequest, NotFound) as error:
        if isinstance(error, InvalidRequest) and error.subcode != "no_template":
            raise
        if await names_a_template(session, name) or not (found := await find_snapshots(session, name)):
            raise NotFound(f"template {name!r:.80} not found. {error}") from None
    origin = {"from_": found[0].id, "disk_only": labels.DISK_ONLY in found[0].labels}
    return await queue(origin, default.within(found[0].network))


async def _discard(box: AsyncSandbox) -> None:
    """The ledger notes it at once. A worker that is slow to follow must not hold up the error."""
    with suppress(SandfleetError, ClientDisconnect, TimeoutError):  # its lifetime ends it otherwise
        async with asyncio.timeout(_DISCARD_WITHIN):
            await box.destroy()


@router.get("/sandboxes/{sandbox_id}")
async def get_sandbox(sandbox_id: str, session: Current, domain: Domain) -> Report:
    return await detailed(session, (await session.find(sandbox_id))[1], domain)


@router.delete("/sandboxes/{sandbox_id}", status_code=204)
async def kill_sandbox(sandbox_id: str, session: Current) -> None:
    await (await session.find(sandbox_id))[0].destroy()


async def _find_running(session: Session, id: str) -> tuple[AsyncSandbox, SandboxStatus]:
    box, status = await session.find(id)
    if status.paused:
        raise no_sandbox(id, "it is paused, until you connect to it")
    return box, status


async def _live_at_least(session: Session, box: AsyncSandbox, status: SandboxStatus, seconds: float) -> None:
    """As far as its tenant's policy lets it, or nobody could connect to it in its last minutes."""
    now, tenant = datetime.now(UTC), await session.front.services.ledger.tenants.known(status.tenant)
    if most := tenant.rules.policy.lifetime:
        seconds = min(seconds, most - (now - status.created_at).total_seconds() - _BEFORE_THE_LIMIT)
    if max((status.expires_at - now).total_seconds(), 0) < seconds:
        await box.extend(waking.lifetime_of(seconds))


@router.post("/sandboxes/{sandbox_id}/timeout", status_code=204)
async def set_timeout(sandbox_id: str, asked: _Timeout, session: Current) -> None:
    await (await _find_running(session, sandbox_id))[0].extend(waking.lifetime_of(asked.timeout))


@router.post("/sandboxes/{sandbox_id}/refreshes", status_code=204)
async def refresh_sandbox(sandbox_id: str, session: Current, asked: _Refresh | None = None) -> None:
    await _live_at_least(session, *await _find_running(session, sandbox_id), (asked or _Refresh()).duration)


@router.post("/sandboxes/{sandbox_id}/pause", status_code=204)
async def pause_sandbox(sandbox_id: str, session: Current, asked: _Pause | None = None) -> None:
    box, status = await session.find(sandbox_id)
    if status.paused:
        raise Conflict(f"sandbox {sandbox_id} is already paused")
    try:
        await box.pause(disk_only=bool(asked and not asked.memory))
    except Conflict as error:  # the SDKs take a conflict to mean that it is paused
        raise no_sandbox(sandbox_id, str(error)) from None


@router.post("/sandboxes/{sandbox_id}/resume")
@router.post("/sandboxes/{sandbox_id}/connect")
@router.post("/v2/sandboxes/{sandbox_id}/connect")
async def connect_sandbox(
    sandbox_id: str, session: Current, domain: Domain, response: Response, asked: _Connect | None = None
) -> Report:
    """Resume one that is paused. The timeout of one that runs only ever grows."""
    (box, status), asked = await session.find(sandbox_id), asked or _Connect()
    if asked.cpu_count not in (None, status.cpus) or asked.memory_mb not in (None, status.memory):
        raise Unsupported("another cpuCount or memoryMB for a sandbox that exists")
    if status.paused:
        response.status_code = 201
        status = await waking.resume(session, box, asked.timeout, disk_only=not asked.memory)
    else:
        await _live_at_least(session, box, status, asked.timeout)
        if status.state in ("lost", "queued"):
            async with session.waiting_for(box):
                status = await box.resume()
    return await detailed(session, status, domain)


@router.post("/sandboxes/{sandbox_id}/fork", status_code=201)
async def fork_sandbox(
    sandbox_id: str, session: Current, domain: Domain, asked: _Fork | None = None
) -> list[Report]:
    """A child for which there is no room yet is frozen, and its first use waits for that."""
    (box, _), asked = await session.find(sandbox_id), asked or _Fork()
    children = await box.fork(asked.count)
    try:
        extended = [await child.extend(waking.lifetime_of(asked.timeout)) for child in children]
        return [{"sandbox": await detailed(session, status, domain)} for status in extended]
    except BaseException:
        await uncancellable(asyncio.gather(*map(_discard, children)))
        raise
