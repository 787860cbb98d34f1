"""What a tenant's rules hold until someone decides: a start, a job's artifacts, or a change of a sandbox."""

from sandfleet.errors import Conflict, Forbidden
from sandfleet.models.policy import Decision
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.jobs.approvals import Approvals, Verdict
from sandfleet_store.ledger.jobs.record import JobRecord


async def decide(
    backends: Backends, record: JobRecord, actor: str, verdict: Verdict, decision: Decision
) -> None:
    id, approvals = record.id, backends.ledger.approvals
    if decision.change or (record.held_change and record.state != "held" and not decision.what):
        return await _decide_change(approvals, record, actor, verdict, decision)
    if record.actor == actor:
        raise Forbidden(f"{id} was submitted with this very token, so someone else must decide on it")
    # Where both are held, a second approval of the run must not release artifacts that nobody has seen.
    if decision.what == "artifacts" or (record.export and not record.held and not decision.what):
        if not (record.done and record.export):
            why = "it has not ended" if record.export else "no rule holds them"
            raise Conflict(f"there is nothing to decide about the artifacts of {id}: {why}")
        keep = backends.settings.keep_jobs + backends.settings.archive_after
        stands: str | None = await approvals.decide_export(
            record.tenant, id, verdict, actor, decision.note, keep
        )
    else:
        stands = await approvals.decide(id, verdict, actor, decision.note)
    if stands != verdict:
        raise Conflict(f"{id} was {stands} already" if stands else f"{id} is not held")
    return None


async def _decide_change(
    approvals: Approvals, record: JobRecord, actor: str, verdict: Verdict, decision: Decision
) -> None:
    if not (change := record.held_change):
        raise Conflict(f"no change of {record.id} is held")
    # Without its number, a verdict that was meant for something else must not fall on it.
    if change.number != (decision.change or (0 if record.held else 1)):
        raise Conflict(
            f"the held change of {record.id} is number {change.number}; look at it with "
            f"`sandfleet sandbox show {record.id}`, and name it with `--change {change.number}`"
        )
    if change.actor == actor:
        raise Forbidden(f"this very token asked for that change of {record.id}, so someone else must decide")
    stands = await approvals.decide_change(record.id, change.number, verdict, actor, decision.note)
    if stands != verdict:
        raise Conflict(f"change {change.number} of {record.id} was {stands or 'replaced'} already")


def check_download(record: JobRecord, verdict: str | None, actor: str, *, approver: bool) -> None:
    """Whoever may decide on held artifacts may look at them."""
    if verdict == "rejected":
        raise Forbidden(f"the export of the artifacts of job {record.id} was rejected")
    if verdict == "held" and (not approver or record.actor == actor):
        raise Forbidden(
            f"the artifacts of job {record.id} are held: {record.export}; "
            f"someone else must run `sandfleet approve --artifacts {record.id}`"
        )
