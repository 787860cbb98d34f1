"""The commands that make a version of a template."""

import json as jsonlib
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from sandfleet import InvalidRequest
from sandfleet.jobs import Core
from sandfleet.models.local.textfile import read_text
from sandfleet.models.templates import BuildRequest
from sandfleet.transport.connections import run_sync

from ..connect import connect_to_submit
from ..console.follow import OutputPrinter, exit_code, follow, report_end
from ..console.output import Json, notice, print_json
from ..options.job import Allow, Packages, network, variables
from .template import Name, listed, route

commands = typer.Typer()


Start = Annotated[
    str | None, typer.Option(metavar="CMD", help="Runs before the snapshot that jobs start from.")
]
Ready = Annotated[str | None, typer.Option(metavar="CMD", help="Succeeds once what --start began is ready.")]
ReadyTimeout = Annotated[str | None, typer.Option(metavar="TIME", help="For both. Default: 5m.")]
OnRestore = Annotated[
    str | None, typer.Option(metavar="CMD", help="Runs in each new VM, to renew its keys and seeds.")
]
Systemd = Annotated[bool | None, typer.Option("--systemd/--no-systemd", help="Boot the image's systemd.")]
Cpus = Annotated[str | None, typer.Option(metavar="N", help="Of the build's VMs. Default: 1.")]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="Of the build's VMs. Default: 1G.")]
Disk = Annotated[str | None, typer.Option(metavar="SIZE", help="Of the build's VMs. Default: 8G.")]
Priority = Annotated[str | None, typer.Option(metavar="LEVEL", help="As for a job.")]


def _command(text: str | None) -> str | list[str] | None:
    """As in a Dockerfile, a JSON list needs no shell."""
    try:
        return list(jsonlib.loads(text)) if text and re.match(r'\s*\[\s*["\]]', text) else text
    except ValueError:
        return text


def _startup(
    start: str | None, ready: str | None, timeout: str | None, on_restore: str | None, systemd: bool | None
) -> dict[str, Any]:
    given = {"start": _command(start), "ready": _command(ready), "on_restore": _command(on_restore)}
    return given | {"ready_timeout": timeout, "systemd": systemd}


def _upload_image(core: Core, source: str, image: str | None = None) -> dict[str, str | None]:
    from sandfleet_templates.oci import packed

    with packed(source, image=image, progress=notice) as file:
        notice(f"Uploading {source.removeprefix('docker://')}")
        return {"source": run_sync(core.upload(source, file)), "image": image}


def _run(name: str, fields: dict[str, Any], uploads: Callable[[Core], dict[str, Any]], json: bool) -> int:
    path, core = route(name, "/builds"), connect_to_submit()
    BuildRequest.parse(fields)  # before minutes are spent on uploads

    def prepare() -> Callable[[], str]:
        body = {**fields, "recipe": fields["recipe"] | uploads(core)}
        return lambda: run_sync(core.post_once(path, body))

    status = follow(core, prepare, relay=OutputPrinter("stderr"))
    if isinstance(status, int):
        return status
    report_end(status)
    if json:
        print_json(status)
    elif status.built:
        print(status.built)
    return exit_code(status)


@commands.command("import", epilog="Example: sandfleet template import app registry.example.test/app:1.2")
def import_template(
    name: Name,
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A registry's reference, a `docker save` or OCI archive, an OCI layout, or a tar of a root.",
        ),
    ],
    image: Annotated[str | None, typer.Option(metavar="TAG", help="Which of the archive's images.")] = None,
    start: Start = None,
    ready: Ready = None,
    ready_timeout: ReadyTimeout = None,
    on_restore: OnRestore = None,
    systemd: Systemd = None,
    cpus: Cpus = None,
    memory: Memory = None,
    disk: Disk = None,
    priority: Priority = None,
    json: Json = False,
) -> int:
    """Make a version from a container image, and print it."""
    label = (
        "image:" + re.sub(r"[^\w.:/@-]", "_", Path(source).name if Path(source).exists() else source)[:500]
    )
    recipe = {"dockerfile": f"FROM {label}\n", **_startup(start, ready, ready_timeout, on_restore, systemd)}
    fields = {"recipe": recipe, "cpus": cpus, "memory": memory, "disk": disk, "priority": priority}
    return _run(name, fields, lambda core: {"images": {label: _upload_image(core, source, image)}}, json)


@commands.command(epilog="Example: sandfleet template build rich --base code --run 'pip install rich'")
def build(
    name: Name,
    context: Annotated[
        Path | None, typer.Argument(metavar="[CONTEXT]", help="For COPY. Default: the Dockerfile's folder.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("-f", "--file", metavar="FILE", help="Default: CONTEXT/Dockerfile.")
    ] = None,
    base: Annotated[str | None, typer.Option(metavar="TEMPLATE", help="In place of a Dockerfile.")] = None,
    run: Annotated[list[str] | None, typer.Option(metavar="CMD", help="With --base: a step.")] = None,
    args: Annotated[list[str] | None, typer.Option("--build-arg", metavar="K=V", help="For ARG.")] = None,
    target: Annotated[str | None, typer.Option(metavar="STAGE", help="Default: the last.")] = None,
    cache: Annotated[
        bool, typer.Option("--cache/--no-cache", help="Skip steps that have run before.")
    ] = True,
    allow: Allow = None,
    packages: Packages = None,
    offline: Annotated[bool, typer.Option("--offline", help="Give RUN not even package registries.")] = False,
    start: Start = None,
    ready: Ready = None,
    ready_timeout: ReadyTimeout = None,
    on_restore: OnRestore = None,
    systemd: Systemd = None,
    cpus: Cpus = None,
    memory: Memory = None,
    disk: Disk = None,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="For all steps. Default: 1h.")] = None,
    priority: Priority = None,
    json: Json = False,
) -> int:
    """Make a version from a Dockerfile or from a template and commands, and print it.

    Every RUN happens in a VM that reaches only package registries, or else what --allow and --packages name.
    """
    from sandfleet_templates.dockerfile import parse

    if (base or run) and (file or context or not base):
        raise InvalidRequest("give either a Dockerfile, or --base with any number of --run")
    if offline and (allow or packages):
        raise InvalidRequest("--offline goes with neither --allow nor --packages")
    file = None if base else file or (context or Path()) / "Dockerfile"
    steps = "".join(f"RUN {jsonlib.dumps(['/bin/sh', '-c', command])}\n" for command in run or ())
    text = read_text(file) if file else f"FROM {base}\n{steps}"
    recipe = {"dockerfile": text, "args": (given := variables(args or [])), "target": target}
    try:
        plan = parse(text, given, target)
    except InvalidRequest as error:
        raise InvalidRequest(f"{file}: {error}" if file else str(error)) from None
    fields = {
        "recipe": recipe | _startup(start, ready, ready_timeout, on_restore, systemd),
        "network": {} if offline else network({"allow": allow, "packages": packages}),
        "cache": cache,
        "cpus": cpus,
        "memory": memory,
        "disk": disk,
        "timeout": timeout,
        "priority": priority,
    }
    folder = (context or file.parent) if file and plan.reads_context else None
    return _run(name, fields, partial(_upload_sources, plan.outside if file else [], folder, file), json)


def _upload_sources(outside: list[str], folder: Path | None, file: Path | None, core: Core) -> dict[str, Any]:
    """A name in FROM is a template if there is one, and else an image in a registry."""
    from sandfleet_templates.dockerfile import pack_context

    uploads: dict[str, Any] = {}
    if folder:
        with tempfile.TemporaryDirectory(prefix="sandfleet-context-") as scratch:
            pack_context(folder, file, tar := Path(scratch) / "context.tar")
            uploads["context"] = {"source": run_sync(core.upload(f"the context {folder}", tar))}
    templates = {each.name for each in listed()}
    images = [name for name in outside if re.sub(r"@\d+$", "", name) not in templates]
    return uploads | {"images": {name: _upload_image(core, f"docker://{name}") for name in images}}
