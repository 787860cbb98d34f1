"""The `sandfleet` command. Server libraries load only inside the commands that need them."""

import errno
import os
import signal
import sys
from typing import Annotated

import typer

from sandfleet import SandfleetError, __version__

from .commands import (
    access,
    embedded,
    governance,
    host,
    jobs,
    run,
    sandbox,
    sandbox_traffic,
    secret,
    services,
    snapshot,
    template,
    template_build,
)
from .output import CANCELLED, FLEET_FAILED, notice

app = typer.Typer(
    help="Run untrusted code in microVMs, through a queue.",
    epilog="Example: sandfleet run -- python3 -c 'print(6 * 7)'",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
sandbox.commands.add_typer(sandbox_traffic.commands)
template.commands.add_typer(template_build.commands)
for part in (run, jobs, sandbox, snapshot, template, secret, governance, embedded, host, services, access):
    app.add_typer(part.commands)


def _version(asked: bool) -> None:
    if asked:
        print(f"sandfleet {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    pass


def invoke(arguments: list[str]) -> int:
    """Not through `app()`, which would turn a closed pipe into 1, an exit code that belongs to jobs."""
    command = typer.main.get_command(app)
    try:
        with command.make_context("sandfleet", arguments) as context:
            code = command.invoke(context)
        sys.stdout.flush()
        return int(code or 0)
    except SandfleetError as error:
        notice(str(error))
    except typer.Exit as end:
        return end.exit_code
    except (KeyboardInterrupt, typer.Abort):
        return CANCELLED
    except BrokenPipeError:
        _discard_output()
        return 128 + signal.SIGPIPE
    except OSError as error:
        notice(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
        if error.errno == errno.ENOSPC:
            _discard_output()
    except typer.TyperException as error:
        error.show()  # type: ignore[attr-defined]  # a usage error, whose class typer keeps private
    return FLEET_FAILED


def _discard_output() -> None:
    """Python would try the failed write again as it exits, and replace our exit code with its own."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the caller, as with `>&-`
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    sys.exit(invoke(sys.argv[1:]))
