"""Submit a plan as a batch, and collect its results."""

import secrets
import time
from collections.abc import Callable
from pathlib import Path

from sandfleet import BatchStatus, Client, InvalidRequest, NotFound, QuotaExceeded, TooLarge
from sandfleet.models.batches import BatchSpec, Refusal, error_of, in_requests

from ..console.output import notice
from ..options.job_file import STDIN
from .plan import BatchPlan, PlannedRun
from .results import EarlierBatch, ResultsFile, Tally
from .steps import StepTracker

_PAGE = 256  # jobs asked about at once
_REFRESH_EVERY = 1.0
_CANCEL_WAIT = 10.0


def earlier_batch(
    fleet: Client, results: ResultsFile, earlier: EarlierBatch, name: str | None
) -> BatchStatus | None:
    """The batch to continue. Going on with another one would overwrite its results."""
    try:
        batch = fleet.batch(earlier.batch)
        why = None if name in (None, batch.name) else f"whose name is {batch.name!r}"
    except NotFound:
        why = "which this fleet does not know, or no longer"
    if why is None:
        return batch
    if results.count:
        raise InvalidRequest(
            f"{results.name} holds the results of batch {earlier.batch}, {why}; "
            "move the file away to start afresh"
        )
    return None


def name_for(path: Path) -> str:
    stem = "stdin" if path == STDIN else path.name[:200].encode(errors="replace").decode()
    return f"{stem}-{secrets.token_hex(4)}"


class BatchRunner:
    def __init__(
        self,
        fleet: Client,
        path: Path,
        plan: BatchPlan,
        results: ResultsFile,
        spec: BatchSpec,
        steps: StepTracker,
        *,
        whole: bool,
    ) -> None:
        """A `whole` plan has every item, so the batch stops counting the lines that the file has lost."""
        self._fleet, self._path, self._plan, self._results = fleet, path, plan, results
        self._steps = steps
        self.batch = fleet.open_batch(**spec.model_dump(), recount=whole)
        self.tally = Tally()  # of the items that have a result
        self.reused = 0  # of those, the ones that the file held already
        self._refreshed_at = time.monotonic()
        self._submitted = 0
        self._pause_until = 0.0
        self._scanned = -1
        self._out_of_space: TooLarge | None = None  # raised once all that was submitted has a result

    @property
    def all_submitted(self) -> bool:
        return self._submitted == self._plan.total

    @property
    def complete(self) -> bool:
        return self.tally.counts.total() == self._plan.total

    def run(self, show: Callable[[], None]) -> None:
        """Return when every item has a result, or when the batch has been stopped."""
        while not self.complete and not self.batch.reason:
            busy = self._submit_more()
            self._collect(0 if busy else _REFRESH_EVERY)
            if time.monotonic() - self._refreshed_at >= _REFRESH_EVERY:
                self._refresh_status()
            self._steps.poll()
            show()
            self._check_space()
        self._refresh_status()
        if not self.complete:
            self._collect_after_stop()

    def cancel(self) -> None:
        self.batch = self._fleet.cancel_batch(self.batch.id, patience=5)
        self._collect_after_stop()

    def failed_outsiders(self) -> list[str]:
        """The parents of skipped jobs that are not in the file, and are not known to have succeeded."""
        if not self.tally.skipped:
            return []
        results = (result for _, result in self._results.read(self._plan.in_order()) if result)
        parents = {parent for result in results if result.get("skipped") for parent in result["needs"]}
        return [job for job in sorted(parents) if not (self._plan.has_job(job) or self._succeeded(job))]

    def _succeeded(self, job_id: str) -> bool:
        try:
            return self._fleet.job(job_id).status().state == "succeeded"
        except NotFound:
            return False

    def _check_space(self) -> None:
        """No wait frees space. What is queued stays so, and the same command continues the batch."""
        if self._out_of_space and self.tally.counts.total() == self._submitted:
            raise self._out_of_space
        if self.batch.blocked and not self.complete:
            self._take_ended()
            raise TooLarge(f"the remaining jobs cannot start: {self.batch.blocked}")

    def _refresh_status(self) -> None:
        self.batch, self._refreshed_at = self._fleet.batch(self.batch.id), time.monotonic()

    def _submit_more(self) -> bool:
        if self.all_submitted or self._out_of_space or time.monotonic() < self._pause_until:
            return False
        entries = next(in_requests(self._plan.entries(self._submitted)))
        receipt = self._fleet.add_to_batch(self.batch.id, entries)
        for job_id in receipt.ids:
            outcome = self._results.outcome_of(job_id)
            item = self._plan.submitted(self._submitted, job_id, waiting=outcome is None)
            self._submitted += 1
            if outcome:
                self.tally.add(outcome)
                self.reused += 1
                self._tell_ended([item], reused=True)
            elif self._steps.follows(item.place):
                self._steps.submitted(item.place, job_id)
        if receipt.refusal:
            self._handle_refusal(receipt.refusal)
        return True

    def _tell_ended(self, items: list[PlannedRun], *, reused: bool) -> None:
        for item, result in self._results.read(item for item in items if self._steps.follows(item.place)):
            if result:
                self._steps.ended(item.place, result, reused=reused)

    def _handle_refusal(self, refusal: Refusal) -> None:
        self._refresh_status()
        if isinstance(error := error_of(refusal), QuotaExceeded):
            if not self._pause_until:
                notice(f"{error}; the rest follows as room comes free")
            self._pause_until = time.monotonic() + (error.retry_after or 1.0)
            return
        message = f"{self._path}, line {self._plan.line_of(self._submitted)}: {error}"
        if isinstance(error, TooLarge):
            self._out_of_space = TooLarge(message)
        elif not self.batch.reason:  # the fleet has changed since the lines were checked
            self.cancel()
            raise type(error)(message)

    def _collect(self, wait: float) -> None:
        """Jobs end roughly in order, so it waits for the first, and looks at a page of the others in turn."""
        first = self._plan.waiting(-1, _PAGE)
        if not first:
            return time.sleep(0 if self.complete else wait)
        further = self._plan.waiting(max(self._scanned, first[-1].position), _PAGE)
        found = self._fetch(further, 0) if further else 0
        self._fetch(first, 0 if found else wait)
        self._scanned = further[-1].position if len(further) == _PAGE else -1
        return None

    def _fetch(self, items: list[PlannedRun], wait: float) -> int:
        """Write the results that are there, and return how many."""
        ended = self._fleet.wait_any((item.job_id for item in items), wait)
        if any(status.state == "cancelled" for status in ended.values()):
            self._refresh_status()
        written = 0
        for status in ended.values():
            if status.state == "cancelled" and self.batch.reason:
                continue  # cancelled with its batch: it has no result yet, and runs next time
            if not (same := self._plan.ended(status.id)):
                continue  # a line on another page has the same idempotency key, and was answered first
            self._results.append(same[0], status)
            self.tally.add(self._results.outcome_of(status.id) or status.state, len(same))
            self._tell_ended(same, reused=False)
            written += 1
        return written

    def _collect_after_stop(self) -> None:
        """Take the results of a stopped batch. Any that this misses are still there next time."""
        deadline = time.monotonic() + _CANCEL_WAIT
        while self.batch.unfinished and time.monotonic() < deadline:
            time.sleep(0.1)
            self._refresh_status()
        self._take_ended()

    def _take_ended(self) -> None:
        after = -1
        while (items := self._plan.waiting(after, _PAGE)) and self._fetch(items, 0):
            after = items[-1].position
