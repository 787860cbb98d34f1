"""Commands, terminals, files and ports of a sandbox."""

import dataclasses
import os
import re
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from sandfleet import ExecResult, InvalidRequest, ProcessStatus

from ...connect import client_for_new_work
from ...console.attach import attach
from ...console.follow import OutputPrinter, print_logs
from ...console.interrupts import stop_on_signals
from ...console.output import (
    FLEET_FAILED,
    TIMED_OUT,
    Columns,
    Json,
    notice,
    plain,
    print_json,
    print_listing,
    report,
)
from ...console.terminal import terminal_size
from ...options.common import option
from ...options.job import Command, Cwd, Env, EnvFiles, OutsideLinks, Script, Service, User, variables
from .life_cycle import Id, handle

commands = typer.Typer()

_BEST_SHELL = "command -v bash >/dev/null && exec bash; exec sh"
_IN_SANDBOX = re.compile(r"([a-z]+_[0-9a-f]+):(.*)", re.DOTALL)
_PORTS = re.compile(r"(?:(\d{1,5}):)?(\d{1,5})", re.ASCII)


def _exit_code(end: ExecResult, *, cut: bool) -> int:
    if end.reason and end.reason.encode() not in end.stderr:
        notice(end.reason)
    return TIMED_OUT if end.timed_out else end.exit_code or (FLEET_FAILED if cut else 0)


@commands.command("exec", epilog="Example: sandfleet sandbox exec $box --timeout 5m -- python3 -m unittest")
def exec_command(
    sandbox_id: Id,
    command: Command = None,
    script: Script = None,
    interactive: Annotated[bool, typer.Option("-i", "--interactive", help="Pass standard input on.")] = False,
    detach: Annotated[
        bool, typer.Option("-d", "--detach", help="Leave it running, and print its process id.")
    ] = False,
    env: Env = None,
    env_files: EnvFiles = None,
    cwd: Cwd = None,
    user: User = None,
    service: Service = None,
    timeout: Annotated[str | None, option("TIME", "Running time. Default: none.")] = None,
    json: Json = False,
) -> int:
    """Run a command in a sandbox like a local one.

    Exits with its exit code, 124 on a timeout, or 125 if the fleet failed or output was lost.
    Ctrl-C and SIGTERM kill it.
    """
    if not (what := command or script) or (command and script):
        raise InvalidRequest("give either a command or --shell, as in: sandfleet sandbox exec ID -- ls -l")
    if interactive and detach:
        raise InvalidRequest("give either -i or --detach, not both")
    box = handle(sandbox_id)
    options: dict[str, Any] = {"env": variables(env, env_files), "cwd": cwd, "user": user, "timeout": timeout}
    options["service"] = service
    if detach:
        process = box.spawn(what, **options)
        report(process.status(), process.id, json)
        return 0
    stop_on_signals()
    printer = OutputPrinter("none" if json else "both")
    if interactive:
        end = attach(box.spawn(what, interactive=True, followed=True, **options), printer.show)
    else:
        end = box.exec(what, on_output=printer.show, **options)
    if json:
        texts = {"stdout": end.stdout.decode(errors="replace"), "stderr": end.stderr.decode(errors="replace")}
        print_json({**dataclasses.asdict(end), **texts, "undelivered": end.undelivered})
        if end.truncated and not printer.cut:
            notice("the output is longer than --json holds; without that flag all of it is printed")
    return _exit_code(end, cut=end.truncated if json else printer.cut)


@commands.command(epilog="Example: sandfleet sandbox shell $box")
def shell(
    source: Annotated[str, typer.Argument(metavar="ID", help="A sandbox, a frozen job, or a snapshot.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", show_default=False)
    ] = None,
    env: Env = None,
    env_files: EnvFiles = None,
    cwd: Cwd = None,
    user: User = None,
    service: Service = None,
) -> int:
    """Open a terminal in a sandbox.

    Given a job that ended frozen, or a snapshot, it opens a copy of that machine and destroys it on exit.
    """
    stop_on_signals()
    with ExitStack() as stack:
        if source.startswith(("job_", "snap_")):
            box = stack.enter_context(client_for_new_work().sandbox(from_=source, on_waiting=notice))
            notice(f"sandbox {box.id} is a copy of {source}, and is destroyed when this shell ends")
        else:
            box = handle(source)
        size = terminal_size()
        own = {"TERM": os.environ.get("TERM", "xterm")} if size else {}
        process = box.spawn(
            command or _BEST_SHELL,
            env=own | variables(env, env_files),
            cwd=cwd,
            user=user,
            service=service,
            interactive=True,
            terminal=size,
            followed=True,
        )
        printer = OutputPrinter()
        end = attach(process, printer.show, terminal=size)
        return _exit_code(end, cut=printer.cut)


ProcessId = Annotated[str, typer.Argument(metavar="PROCESS", help="As `exec -d` or `ps` printed it.")]


@commands.command(epilog="Example: sandfleet sandbox ps $box")
def ps(sandbox_id: Id, json: Json = False) -> None:
    """List the commands that run in a sandbox, and those that ended last."""
    columns: Columns[ProcessStatus] = {
        "PROCESS": lambda p: p.id,
        "STATE": lambda p: "running" if p.running else "ended",
        "EXIT": lambda p: p.exit_code,
        "STARTED": lambda p: p.started_at,
        "COMMAND": lambda p: p.command[:60],
    }
    print_listing(handle(sandbox_id).processes(), json, columns)


@commands.command(epilog="Example: sandfleet sandbox logs -f $box $process")
def logs(
    sandbox_id: Id,
    process_id: ProcessId,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on until it ends.")] = False,
    json: Json = False,
) -> int:
    """Print the output of a command in a sandbox. Exits 125 if part of it is no longer kept."""
    chunks = handle(sandbox_id).process(process_id).logs(follow, notices=True)
    return print_logs(process_id, chunks, json)


@commands.command(epilog="Example: sandfleet sandbox kill $box $process")
def kill(sandbox_id: Id, process_id: ProcessId, json: Json = False) -> None:
    """Kill a command in a sandbox, with all that it started."""
    report(handle(sandbox_id).process(process_id).kill(), None, json)


@commands.command(epilog="Example: sandfleet sandbox cp src $box:/workspace/src")
def cp(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A local path, or ID:PATH.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="The other of the two.")],
    outside_links: OutsideLinks = False,
    service: Service = None,
    json: Json = False,
) -> None:
    """Copy a file or a folder into or out of a sandbox.

    A folder's content goes into TARGET. A file goes inside TARGET if that is a folder.
    """
    out_of, into = _IN_SANDBOX.fullmatch(source), _IN_SANDBOX.fullmatch(target)
    if into and not out_of:
        handle(into[1]).upload(source, into[2] or None, service=service)
    elif out_of and not into:
        box, path = handle(out_of[1]), out_of[2] or "."
        target = str(box.download(path, target, outside_links=outside_links, service=service))
    else:
        raise InvalidRequest("exactly one of SOURCE and TARGET must be in a sandbox, written ID:PATH")
    report({"source": source, "target": target}, None, json)


@commands.command(epilog="Example: sandfleet sandbox forward $box 8080:8000")
def forward(
    sandbox_id: Id,
    ports: Annotated[
        list[str],
        typer.Argument(metavar="[LOCAL:]PORT...", help="LOCAL defaults to PORT; 0 is any free port."),
    ],
    bind: Annotated[
        str, typer.Option(metavar="HOST", help="Whoever can reach this address needs no token.")
    ] = "127.0.0.1",
    service: Service = None,
    json: Json = False,
) -> None:
    """Forward local ports to a sandbox's, until Ctrl-C."""
    box, wanted = handle(sandbox_id), [_ports(text) for text in ports]
    if (status := box.status()).state in ("destroyed", "lost"):
        raise InvalidRequest(f"sandbox {box.id} is {status.state}: {status.reason}")
    stop_on_signals()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        open_port = partial(box.forward, host=bind, on_error=lambda e: notice(str(e)), service=service)
        opened = [(port, stack.enter_context(open_port(port, local))) for local, port in wanted]
        text = "\n".join(f"{plain(at.host)}:{at.port} -> {port}" for port, at in opened)
        report([{"host": at.host, "port": at.port, "guest_port": port} for port, at in opened], text, json)
        sys.stdout.flush()
        while True:
            time.sleep(3600)


def _ports(text: str) -> tuple[int, int]:
    if not (match := _PORTS.fullmatch(text)):
        raise InvalidRequest(f"{text!r:.70} is not like 8000 or 8080:8000")
    return int(match[1] or match[2]), int(match[2])


@commands.command(epilog="Example: sandfleet sandbox screenshot $box --out screen.png")
def screenshot(
    sandbox_id: Id,
    out: Annotated[str, typer.Option(metavar="FILE|-", help="Where the PNG goes.")] = "screenshot.png",
    json: Json = False,
) -> None:
    """Save the screen of a sandbox on the `desktop` template."""
    if out == "-" and json:
        raise InvalidRequest("--json needs a file for --out")
    picture = handle(sandbox_id).screenshot()
    if out == "-":
        sys.stdout.buffer.write(picture)
    else:
        Path(out).write_bytes(picture)
        report({"path": out, "size": len(picture)}, out, json)
