"""The flags that describe a job, shared by `run`, `submit`, `batch` and `sandbox create`."""

import functools
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from sandfleet.errors import InvalidRequest
from sandfleet.models.spec.inputs import JOB, S3, UPLOAD
from sandfleet.models.spec.machine import MachineSpec
from sandfleet.models.volumes import parse_mount

from .common import option, with_flags
from .git_history import GitHistory, with_history

Command = Annotated[list[str] | None, typer.Argument(metavar="[--] COMMAND...", show_default=False)]
Script = Annotated[str | None, option("SCRIPT", "Run this in /bin/sh.", "-c", "--shell")]
Allow = Annotated[list[str] | None, option("HOST[:PORT]", "May be reached; also *.NAME, or *.", "--allow")]
Packages = Annotated[
    list[str] | None,
    option("pypi,npm,apt", "Registries that it may install from; a fleet may have more.", "--packages"),
]
Env = Annotated[list[str] | None, option("K=V", "A variable; K alone copies yours.", "-e", "--env")]
Cwd = Annotated[str | None, option("PATH", "The working folder.")]
User = Annotated[str | None, option("USER", "A name, UID or UID:GID.")]
Service = Annotated[str | None, option("NAME", "A service of the Compose stack, to act in.")]
Cpus = Annotated[str | None, option("N", "Default: 1.")]
Memory = Annotated[str | None, option("SIZE", "Default: 512M.")]
Disk = Annotated[str | None, option("SIZE", "Default: 4G.")]
Labels = Annotated[list[str] | None, option("K=V", "To find it by.", "-l", "--label")]
EnvFiles = Annotated[list[Path] | None, option("FILE", "Lines of K=V. --env overrides them.", "--env-file")]
OutsideLinks = Annotated[
    bool, typer.Option("--outside-links", help="Also make downloaded links that lead out of the folder.")
]


def network(flags: dict[str, Any]) -> dict[str, list[str]] | None:
    """Take the flags that make up this field out of `flags`."""
    given = {name: flags.pop(name) for name in ("allow", "packages")}
    split = {
        name: [part for text in texts for part in text.split(",")] for name, texts in given.items() if texts
    }
    return split or None


def _job(
    command: Command = None,
    shell: Script = None,
    file: Annotated[
        Path | None, option("FILE", "A job in YAML or JSON. Flags add to it.", "-f", "--file")
    ] = None,
    template: Annotated[
        str | None, option("NAME", "Default: code. See `sandfleet template list`.", "-t", "--template")
    ] = None,
    interactive: Annotated[
        bool, typer.Option("-i", "--interactive", help="Read standard input to its end, and pass it on.")
    ] = False,
    stdin: Annotated[str | None, option("TEXT", "Text for its standard input.")] = None,
    env: Env = None,
    env_files: EnvFiles = None,
    inputs: Annotated[
        list[str] | None,
        option("SRC[:PATH]", "A file, folder, s3:// address or job://ID/PATH to copy in.", "--input"),
    ] = None,
    read_only: Annotated[
        list[str] | None, option("SRC[:PATH]", "An input that not even root can change.", "--input-ro")
    ] = None,
    checkouts: Annotated[
        list[str] | None,
        option("DIR[:PATH]", "A git working tree, less .git and what git ignores.", "--checkout"),
    ] = None,
    git_history: GitHistory = None,
    files: Annotated[list[str] | None, option("PATH=TEXT", "A file to create.", "--write")] = None,
    artifacts: Annotated[list[str] | None, option("GLOB", "Files or a folder to keep.", "--artifact")] = None,
    grade: Annotated[str | None, option("SCRIPT", "Run this afterwards, to give the job a score.")] = None,
    grade_inputs: Annotated[
        list[str] | None, option("SRC[:PATH]", "An input that only the grader gets.", "--grade-input")
    ] = None,
    grade_sees: Annotated[
        str | None, option("WHAT", "Of the job: artifacts (default), files or machine.")
    ] = None,
    grade_timeout: Annotated[str | None, option("TIME", "The grader's running time. Default: 10m.")] = None,
    grade_allow: Annotated[list[str] | None, option("HOST[:PORT]", "The grader may reach it.")] = None,
    grade_packages: Annotated[
        list[str] | None, option("pypi,npm,apt", "Registries that the grader may install from.")
    ] = None,
    grade_secrets: Annotated[
        list[str] | None, option("NAME", "A stored secret that only the grader gets.", "--grade-secret")
    ] = None,
    volumes: Annotated[
        list[str] | None,
        option("NAME:PATH[:MODE]", "A folder that lasts: exclusive (default) or read_only.", "--volume"),
    ] = None,
    caches: Annotated[
        list[str] | None,
        option(
            "KEY:PATH",
            "A folder that is saved when a job succeeds. Append :fallback=PREFIX to start a new KEY "
            "from the newest such cache, or :save=false to only read it.",
            "--cache",
        ),
    ] = None,
    cwd: Cwd = None,
    user: User = None,
    service: Service = None,
    cpus: Cpus = None,
    memory: Memory = None,
    disk: Disk = None,
    pids: Annotated[str | None, option("N", "Processes and threads. Default: 1024.")] = None,
    disk_rate: Annotated[str | None, option("SIZE", "A second. Default: unlimited.")] = None,
    allow: Allow = None,
    packages: Packages = None,
    network_rate: Annotated[str | None, option("SIZE", "A second, each way. Default: unlimited.")] = None,
    secrets: Annotated[
        list[str] | None, option("NAME", "A stored secret, as a variable.", "--secret")
    ] = None,
    timeout: Annotated[str | None, option("TIME", "Running time. Default: 10m.")] = None,
    priority: Annotated[str | None, option("LEVEL", "low, normal (default), high, or 0 to 100.")] = None,
    retries: Annotated[str | None, option("N", "Further runs after a non-zero exit.")] = None,
    max_faults: Annotated[
        str | None, option("N", "Further runs after a fault of the fleet. Default: 3.")
    ] = None,
    labels: Labels = None,
    from_: Annotated[
        str | None, option("ID", "Start from a snapshot, or a job that ends frozen.", "--from")
    ] = None,
    disk_only: Annotated[
        bool | None, typer.Option("--disk-only", help="With --from: boot its files afresh, on any worker.")
    ] = None,
    needs: Annotated[list[str] | None, option("ID", "A job that must end first.", "--needs")] = None,
    when: Annotated[
        str | None, option("ENDING", "How the jobs it needs must end: success (default), failure or always.")
    ] = None,
    group: Annotated[str | None, option("NAME", "One job of a group runs at a time, in order.")] = None,
    supersede: Annotated[
        bool | None, typer.Option("--supersede", help="Cancel the older jobs of its group.")
    ] = None,
    delay: Annotated[str | None, option("TIME", "Start no sooner than this from now.")] = None,
    queue_timeout: Annotated[
        str | None, option("TIME", "Cancel it unless it has started this long after its delay.")
    ] = None,
    after: Annotated[
        str | None, option("WHAT", "For its VM: destroy (default), freeze or freeze-on-failure.")
    ] = None,
    preemptible: Annotated[
        bool | None,
        typer.Option(
            help="May be frozen for a more urgent job. Default: at low priority.", show_default=False
        ),
    ] = None,
    idempotency_key: Annotated[
        str | None, option("KEY", "A repeat with this key gives the same job or sandbox.")
    ] = None,
    webhook: Annotated[
        str | None, option("URL", "Is told when a job ends, or a sandbox's state changes.")
    ] = None,
) -> dict[str, Any]:
    flags = dict(locals())
    if command and shell:
        raise InvalidRequest("give either a command or --shell, not both")
    if interactive and stdin is not None:
        raise InvalidRequest("give either -i or --stdin, not both")
    fields = {}
    if file:
        from .job_file import load_job

        fields = load_job(file)
    del flags["shell"], flags["file"], flags["interactive"], flags["read_only"], flags["checkouts"]
    flags["network"] = network(flags)
    flags["grade"] = _grade(flags)
    flags["from"] = flags.pop("from_")
    flags |= {
        "command": command or shell,
        "stdin": sys.stdin.buffer if interactive else stdin,
        "env": variables(env, flags.pop("env_files")) or None,
        "files": files and pairs("--write", files),
        "labels": labels and pairs("--label", labels),
        "volumes": [
            *map(parse_mount, volumes or ()),
            *(parse_mount(text, mode="cache") for text in flags.pop("caches") or ()),
        ]
        or None,
        "inputs": [
            *({**_input(text), "checkout": True} for text in checkouts or ()),
            *map(_input, inputs or ()),
            *({**_input(text), "read_only": True} for text in read_only or ()),
        ]
        or None,
    }
    del flags["git_history"]
    return with_history(over_defaults(fields, flags), git_history)


def _grade(flags: dict[str, Any]) -> dict[str, Any] | None:
    """Take the flags that make up this field out of `flags`."""
    own = {name.removeprefix("grade_"): flags.pop(name) for name in list(flags) if name.startswith("grade_")}
    own["network"] = network(own)
    own |= {"command": flags["grade"], "inputs": list(map(_input, own["inputs"] or ())) or None}
    return {name: value for name, value in own.items() if value is not None} or None


def _added(name: str, old: object, new: object) -> object:
    if name == "command":
        return new
    if name == "grade" and old and (isinstance(old, dict | list) or isinstance(new, dict | list)):
        old, new = (each if isinstance(each, dict) else {"command": each} for each in (old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _added(name, old.get(name), value) for name, value in new.items()}
    if old and (isinstance(old, list) or isinstance(new, list)):
        return [each for side in (old, new) for each in (side if isinstance(side, list) else [side])]
    return new


def pairs(flag: str, given: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in given:
        name, equals, value = pair.partition("=")
        if not equals:
            raise InvalidRequest(f"{flag} {pair!r:.70} has no '='")
        if found.setdefault(name, value) != value:
            raise InvalidRequest(f"{flag} gives {name!r:.70} two values; give it one")
    return found


def variables(
    given: list[str] | None, files: list[Path] | None = None, flag: str = "--env"
) -> dict[str, str]:
    found: dict[str, str] = {}
    for file in files or ():
        from sandfleet.models.local.env_file import read_env_file

        found |= read_env_file(file)
    for pair in given or ():  # as in a shell, a later value overrides an earlier one
        found |= pairs(flag, [_from_environment(flag, pair)])
    return found


def _from_environment(flag: str, pair: str) -> str:
    if "=" in pair:
        return pair
    if pair not in os.environ:
        raise InvalidRequest(f"{flag} {pair!r:.70} has no '=', and you have no variable of that name")
    return f"{pair}={os.environ[pair]}"


def _input(text: str) -> dict[str, str]:
    scheme = next((prefix for prefix in (S3, UPLOAD, JOB) if text.startswith(prefix)), "")
    scheme = scheme or os.path.splitdrive(text)[0]  # the colon of C:\data does not start a path
    source, colon, path = text.removeprefix(scheme).rpartition(":")
    if not colon or os.path.lexists(text):
        return {"source": text}
    return {"source": scheme + source, "path": path}


def over_defaults(defaults: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """A job's own values win, and its lists and mappings add to the defaults."""
    given = {name: value for name, value in fields.items() if value is not None}
    return defaults | {name: _added(name, defaults.get(name), value) for name, value in given.items()}


@functools.wraps(_job)
def _job_with_command(**flags: Any) -> dict[str, Any]:
    if not (flags["command"] or flags["shell"] or flags["file"]):
        raise InvalidRequest("give a command, as in: sandfleet run -- python3 -c 'print(6 * 7)'")
    return _job(**flags)


takes_a_job = with_flags(_job_with_command, first=True)
takes_job_defaults = with_flags(_job, lambda flag: flag not in ("command", "interactive", "idempotency_key"))
_OF_A_MACHINE = {*MachineSpec.model_fields, "env_files", "allow", "packages", "caches"}
_OF_A_MACHINE |= {"read_only", "checkouts", "git_history"}
takes_a_machine = with_flags(_job, _OF_A_MACHINE.__contains__, first=True)
