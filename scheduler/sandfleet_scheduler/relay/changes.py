"""Change a sandbox that exists. The ledger has each change first, and its worker follows.

A repeat of a request is not checked again, and undoes no later change.
"""

import hashlib

from sandfleet.errors import Conflict
from sandfleet.models.sandboxes import Reset
from sandfleet.models.spec.network import Network
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.jobs.sandboxes import ChangeRequest

from ..admission.changes import admit_network, admit_reset
from .control import SandboxControl, check_awake, check_usable, unless_unreachable
from .worker_client import SandboxNotOnWorker, WorkerConnectionBroken


async def set_network(sandbox: SandboxControl, network: Network, request: ChangeRequest) -> None:
    """Return when no VM of it has another network."""
    backends, request = sandbox.backends, _asking_for(network, request)
    async with sandbox.changes(whole=True) as records:
        while not await backends.ledger.sandboxes.is_repeat(sandbox.tenant, sandbox.id, request):
            _check_changeable(record := await anext(records))
            grant = await admit_network(backends, sandbox.view, record, request.actor, network)
            if await backends.ledger.sandboxes.set_network(record, grant, request):
                break
    await _await_worker(sandbox)


async def reset(sandbox: SandboxControl, asked: Reset, request: ChangeRequest) -> None:
    """Return when it runs again."""
    backends, request, has_saved = sandbox.backends, _asking_for(asked, request), False
    async with sandbox.changes(whole=True) as records:
        while not await backends.ledger.sandboxes.is_repeat(sandbox.tenant, sandbox.id, request):
            _check_changeable(record := await anext(records))
            if record.paused:
                check_awake(record)
            if record.waits or record.parent:  # what it starts from may not be known yet
                continue
            start = await admit_reset(backends, sandbox.view, record, request.actor, asked)
            reply = await backends.ledger.sandboxes.reset(
                record, start, request, backends.settings.claim_within
            )
            if reply == "done":
                break
            if reply == "unsaved":
                if has_saved and record.unsaved:
                    raise Conflict(
                        f"sandbox {record.id} was not reset, which would lose files: {record.unsaved}"
                    )
                await sandbox.locate()
                await sandbox.freeze()
                has_saved = True
    await sandbox.locate()


async def _await_worker(sandbox: SandboxControl) -> None:
    failure = None
    async with sandbox.changes() as records:
        while True:
            with unless_unreachable(failure):
                record = await anext(records)
            if not (location := record.location):  # its next start reads the ledger
                return
            try:
                await sandbox.workers.control(location, "network", {})
                return
            except (SandboxNotOnWorker, WorkerConnectionBroken) as error:
                failure = error


def _asking_for(what: Network | Reset, request: ChangeRequest) -> ChangeRequest:
    return request._replace(content=hashlib.sha256(what.model_dump_json().encode()).hexdigest()[:32])


def _check_changeable(record: JobRecord) -> None:
    if record.state != "lost":
        check_usable(record)
    if record.state == "held":  # or an approver could agree to something that they have not seen
        raise Conflict(f"sandbox {record.id} waits for an approval, and cannot be changed until then")
