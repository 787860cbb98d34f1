"""`run` and `submit`."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from sandfleet import HostError, InvalidRequest, Job, JobStatus, SandfleetError, Undelivered

from ..connect import client_for_new_work
from ..console.attempt_output import in_ci
from ..console.follow import OutputPrinter, exit_code_of_all, follow, report_end
from ..console.output import FLEET_FAILED, Json, notice, report
from ..options.common import duration, option
from ..options.job import OutsideLinks, takes_a_job

commands = typer.Typer()

# Flags end at the command, so that its own need no `--`.
_COMMAND_LAST = {"allow_interspersed_args": False}
_TETHER_IN_CI = 10.0


@commands.command(
    context_settings=_COMMAND_LAST,
    epilog="Example: sandfleet run --input . --artifact report.xml --out out -- python3 -m unittest",
)
@takes_a_job
def run(
    fields: dict[str, Any],
    out: Annotated[Path | None, option("DIR", "Download the artifacts here.")] = None,
    outside_links: OutsideLinks = False,
    id_file: Annotated[Path | None, option("FILE", "Write the job's id here, as for a later --from.")] = None,
    tether: Annotated[
        str | None,
        option(
            "TIME",
            "Cancel the job once this command has been gone so long, as after SIGKILL. "
            "Default: 10s where CI=true, else off.",
        ),
    ] = None,
    json: Json = False,
) -> int:
    """Run a job like a local command.

    Shows its output live, and exits with its exit code. Exits 124 on a timeout, 130 if it is cancelled,
    and 125 if the job is invalid, the fleet failed, or the command succeeded but its output, an artifact,
    its frozen VM or its score was not delivered. A job that is skipped although all before it went well, as
    with --when failure, exits 0. Ctrl-C and SIGTERM cancel the job.
    """
    grace, fleet = _grace(tether), client_for_new_work()

    def submit(before_queueing: Callable[[], None]) -> Job:
        if out:
            _check_writable(out)
        if id_file:
            id_file.write_text("")  # a stage that fails early must not hand on the id of an earlier run
        spec = fleet.prepare(fields)
        before_queueing()
        return fleet.enqueue(spec)

    def accepted(job: Job) -> None:
        if grace:
            threading.Thread(target=_tether, args=(job, grace), daemon=True).start()
        if id_file:
            id_file.write_text(f"{job.id}\n")

    printer = OutputPrinter("none" if json else "both")
    if isinstance(status := follow(fleet, submit, printer, accepted), int):
        return status
    if status.grade and status.grade.attempts and not json:
        _show_grader(fleet.job(status.grade.id))
    _report_end(status, out)
    downloaded = not (out and status.artifacts) or _download(fleet.job(status.id), status, out, outside_links)
    mixed = status.state == "succeeded" and printer.mixed_attempts(status.id)
    report(status, None, json)
    return exit_code_of_all(fleet, [status]) or (FLEET_FAILED if mixed or not downloaded else 0)


def _show_grader(grader: Job) -> None:
    """Standard output stays the command's alone."""
    printer = OutputPrinter("stderr")
    for chunk in grader.logs(notices=True):
        printer.show(chunk)


def _grace(tether: str | None) -> float | None:
    if tether is None:
        return _TETHER_IN_CI if in_ci() else None
    if tether == "off":
        return None
    if 1 <= (seconds := duration("--tether", tether)) <= 86400:
        return seconds
    raise InvalidRequest("--tether: must be from 1s to 1d, or off")


def _tether(job: Job, grace: float) -> None:
    """On a connection of its own, which stays open while a slow reader holds up the output."""
    try:
        job.tether(grace)
    except SandfleetError as error:
        notice(f"job {job.id} is not tethered to this command: {error}")


def _check_writable(out: Path) -> None:
    nearest = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise HostError(f"--out {out}: {nearest} is not a folder that you can write to")


def _report_end(status: JobStatus, out: Path | None) -> None:
    report_end(status)
    argv = status.command
    if status.exit_code == 127 and isinstance(argv, list) and len(argv) == 1 and " " in argv[0]:
        notice("to run a line of shell, pass it with -c")
    if status.artifacts and not out:
        notice(f"fetch the artifacts with: sandfleet artifacts {status.id} --out DIR")
    elif out and not (status.artifacts or status.skipped_artifacts) and status.state == "succeeded":
        notice(f"nothing was written to {out}; name the files to keep with --artifact")


def _download(job: Job, status: JobStatus, out: Path, outside_links: bool) -> bool:
    """Returns whether all arrived. An error must not replace the exit code of a failed command."""
    try:
        job.download(out, outside_links=outside_links)
    except SandfleetError as error:
        told = set(status.undelivered)
        for line in error.undelivered if isinstance(error, Undelivered) else [str(error)]:
            if line not in told:
                notice(line)
        return False
    return True


@commands.command(
    context_settings=_COMMAND_LAST, epilog="Example: id=$(sandfleet submit --priority low -- sleep 60)"
)
@takes_a_job
def submit(fields: dict[str, Any], json: Json = False) -> None:
    """Queue a job and print its id."""
    fleet = client_for_new_work()
    job = fleet.enqueue(fleet.prepare(fields))
    report(json and job.status(), job.id, json)
