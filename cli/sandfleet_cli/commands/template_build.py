"""The commands that make a version of a template."""

import json as jsonlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from sandfleet import BuildCheck, Client, InvalidRequest, Job, check_build
from sandfleet.models.templates import TEMPLATE_NAME

from ..connect import client_for_new_work
from ..console.follow import OutputPrinter, exit_code, follow, report_end
from ..console.output import FLEET_FAILED, Json, notice, print_json, report
from ..options.common import option, with_flags
from ..options.job import Allow, Packages, network, variables
from .template import Name

commands = typer.Typer()


def _build_flags(
    start: Annotated[str | None, option("CMD", "Runs before the snapshot that jobs start from.")] = None,
    ready: Annotated[str | None, option("CMD", "Succeeds once what --start began is ready.")] = None,
    ready_timeout: Annotated[str | None, option("TIME", "For both. Default: 5m.")] = None,
    on_restore: Annotated[
        str | None, option("CMD", "Runs in each new VM, to renew its keys and seeds.")
    ] = None,
    prime: Annotated[str | None, option("CMD", "Warms VMs that wait for a job, and leaves no trace.")] = None,
    systemd: Annotated[bool | None, typer.Option(help="Boot the image's systemd.")] = None,
    cpus: Annotated[str | None, option("N", "Of the build's VMs. Default: 1.")] = None,
    memory: Annotated[str | None, option("SIZE", "Of the build's VMs. Default: 1G.")] = None,
    disk: Annotated[str | None, option("SIZE", "Of the build's VMs. Default: 8G.")] = None,
    priority: Annotated[str | None, option("LEVEL", "As for a job.")] = None,
    tags: Annotated[list[str] | None, option("TAG", "Moves to the new version.", "--tag")] = None,
    current: Annotated[
        bool | None, typer.Option(help="Make it the current version, as is the default.")
    ] = None,
    json: Json = False,
) -> dict[str, Any]:
    flags = locals()
    return flags | {name: _command(flags[name]) for name in ("start", "ready", "on_restore", "prime")}


def _command(text: str | None) -> str | list[str] | None:
    """As in a Dockerfile, a JSON list needs no shell."""
    try:
        return list(jsonlib.loads(text)) if text and re.match(r'\s*\[\s*["\]]', text) else text
    except ValueError:
        return text


def _build(queue: Callable[..., Job], options: dict[str, Any]) -> int:
    """Pass a command's flags to the SDK's call, under the same names, and follow the job."""
    json, fleet = options.pop("json"), client_for_new_work()

    def submit(before_queueing: Callable[[], None]) -> Job:
        return queue(fleet, on_progress=notice, on_uploaded=before_queueing, **options)

    status = follow(fleet, submit, OutputPrinter("stderr"))
    if isinstance(status, int):
        return status
    report_end(status)
    report(status, status.built, json)
    return exit_code(status)


@commands.command("import", epilog="Example: sandfleet template import app registry.example.test/app:1.2")
@with_flags(_build_flags)
def import_template(
    options: dict[str, Any],
    name: Name,
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A registry's reference, a `docker save` or OCI archive, an OCI layout, or a tar of a root.",
        ),
    ],
    image: Annotated[str | None, option("TAG", "Which of the archive's images.")] = None,
) -> int:
    """Make a version from a container image, and print it."""
    return _build(Client.import_template, options | {"name": name, "source": source, "image": image})


@commands.command(epilog="Example: sandfleet template build rich --base code --run 'pip install rich'")
@with_flags(_build_flags)
def build(
    options: dict[str, Any],
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="The template. With --check it may be left out.")
    ] = None,
    context: Annotated[
        Path | None, typer.Argument(metavar="[CONTEXT]", help="For COPY. Default: the Dockerfile's folder.")
    ] = None,
    dockerfile: Annotated[Path | None, option("FILE", "Default: CONTEXT/Dockerfile.", "-f", "--file")] = None,
    compose: Annotated[
        Path | None, option("FILE", "A Compose file, whose stack is up in every VM. It may read CONTEXT.")
    ] = None,
    env: Annotated[
        list[str] | None, option("K=V", "With --compose: adds to your variables.", "-e", "--env")
    ] = None,
    base: Annotated[str | None, option("TEMPLATE", "In place of a Dockerfile.")] = None,
    run: Annotated[list[str] | None, option("CMD", "With --base: a step.")] = None,
    args: Annotated[list[str] | None, option("K=V", "For ARG.", "--build-arg")] = None,
    target: Annotated[str | None, option("STAGE", "Default: the last.")] = None,
    secrets: Annotated[
        list[str] | None, option("[ID=]NAME", "A stored secret, for RUN --mount=type=secret.", "--secret")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Report all that it would refuse, and build nothing.")
    ] = False,
    cache: Annotated[
        bool, typer.Option("--cache/--no-cache", help="Skip steps that have run before.")
    ] = True,
    allow: Allow = None,
    packages: Packages = None,
    offline: Annotated[bool, typer.Option("--offline", help="Give RUN not even package registries.")] = False,
    timeout: Annotated[str | None, option("TIME", "For all steps. Default: 1h.")] = None,
) -> int:
    """Make a version from a Dockerfile, a Compose file, or a template and commands, and print it.

    Every RUN happens in a VM that reaches only package registries, or else what --allow and --packages name.
    """
    if (base or run) and (dockerfile or context or not base):
        raise InvalidRequest("give either a Dockerfile, or --base with any number of --run")
    if offline and (allow or packages):
        raise InvalidRequest("--offline goes with neither --allow nor --packages")
    if check and name and not (context or base) and _is_context(name):
        context = Path(name)
    options |= {
        "secrets": dict(map(_secret, secrets or ())),
        "dockerfile": dockerfile,
        "context": context,
        "base": base,
        "run": run,
        "compose": compose,
        "env": variables(env),
    }
    options |= {"target": target, "cache": cache, "timeout": timeout}
    options["args"] = variables(args, flag="--build-arg")
    options["network"] = {} if offline else network({"allow": allow, "packages": packages})
    if check:
        return _check(options)
    if not name:
        raise InvalidRequest("give the NAME of the template to build")
    return _build(Client.build_template, options | {"name": name})


def _is_context(argument: str) -> bool:
    """Whether the only argument of a check is its context, and not a template's name."""
    is_name = re.fullmatch(TEMPLATE_NAME, argument)
    return not is_name or (Path(argument, "Dockerfile").is_file() and not Path("Dockerfile").exists())


def _secret(text: str) -> tuple[str, str]:
    if re.search(r"(^|,)(src|source|env|type)=", text) and "," in text:
        raise InvalidRequest(
            "--secret takes [ID=]NAME, where NAME is a secret that `sandfleet secret set` has stored"
        )
    mount, _, name = text.removeprefix("id=").rpartition("=")
    return mount or name, name


def _check(options: dict[str, Any]) -> int:
    json = options.pop("json")
    if options["compose"]:
        found: BuildCheck = client_for_new_work().check_compose(
            options["compose"], context=options["context"], env=options["env"]
        )
    else:
        found = check_build(**options)
    if json:
        print_json(found)
    else:
        for problem in found.refusals:
            notice(str(problem))
        for problem in found.missing_files:
            notice(f"before it is built: {problem}")
        if found.hosts:
            notice(f"ADD needs --allow for {', '.join(found.hosts)}")
        print("accepted" if found.accepted else f"refused: {len(found.refusals)} to mend")
    return 0 if found.accepted else FLEET_FAILED
