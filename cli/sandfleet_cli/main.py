"""The `sandfleet` command. Only the module of the invoked command loads, since each costs start-up time."""

import functools
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from sandfleet import SandfleetError, __version__
from sandfleet.models.local.embedded import needs_linux

from .console.interrupts import unwrapped_interrupt
from .console.output import CANCELLED, FLEET_FAILED, notice
from .options.repeats import refuse_repeats

# Each module of commands, with what its Typer `commands` holds, in the order of the help.
_MODULES = {
    "commands.run": ["run", "submit"],
    "commands.jobs": ["jobs", "show", "wait", "logs", "cancel", "artifacts", "remove", "prune"],
    "commands.artifact_url": ["artifact-url"],
    "commands.batch": ["batch", "batches"],
    "commands.sandbox.life_cycle": ["sandbox"],
    "commands.snapshot": ["snapshot"],
    "commands.volume": ["volume"],
    "commands.template": ["template"],
    "commands.e2b": ["e2b"],
    "commands.admin.secret": ["secret"],
    "host.key": ["key"],
    "commands.admin.governance": ["spec", "approve", "reject", "audit"],
    "commands.admin.usage": ["usage"],
    "host.dashboard": ["dashboard"],
    "host.up_down": ["up", "down", "status"],
    "host.setup": ["setup", "doctor"],
    "host.backup": ["backup", "restore", "verify"],
    "host.services": ["server", "worker"],
    "commands.admin.workers": ["workers", "drain"],
    "commands.admin.tenant": ["tenant"],
    "commands.admin.token": ["token"],
}
# The groups that a second module adds commands to.
_CONTINUED = {
    "commands.sandbox.life_cycle": "commands.sandbox.traffic",
    "commands.sandbox.traffic": "commands.sandbox.previews",
    "commands.sandbox.previews": "commands.sandbox.files",
    "commands.sandbox.files": "commands.sandbox.code",
    "commands.template": "commands.template_build",
    "commands.admin.token": "host.bootstrap",
}
_READER_GONE = 141  # as after SIGPIPE
# These run a fleet, or a part of one, on this host.
_ON_LINUX_ONLY = {"up", "down", "setup", "doctor", "server", "worker", "backup", "restore", "verify"}


def _declared(module: str) -> typer.Typer:
    commands: typer.Typer = importlib.import_module(f"{__package__}.{module}").commands
    if module in _CONTINUED:
        commands.add_typer(_declared(_CONTINUED[module]))
    return commands


@functools.cache
def _load(module: str) -> Mapping[str, Any]:
    holder = typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False)
    gc.disable()  # imports make many objects and little garbage, so collections would only cost time
    try:
        holder.add_typer(_declared(module))
        refuse_repeats(holder)
        return typer.main.get_group(holder).commands
    finally:
        gc.enable()


class _Commands(Mapping[str, Any]):
    def __init__(self) -> None:
        self._modules = {name: module for module, names in _MODULES.items() for name in names}

    def __getitem__(self, name: str) -> Any:
        return _load(self._modules[name])[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


class _Ended(Exception):
    """Carries a command's exit code past Typer, which exits by itself only after help or a usage error."""


class _Root(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        settings["commands"] = _Commands()
        super().__init__(**settings)

    def invoke(self, ctx: Any) -> NoReturn:
        """Typer would turn a closed pipe into 1, an exit code that belongs to jobs."""
        try:
            with unwrapped_interrupt():
                code = super().invoke(ctx)
            sys.stdout.flush()
        except (KeyboardInterrupt, typer.Abort):
            code = CANCELLED
        except BrokenPipeError:
            _discard_output()
            code = _READER_GONE
        raise _Ended(code)


app = typer.Typer(
    cls=_Root,
    help="Run untrusted code in microVMs, through a queue.",
    epilog="Example: sandfleet run -- python3 -c 'print(6 * 7)'",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _version(asked: bool) -> None:
    if asked:
        print(f"sandfleet {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    if sys.platform != "linux" and context.invoked_subcommand in _ON_LINUX_ONLY:
        raise needs_linux(f"`sandfleet {context.invoked_subcommand}`")


def invoke(arguments: list[str]) -> int:
    """Run a command line, and return its exit code."""
    try:
        typer.main.get_command(app).main(arguments, "sandfleet")
    except _Ended as end:
        return int(end.args[0] or 0)
    except SystemExit as end:
        return {0: 0, CANCELLED: CANCELLED}.get(int(end.code or 0), FLEET_FAILED)
    except SandfleetError as error:
        notice(str(error))
    except OSError as error:
        notice(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        except OSError:
            _discard_output()
    return FLEET_FAILED


def _discard_output() -> None:
    """Python would try the failed write again as it exits, and replace our exit code with its own."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _guarded_output() -> AbstractContextManager[None]:
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return nullcontext()
    from .console.workflow_commands import guarded_streams

    return guarded_streams()


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if (stream := getattr(sys, name)) is None:  # closed by the caller, as with `>&-`
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        elif isinstance(stream.buffer, io.RawIOBase):
            # With PYTHONUNBUFFERED, a write may take only a part, as on a disk that fills, and not fail.
            whole = open(stream.fileno(), mode, 1, stream.encoding, stream.errors, closefd=False)  # noqa: SIM115
            setattr(sys, name, whole)
            setattr(sys, f"__{name}__", whole)  # or it would close when the guard for GitHub wraps it


def main() -> None:
    _prepare_streams()
    transfers = logging.getLogger("sandfleet.transfer")
    transfers.addHandler(_Notices())
    transfers.propagate = False
    # httpx loads its own command line, with rich, click and pygments, unless that import fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    os.environ.setdefault(
        "PYDANTIC_DISABLE_PLUGINS", "1"
    )  # or it reads the metadata of all that is installed
    with _guarded_output():
        code = invoke(sys.argv[1:])
    gc.freeze()  # so that the collector does not visit every object at exit
    sys.exit(code)
