"""The `sandfleet` command. Server libraries load only inside the commands that need them."""

import os
import signal
import sys
from typing import Annotated

import typer

from sandfleet import SandfleetError, __version__

from .commands import access, embedded, host, jobs, run, services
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
for part in (run, jobs, embedded, host, services, access):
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


def _invoke() -> int:
    try:
        code = app(prog_name="sandfleet", standalone_mode=False)
        sys.stdout.flush()
        return int(code or 0)
    except SandfleetError as error:
        notice(str(error))
    except typer.Abort:
        return CANCELLED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit would flush again
        return 128 + signal.SIGPIPE
    except OSError as error:
        notice(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except typer.TyperException as error:
        error.show()  # type: ignore[attr-defined]  # a usage error, whose class typer keeps private
    return FLEET_FAILED


def main() -> None:
    sys.exit(_invoke())
