"""What a tenant's rules hold until someone decides: the start of a job or a sandbox, or a job's artifacts."""

from sandfleet.errors import Conflict, Forbidden
from sandfleet.models.policy import Decision
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.jobs.approvals import Verdict
from sandfleet_store.ledger.jobs.record import JobRecord


async def decide(
    backends: Backends, record: JobRecord, actor: str, verdict: Verdict, decision: Decision
) -> None:
    id, approvals = record.id, backends.ledger.approvals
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


def check_download(record: JobRecord, verdict: str | None, actor: str, *, approver: bool) -> None:
    """Whoever may decide on held artifacts may look at them."""
    if verdict == "rejected":
        raise Forbidden(f"the export of the artifacts of job {record.id} was rejected")
    if verdict == "held" and (not approver or record.actor == actor):
        raise Forbidden(
            f"the artifacts of job {record.id} are held: {record.export}; "
            f"someone else must run `sandfleet approve --artifacts {record.id}`"
        )
