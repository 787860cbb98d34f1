"""An attempt in its job's trace. Spans get ids, sizes and outcomes: nothing that a command gets or says."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import structlog

from sandfleet.models.http.trace_context import TraceContext
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.templates import BuildSpec
from sandfleet_store.ledger.leases.attempts import FAULT, Claim, Outcome
from sandfleet_store.runtime import tracing

# Where a phase's name in a result's `timings` would say little in a trace.
_SPAN_NAMES = {
    "fetch": "fetch snapshot",
    "start": "restore",
    "run": "command",
    "store": "upload",
    "volumes": "save volumes",
    "freeze": "capture",
    "upload": "upload snapshot",
}


@contextmanager
def attempt_span(claim: Claim[Any]) -> Iterator[None]:
    """Beside a span for its wait in the queue, under the request that has queued it."""
    spec, parent = claim.spec, TraceContext.from_text(claim.trace or claim.traceparent)
    subject = {**subject_of(claim), "sandfleet.attempt": claim.attempt, "sandfleet.priority": spec.priority}
    details = {
        "sandfleet.worker": structlog.contextvars.get_contextvars().get("worker"),
        "sandfleet.template": claim.template,
        "sandfleet.cpus": spec.cpus,
        "sandfleet.memory_mib": spec.memory,
        "sandfleet.grades": claim.graded.id if claim.graded else None,
    }
    tracing.past_span(parent, "queue", claim.waited, subject)
    with tracing.span_under(parent, _name_of(claim), subject | details):
        if own := tracing.current():
            structlog.contextvars.bind_contextvars(trace_id=own.traceparent.split("-")[1])
        yield


def _name_of(claim: Claim[Any]) -> str:
    if isinstance(claim.spec, SandboxSpec):
        return "start sandbox"
    return "build template" if isinstance(claim.spec, BuildSpec) else "grade" if claim.graded else "attempt"


def subject_of(claim: Claim[Any]) -> dict[str, str | int | None]:
    return {"sandfleet.id": claim.job, "sandfleet.tenant": claim.tenant}


def phase_span(phase: str) -> AbstractContextManager[None]:
    return tracing.span(_SPAN_NAMES.get(phase, phase))


def note_outcome(outcome: Outcome, start: str | None) -> None:
    """A command that fails is no error of the fleet's. The reason is left out, as it may quote the guest."""
    found = {"sandfleet.outcome": outcome.state, "sandfleet.exit_code": outcome.exit_code}
    failed = outcome.state in (FAULT, "errored") and not outcome.returned
    tracing.annotate({**found, "sandfleet.start": start}, error=outcome.state if failed else None)
