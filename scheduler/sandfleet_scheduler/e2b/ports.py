"""A sandbox's ports at the names that `get_host` makes. They are served as preview URLs are."""

import json
from collections.abc import Mapping

from sandfleet.errors import Forbidden, Unauthorized
from sandfleet.models.guest.processes import ConnectionSpec
from sandfleet_store.ledger.jobs.record import JobRecord

from ..api.auth import Caller
from ..api.services import Services
from ..api.visitors.addresses import E2B_LABEL
from ..api.visitors.previews import OpenPort
from ..api.visitors.visit import BadGateway, Visit
from . import labels, waking
from .context import Front, Session
from .ids import native_id

_TOKEN_HEADER = "e2b-traffic-access-token"


class _NotRunning(BadGateway):
    """As E2B's proxy says it."""

    media_type = "application/json"

    def __init__(self, sandbox: str) -> None:
        super().__init__(
            json.dumps({"sandboxId": sandbox, "message": "The sandbox was not found", "code": 502})
        )


def _reach(services: Services) -> str:
    """The setting `e2b_ports`. The embedded fleet listens on loopback alone, so there they may be public."""
    return services.settings.e2b_ports or ("public" if services.addresses.loopback else "token")


def is_public(services: Services, own: Mapping[str, str]) -> bool:
    """Whether the ports of a sandbox with these labels need no token."""
    return _reach(services) == "public" and labels.PUBLIC in own


async def find_port(front: Front, visit: Visit, label: str) -> OpenPort:
    services, match, token = front.services, E2B_LABEL.fullmatch(label), visit.headers.get(_TOKEN_HEADER)
    assert match
    port, sandbox = int(match[1]), native_id(match[2])
    await visit.admit(f"{sandbox} {token}")
    if not services.e2b.is_on or _reach(services) == "closed":
        raise Forbidden("This fleet does not serve sandboxes' ports by these names; see its `e2b_ports`.")
    record = await services.ledger.jobs.find(None, sandbox)
    if not record or record.done or record.cancel or not 0 < port < 65536:
        visit.reject()
        raise _NotRunning(match[2])
    caller = await _visitor(front, record, token)
    await visit.accept(record.tenant)
    if record.paused:
        if not waking.resumes_on_use(record.sandbox_status()):
            raise _NotRunning(match[2])
        session = Session(front, caller)
        await waking.resume(session, (await session.find(sandbox))[0], waking.DEFAULT_TIMEOUT)

    async def is_valid() -> bool:
        try:
            await caller.recheck(services.ledger.tokens)
        except Unauthorized:
            return False
        return services.e2b.is_on

    mask = record.labels.get(labels.HOST_MASK, "").replace("${PORT}", str(port))
    location = None if record.paused else record.location
    return OpenPort(
        record.tenant, sandbox, ConnectionSpec(port=port), True, location, is_valid, host_mask=mask
    )


async def _visitor(front: Front, record: JobRecord, token: str | None) -> Caller:
    if is_public(front.services, record.labels):
        return Caller(record.tenant, frozenset({"submit"}), "a visitor")
    try:
        caller = await front.access.check("traffic", record.id, token)
    except Unauthorized:
        caller = None
    if not (caller and caller.has("submit") and caller.tenant == record.tenant):
        raise Forbidden(f"This port needs the sandbox's traffic access token in the header {_TOKEN_HEADER}.")
    return caller
