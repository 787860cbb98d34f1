"""The commands that act on jobs which exist."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from sandfleet import Client, InvalidRequest, JobStatus, Undelivered, WaitTimeout
from sandfleet.models.results import missing_artifacts
from sandfleet.models.spec.units import format_size

from ..console.follow import denials, exit_code_of_all, print_logs, report_end, report_skipped, score_text
from ..console.output import (
    FLEET_FAILED,
    TIMED_OUT,
    Columns,
    Json,
    newest,
    notice,
    plain,
    print_fields,
    print_json,
    print_listing,
    print_table,
    report,
)
from ..options.common import Limit, Search, duration, option
from ..options.job import OutsideLinks, pairs

commands = typer.Typer()

_CANCEL_WAIT = 30.0

Id = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]


def _command(status: JobStatus) -> str:
    return status.command if isinstance(status.command, str) else shlex.join(status.command)


@commands.command(epilog="Example: sandfleet jobs --state failed --label suite=nightly")
def jobs(
    state: Annotated[
        str | None, typer.Option(help="Only jobs in this state, or all that are `waiting`.")
    ] = None,
    label: Annotated[list[str] | None, option("K=V", "Must match.", "-l", "--label")] = None,
    batch: Annotated[str | None, option("ID", "Only the jobs of this batch.")] = None,
    search: Search = None,
    export: Annotated[
        str | None, option("VERDICT", "By their artifacts: held, approved or rejected.")
    ] = None,
    limit: Limit = 50,
    json: Json = False,
) -> None:
    """List recent jobs, newest first."""
    labels = pairs("--label", label or [])
    found = newest(
        Client().jobs, limit, state=state, labels=labels, batch=batch, search=search, export=export
    )
    columns: Columns[JobStatus] = {
        "ID": lambda j: j.id,
        "STATE": lambda j: j.state,
        "EXIT": lambda j: j.exit_code,
        "PRIORITY": lambda j: j.priority,
        "CREATED": lambda j: j.created_at,
        "COMMAND": lambda j: _command(j)[:60],
    }
    print_listing(found, json, columns)


@commands.command(epilog="Example: sandfleet show $id --json")
def show(job_id: Id, json: Json = False) -> None:
    """Show a job: its state, why it waits, or how it ended."""
    job = Client().job(job_id).status()
    earlier = [ended for ended in job.history if not job.done or ended.attempt < job.attempts]
    fields = {
        "id": job.id,
        "state": job.state,
        "waiting": job.waiting,
        "exit code": job.exit_code,
        "reason": None if job.waiting else job.reason,
        "score": None if job.score is None else score_text(job.score),
        "grader": job.grade and f"{job.grade.id} {job.grade.state}",
        "command": _command(job),
        "template": job.built or job.template,
        "size": f"{job.cpus} CPU, {format_size(job.memory)} memory, {format_size(job.disk)} disk",
        "priority": job.priority,
        "labels": " ".join(f"{name}={value}" for name, value in job.labels.items()),
        "batch": job.batch,
        "name": job.name,
        "needs": " ".join(job.needs),
        "group": job.group,
        "attempts": job.attempts,
        **{
            f"attempt {ended.attempt}": f"{ended.outcome} on {ended.worker}: "
            + (ended.reason or f"exit code {ended.exit_code}")
            for ended in earlier
        },
        "worker": job.worker,
        "vm": job.start and f"{job.vmm} with {job.accel}",
        "start": job.start,
        "created": job.created_at,
        "started": job.started_at,
        "finished": job.finished_at,
        "timings": ", ".join(f"{phase} {ms:g} ms" for phase, ms in job.timings.items()),
        "undelivered": str(Undelivered.of(job.undelivered)),
        "artifacts": len(job.artifacts) or None,
        "export": job.export,
        "denied": "; ".join(denials(job)),
        "webhook": job.webhook,
    }
    print_fields(job, json, fields)


def _state(status: JobStatus) -> str:
    return "skipped" if status.skipped else status.state


def _print_states(statuses: list[JobStatus], json: bool) -> None:
    report(statuses, "\n".join(f"{each.id} {_state(each)}" for each in statuses) or None, json)


@commands.command(epilog="Example: sandfleet wait $lint $test --timeout 5m")
def wait(
    job_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="The jobs' ids.")],
    timeout: Annotated[str | None, option("TIME", "Give up with 124, and leave the jobs running.")] = None,
    json: Json = False,
) -> int:
    """Wait for all the jobs to end, and exit as `run` would for the first that failed.

    If none failed but one was cancelled, it exits 130. For several ids, --json prints a list.
    """
    fleet, seconds = Client(), None if timeout is None else duration("--timeout", timeout)
    try:
        ended = list(fleet.wait_all(job_ids, seconds).values())
    except WaitTimeout as error:
        notice(str(error))
        return TIMED_OUT
    for status in ended:
        report_end(status)
    if len(job_ids) == 1:
        report(ended[0], ended[0].state, json)
    else:
        _print_states(ended, json)
    return exit_code_of_all(fleet, ended)


@commands.command(epilog="Example: sandfleet logs -f $id")
def logs(
    job_id: Id,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on until the job ends.")] = False,
    attempt: Annotated[int | None, typer.Option(min=1, help="Default: the latest.")] = None,
    json: Json = False,
) -> int:
    """Print a job's standard output and standard error, each on its own stream. Exits 125 if they are cut."""
    return print_logs(job_id, Client().job(job_id).logs(follow, attempt=attempt, notices=True), json)


@commands.command(epilog="Example: sandfleet cancel --label branch=topic")
def cancel(
    job_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Of a job or a batch.")] = None,
    label: Annotated[
        list[str] | None, option("K=V", "Every unfinished job that has all of these.", "-l", "--label")
    ] = None,
    json: Json = False,
) -> None:
    """Cancel a job, what is left of a batch, or jobs by label, and print the state in which each ended."""
    if label and job_id is None:
        return _print_states(_cancel_labelled(pairs("--label", label)), json)
    if label or job_id is None:
        raise InvalidRequest("give either an id or --label, as in: sandfleet cancel --label branch=topic")
    if job_id.startswith("bat_"):
        batch = Client().cancel_batch(job_id)
        return report(batch, batch.state, json)
    job = Client().job(job_id)
    status = job.cancel()
    try:
        status = job.wait_status(_CANCEL_WAIT)
    except WaitTimeout:
        notice("the job will end as soon as its worker answers, or loses its lease")
    return report(status, status.state, json)


def _cancel_labelled(labels: dict[str, str]) -> list[JobStatus]:
    fleet = Client()
    if not (ids := fleet.cancel_jobs(labels=labels)):
        notice("no unfinished job has these labels")
    try:
        return list(fleet.wait_all(ids, _CANCEL_WAIT).values())
    except WaitTimeout:
        notice("the rest will end as soon as their workers answer, or lose their leases")
        return [fleet.job(job_id).status() for job_id in ids]


@commands.command(epilog="Example: sandfleet artifacts $id --out out")
def artifacts(
    job_id: Id,
    out: Annotated[Path | None, option("DIR", "Download them here.")] = None,
    outside_links: OutsideLinks = False,
    json: Json = False,
) -> int:
    """List or download the artifacts of a job that has ended. A download exits 125 if one is missing."""
    job = Client().job(job_id)
    status = job.status()
    if not status.done:
        raise InvalidRequest(f"job {job_id} is still {status.state}; `sandfleet wait {job_id}` waits for it")
    paths, missing = [], missing_artifacts(status)
    if out:
        try:
            paths = job.download(out, outside_links=outside_links)
        except Undelivered as error:
            paths, missing = error.written, error.undelivered
    report_skipped(status)
    for line in missing:
        notice(line)
    if json:
        print_json(status.artifacts)
    elif out:
        print("".join(f"{plain(path)}\n" for path in paths), end="")
    else:
        rows = [(a.kind, a.size, f"{a.path} -> {a.target}" if a.target else a.path) for a in status.artifacts]
        print_table(["KIND", "SIZE", "PATH"], rows)
    return FLEET_FAILED if out and missing else 0


@commands.command(epilog="Example: sandfleet remove $id")
def remove(
    job_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Of jobs that have ended.")],
    json: Json = False,
) -> None:
    """Delete jobs with their logs and artifacts."""
    fleet = Client()
    for job_id in job_ids:
        fleet.job(job_id).remove()
    report({"removed": job_ids}, None, json)


@commands.command(epilog="Example: sandfleet prune --older-than 7d")
def prune(
    older_than: Annotated[
        str, typer.Option(metavar="TIME", help="Since it ended or was last used; 0 for all.")
    ],
    json: Json = False,
) -> None:
    """Delete ended jobs, idle batches, unused uploads and cached build steps."""
    pruned = Client().prune(older_than=older_than)
    counts = (
        f"jobs: {pruned.jobs}, batches: {pruned.batches}, uploads: {pruned.uploads}, steps: {pruned.steps}"
    )
    report(pruned, f"removed {counts}", json)
