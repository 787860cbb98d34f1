"""Show a job's output and its end."""

import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Literal

from sandfleet import Client, GradeStatus, Job, JobStatus, LogChunk, NotFound, SandfleetError, WaitTimeout
from sandfleet.models.results import DROPPED_UNREAD, PAST_THE_LOG_LIMIT, Score

from .attempt_output import MIXED, AttemptOutput
from .interrupts import stop_on_signals, unwrapped_interrupt
from .output import CANCELLED, FLEET_FAILED, TIMED_OUT, notice, print_json

_CANCEL_WAIT = 10.0
_DENIALS_SHOWN = 10
# The notices of a job's log, and of a sandbox's, which say that output is missing.
_CUT = re.compile(rf"{PAST_THE_LOG_LIMIT}|\d+ {DROPPED_UNREAD}")
_Output = Literal["both", "stderr", "none"]  # where the job's two streams go


def exit_code(status: JobStatus) -> int:
    """A failed command keeps its own code, whatever else went wrong."""
    success = FLEET_FAILED if status.undelivered else 0
    fixed = {"succeeded": success, "timed_out": TIMED_OUT, "cancelled": CANCELLED, "errored": FLEET_FAILED}
    return fixed.get(status.state, status.exit_code or 1)


def exit_code_of_all(fleet: Client, ended: list[JobStatus]) -> int:
    """That of the first job that failed, else of a cancelled one.

    A skipped job counts as cancelled if a job before it went wrong, and as a success if it was not needed.
    """
    codes = (exit_code(status) for status in ended if status.state != "cancelled")
    return next(filter(None, codes), 0) or (0 if _all_went_well(fleet, ended) else CANCELLED)


def _all_went_well(fleet: Client, jobs: list[JobStatus]) -> bool:
    seen = {job.id for job in jobs}
    while all(job.state == "succeeded" or job.skipped for job in jobs):
        if not (parents := {parent for job in jobs if job.skipped for parent in job.needs} - seen):
            return True
        seen |= parents
        try:
            jobs = list(fleet.wait_all(parents, 0).values())
        except (NotFound, WaitTimeout):  # one is removed or still runs, so it is not known to be a success
            break
    return False


class OutputPrinter:
    """Passes output on to our own streams, and knows whether all of it got there."""

    def __init__(self, output: _Output = "both") -> None:
        self._output, self._stdout = output, AttemptOutput()
        self._attempt, self.cut = 0, False

    def show(self, chunk: LogChunk) -> None:
        if chunk.attempt != self._attempt:
            self._attempt = chunk.attempt
            self._begin()
        if chunk.stream == "notice":
            notice(text := chunk.data.decode(errors="replace"))
            self.cut |= bool(_CUT.match(text))
        else:
            self._write(chunk)

    def _begin(self) -> None:
        self.cut = False
        self._stdout.begin(self._attempt)

    def _write(self, chunk: LogChunk) -> None:
        if (chunk.stream, self._output) == ("stdout", "both"):
            self._stdout.write(chunk.data)
        elif self._output != "none":
            sys.stderr.buffer.write(chunk.data)
            sys.stderr.buffer.flush()

    def mixed_attempts(self, job_id: str) -> bool:
        """Says so, if standard output got more than the last attempt's bytes."""
        if self._stdout.mixed:
            notice(MIXED.format(id=job_id))
        return self._stdout.mixed


class _OutputCollector(OutputPrinter):
    def __init__(self) -> None:
        super().__init__()
        self._begin()

    def _begin(self) -> None:
        self.cut, self.streams = False, {"stdout": bytearray(), "stderr": bytearray()}

    def _write(self, chunk: LogChunk) -> None:
        self.streams[chunk.stream] += chunk.data


def print_logs(id: str, chunks: Iterable[LogChunk], json: bool) -> int:
    """Both streams, each on its own or as one JSON document. Returns the exit code."""
    printer = _OutputCollector() if json else OutputPrinter()
    for chunk in chunks:
        printer.show(chunk)
    if isinstance(printer, _OutputCollector):
        print_json({name: data.decode(errors="replace") for name, data in printer.streams.items()})
    return FLEET_FAILED if printer.mixed_attempts(id) or printer.cut else 0


def report_skipped(status: JobStatus) -> None:
    """The artifacts whose absence is no failure."""
    for skipped in status.skipped_artifacts:
        if not skipped.missing:
            notice(f"skipped the artifact {skipped.path}: {skipped.reason}")


def report_end(status: JobStatus) -> None:
    if status.reason:
        notice(f"job {status.id} {status.state.replace('_', ' ')}: {status.reason}")
    report_skipped(status)
    for line in status.undelivered:
        if line not in (status.reason or ""):
            notice(line)
    for line in denials(status)[:_DENIALS_SHOWN]:
        notice(f"the network denied {line}")
    for line in denials(status.grade)[:_DENIALS_SHOWN] if status.grade else ():
        notice(f"the grader's network denied {line}")
    if status.score is not None:
        notice(f"score: {score_text(status.score)}")


def score_text(score: Score) -> str:
    return (
        ", ".join(f"{name} {value:g}" for name, value in score.items())
        if isinstance(score, dict)
        else f"{score:g}"
    )


def denials(status: JobStatus | GradeStatus) -> list[str]:
    if not status.network:
        return []
    lines = [f"{d.host}{f':{d.port}' if d.port else ''}: {d.reason}" for d in status.network.denied]
    return lines + [f"{p.registry}:{p.name}: {p.denied}" for p in status.network.packages if p.denied]


def follow(
    fleet: Client,
    submit: Callable[[Callable[[], None]], Job],
    printer: OutputPrinter,
    on_accepted: Callable[[Job], None] | None = None,
) -> JobStatus | int:
    """Submit a job and show it to its end, or give an exit code.

    `submit` calls its argument just before the request that queues the job.
    """
    interrupts, job = stop_on_signals(), None

    def before_queueing() -> None:
        fleet.ping()  # starting a fleet takes long, and may be interrupted
        interrupts.hold()  # a job whose id never arrived could not be cancelled

    try:
        with unwrapped_interrupt():
            job = submit(before_queueing)
            if on_accepted:
                on_accepted(job)
            interrupts.release()
            for chunk in job.logs(follow=True, notices=True, all_attempts=True):
                printer.show(chunk)
            return job.wait_status()
    except (KeyboardInterrupt, OSError) as error:
        if job:
            _cancel(job)
        if isinstance(error, OSError):
            raise
        return CANCELLED
    except SandfleetError as error:
        if not job:
            raise
        notice(f"lost sight of job {job.id}, which may still run: {error}")
        return FLEET_FAILED


def _cancel(job: Job) -> None:
    with suppress(KeyboardInterrupt):
        try:
            job.cancel()
            notice(f"job {job.id} {job.wait_status(_CANCEL_WAIT).state}")
        except SandfleetError as error:
            notice(f"job {job.id} may still be running: {error}")
