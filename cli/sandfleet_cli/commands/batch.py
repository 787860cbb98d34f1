"""`batch` and `batches`."""

import json as json_text
import os
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from sandfleet import BatchStatus, Client, InvalidRequest, SandfleetError, Scores
from sandfleet.models.batches import MAX_REPEAT, BatchSpec

from ..batch import reports
from ..batch.checks import check_defaults, check_plan, read_plan
from ..batch.downloads import download_artifacts
from ..batch.plan import BatchPlan
from ..batch.progress import ProgressDisplay, can_redraw, in_words
from ..batch.reruns import plan_reruns
from ..batch.results import EarlierBatch, ResultsFile, Tally, replacing
from ..batch.runner import BatchRunner, earlier_batch, name_for
from ..batch.scores import score_lines
from ..batch.steps import StepTracker
from ..connect import client_for_new_work
from ..console.interrupts import stop_on_signals, unwrapped_interrupt
from ..console.output import CANCELLED, FLEET_FAILED, Columns, Json, newest, notice, print_json, print_listing
from ..options.common import Limit, Search, option
from ..options.job import takes_job_defaults
from ..options.job_file import STDIN

commands = typer.Typer()


@commands.command(epilog="Example: sandfleet batch jobs.jsonl --out results.jsonl --repeat 5 --timeout 30s")
@takes_job_defaults
def batch(
    defaults: dict[str, Any],
    jobs: Annotated[Path, typer.Argument(metavar="JOBS", help="JSON Lines or a YAML list; - reads a pipe.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="For the results, one JSON line each.")],
    repeat: Annotated[int, typer.Option(min=1, max=MAX_REPEAT, metavar="N", help="Runs of each line.")] = 1,
    concurrency: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most jobs at once. Default: no limit.")
    ] = None,
    max_errors: Annotated[
        int, typer.Option(min=0, metavar="N", help="Stop when N jobs have ended `errored`; 0 for never.")
    ] = 10,
    name: Annotated[
        str | None, option("TEXT", "Continue the batch of this name, even without --out's file.")
    ] = None,
    junit: Annotated[Path | None, option("FILE", "Write a JUnit report.")] = None,
    summary: Annotated[Path | None, option("FILE", "Write the summary as JSON.")] = None,
    download_to: Annotated[
        Path | None, option("DIR", "Download each job's artifacts into DIR/NAME.", "--artifacts")
    ] = None,
    group_by: Annotated[
        list[str] | None, option("LABEL", "Also give the scores for each value of it.")
    ] = None,
    rerun: Annotated[
        Literal["failed"] | None, option("failed", "Try the failed items once more, and keep both results.")
    ] = None,
    json: Json = False,
) -> int:
    """Run a file of jobs. After Ctrl-C or a crash, the same command continues.

    A job's flags apply to every line, and the line's own fields win. Jobs refer to each other by `name` in
    `needs`, `from` and `job://`. --group G puts each job in the group G/NAME.

    Exits 0 if all jobs succeeded or were skipped as nothing failed, 1 if one did not succeed, 130 on Ctrl-C,
    and 125 for a bad line, a failure of the fleet, or a success whose output, artifacts or score were not
    delivered. After --rerun, each item's latest try decides.
    """
    began = time.monotonic()
    _check_paths(jobs, out=out, junit=junit, summary=summary)
    if download_to:
        _make_folder(download_to)
    check_defaults(defaults, repeat)
    spec = BatchSpec.parse({"name": name, "concurrency": concurrency, "max_errors": max_errors or None})
    stop_on_signals()
    with ExitStack() as stack:
        plan = stack.enter_context(closing(BatchPlan(repeat)))
        results = stack.enter_context(closing(ResultsFile(out)))
        fleet, earlier = client_for_new_work(), results.recover()
        outputs = [path for path in (out, results.marker, results.lock, junit, summary, download_to) if path]
        graph = read_plan(fleet, jobs, plan, defaults, outputs)
        check_plan(fleet, jobs, plan)
        spec = _continued(fleet, jobs, plan, results, earlier, spec)

        def follow(plan: BatchPlan, verb: str | None = None) -> tuple[BatchRunner, bool]:
            steps = StepTracker(graph, lambda job_id: fleet.job(job_id).status(), redrawn=can_redraw())
            runner = BatchRunner(fleet, jobs, plan, results, spec, steps, whole=verb is None)
            results.begin(runner.batch.id, digest)
            verb = verb or ("continuing" if runner.batch.total or runner.batch.replaced else "starting")
            notice(f"{verb} batch {runner.batch.id}: {_jobs(plan.total)}")
            return runner, _follow(runner, plan, steps)

        digest = plan.digest
        first, interrupted = follow(plan)
        last = first
        if rerun and first.complete and not (interrupted or first.batch.reason):
            plan_reruns(reruns := stack.enter_context(closing(BatchPlan(1))), plan, graph, results)
            if reruns.total:
                last, interrupted = follow(reruns, "trying again in")
        if first.all_submitted:
            results.put_in_order(plan.in_order())
        if last.complete:
            results.complete()
        if junit:
            reports.write_junit(junit, jobs.name, plan, graph, results)
        report = reports.summary(plan, results, first, group_by or [], time.monotonic() - began)
        if summary:
            with replacing(summary) as file:
                file.write(json_text.dumps(report, indent=2).encode() + b"\n")
        if json:
            print_json(report)
        latest = results.tally(results.latest(plan.in_order()))
        _report_end(first, report, latest)
        if last is not first and last.batch.reason:
            notice(f"the reruns ended early, as {last.batch.reason}; the same command continues them")
        if interrupted:
            return CANCELLED
        downloaded = not download_to or download_artifacts(fleet, plan, results, download_to)
        if last.batch.state == "stopped":
            return FLEET_FAILED
        return _exit_code(first, latest, plan.total, downloaded)


def _exit_code(runner: BatchRunner, latest: Tally, total: int, downloaded: bool) -> int:
    """A skipped job is no failure in itself. If a failure is why it was skipped, that one counts."""
    if latest.counts["errored"]:
        return FLEET_FAILED
    if latest.counts["succeeded"] + latest.skipped < total:
        return 1
    if outsiders := runner.failed_outsiders():
        notice(f"a skipped job needs {outsiders[0]}, which is not in this file and did not succeed")
        return 1
    return 0 if downloaded and not latest.undelivered else FLEET_FAILED


def _make_folder(folder: Path) -> None:
    """Before anything runs, so that a mistake shows early, and an input around it is the same in each run."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise InvalidRequest(f"--artifacts {folder}: is not a folder that you can write to")


def _check_paths(jobs: Path, **outputs: Path | None) -> None:
    """Before anything runs, so that no report is lost to a typing mistake."""
    taken = {} if jobs == STDIN else {jobs.resolve(): "the jobs"}
    for flag, path in outputs.items():
        if path is None:
            continue
        if other := taken.get(place := path.resolve()):
            raise InvalidRequest(f"--{flag} {path} would overwrite {other}")
        if path == STDIN or (place.exists() and not place.is_file()):
            raise InvalidRequest(f"--{flag} {path}: must name a plain file")
        if not (place.parent.is_dir() and os.access(place.parent, os.W_OK | os.X_OK)):
            raise InvalidRequest(f"--{flag} {path}: {path.parent} is not a folder that you can write to")
        taken[place] = f"--{flag}"


def _jobs(count: int) -> str:
    return "1 job" if count == 1 else f"{count:,} jobs"


def _continued(
    fleet: Client,
    jobs: Path,
    plan: BatchPlan,
    results: ResultsFile,
    earlier: EarlierBatch | None,
    spec: BatchSpec,
) -> BatchSpec:
    """With the name of the batch to go on with, or a new one."""
    name = spec.name
    if earlier and (found := earlier_batch(fleet, results, earlier, name)):
        name = found.name
        if found.unfinished and earlier.digest not in (None, plan.digest):
            notice(f"the jobs have changed, so the {found.unfinished:,} unfinished ones are queued afresh")
            fleet.cancel_batch(found.id)
    return spec.model_copy(update={"name": name or name_for(jobs)})


def _follow(runner: BatchRunner, plan: BatchPlan, steps: StepTracker) -> bool:
    """Returns whether it was interrupted."""
    try:
        with unwrapped_interrupt(), ProgressDisplay(plan.total, steps) as display:
            runner.run(
                lambda: display.show(runner.tally.outcomes, runner.reused, dict(runner.batch.counts.items()))
            )
    except KeyboardInterrupt:
        with suppress(KeyboardInterrupt):
            try:
                runner.cancel()
            except SandfleetError as error:
                notice(f"batch {runner.batch.id} may still be running: {error}")
        return True
    except (SandfleetError, OSError):
        if not runner.batch.reason:
            notice(f"batch {runner.batch.id} goes on without this command; run it again to continue")
        raise
    return False


def _report_end(runner: BatchRunner, report: dict[str, Any], latest: Tally) -> None:
    reused = f"; {runner.reused:,} from earlier runs" if runner.reused else ""
    tally, total, reruns = runner.tally, report["total"], report["reruns"]
    done, which = tally.counts.total(), " at the first try" * bool(reruns)
    ended = in_words(tally.outcomes) or "no results"
    notice(f"{ended} of {total:,}{which} in {report['seconds']:.0f} s{reused}")
    if tally.undelivered:
        notice(
            f"{_jobs(tally.undelivered)} succeeded but did not deliver all; see `undelivered` in the results"
        )
    if report["repeat"] > 1 and report["pass_at"] and not report["scores"]:
        notice(", ".join(f"pass@{k} {rate:.1%}" for k, rate in report["pass_at"].items()) + which)
    _report_scores(report["scores"], which)
    if reruns:
        notice(f"{in_words(latest.outcomes)} of {total:,} after rerunning {_jobs(reruns['jobs'])}")
        _report_scores(reruns["scores"], " after reruns")
    if left := total - done:
        why = f"the batch ended early, as {runner.batch.reason}; " if runner.batch.reason else ""
        notice(f"{why}the same command runs the remaining {_jobs(left + tally.counts['errored'])}")
    elif errored := tally.counts["errored"]:
        notice(f"{_jobs(errored)} errored, which the same command runs again; see `reason` in the results")


def _report_scores(scores: dict[str, Any] | None, which: str) -> None:
    for line in score_lines(Scores.model_validate(scores), which) if scores else ():
        notice(line)


@commands.command(epilog="Example: sandfleet batches --limit 5")
def batches(search: Search = None, limit: Limit = 50, json: Json = False) -> None:
    """List recent batches, newest first. Each item counts once, by its last run."""
    columns: Columns[BatchStatus] = {
        "ID": lambda b: b.id,
        "NAME": lambda b: b.name,
        "STATE": lambda b: b.state,
        "CREATED": lambda b: b.created_at,
        "JOBS": lambda b: b.total,
        "SO FAR": lambda b: in_words(dict(b.counts.items())),
    }
    print_listing(newest(Client().batches, limit, search=search), json, columns)
