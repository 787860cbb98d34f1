"""Cells of code in a sandbox, and their contexts."""

import base64
import mimetypes
import sys
from pathlib import Path
from typing import Annotated, cast

import typer

from sandfleet import Cell, CellResult, CodeContext, InvalidRequest, LogChunk
from sandfleet.models.guest.code import Language

from ...console.follow import OutputPrinter
from ...console.interrupts import stop_on_signals
from ...console.output import (
    FLEET_FAILED,
    TIMED_OUT,
    Columns,
    Json,
    notice,
    print_json,
    print_listing,
    report,
)
from ...options.common import group, option
from ...options.job import Cwd, Env, EnvFiles, User, variables
from .life_cycle import Id, handle

commands = typer.Typer()
contexts = group(
    "context",
    "Manage the contexts in which `run-code` keeps its state.",
    "sandfleet sandbox context list $box",
)
commands.add_typer(contexts)

LanguageName = Annotated[
    str, typer.Option("--language", metavar="NAME", help="python, javascript, typescript, bash, r or java.")
]
ContextName = Annotated[str, typer.Argument(metavar="NAME", help="As `context list` prints it.")]


class _ResultPrinter:
    """Prints each result's text, and saves its other forms in `folder`."""

    def __init__(self, output: OutputPrinter, folder: Path | None, *, quiet: bool) -> None:
        self._output, self._folder, self._quiet = output, folder, quiet
        self.saved: list[str] = []
        self._count = 0
        if folder:
            folder.mkdir(parents=True, exist_ok=True)

    def show(self, result: CellResult) -> None:
        self._count += 1
        for media_type, content in result.items():
            data = content.encode() if isinstance(content, str) else content
            if media_type == "text/plain":
                self._output.show(LogChunk("stdout", data + b"\n", 1))
            elif self._folder:
                self._save(self._folder, mimetypes.guess_extension(media_type) or ".bin", data)
            elif isinstance(content, bytes) and not self._quiet:
                notice(f"the cell showed {media_type[:80]}, which --results DIR would save")

    def _save(self, folder: Path, suffix: str, data: bytes) -> None:
        """No file is replaced, so the cells of a session can share a folder."""
        while (path := folder / f"{self._count}{suffix}").exists():
            self._count += 1
        path.write_bytes(data)
        self.saved.append(str(path))
        if not self._quiet:
            notice(f"saved {path}")


def _document(cell: Cell) -> dict[str, object]:
    def as_text(content: str | bytes) -> str:
        return content if isinstance(content, str) else base64.b64encode(content).decode()

    results = [
        {"is_value": each.is_value, "data": {name: as_text(content) for name, content in each.items()}}
        for each in cell.results
    ]
    texts = {"stdout": cell.stdout.decode(errors="replace"), "stderr": cell.stderr.decode(errors="replace")}
    return {"text": cell.text, **vars(cell), **texts, "results": results}


def _read_code(code: str | None, file: str | None) -> str:
    if code is not None and file is None:
        return code
    if code is not None or file is None:
        raise InvalidRequest("give either the code or --file, as in: sandfleet sandbox run-code ID '6 * 7'")
    try:
        return (sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidRequest(f"{file} is not text in UTF-8") from None


@commands.command("run-code", epilog="Example: sandfleet sandbox run-code $box '6 * 7'")
def run_code(
    sandbox_id: Id,
    code: Annotated[str | None, typer.Argument(metavar="[CODE]", show_default=False)] = None,
    file: Annotated[str | None, option("FILE|-", "Read the code from there.")] = None,
    language: LanguageName = "python",
    context: Annotated[
        str | None, option("NAME", "It is made on first use. Default: the language's.")
    ] = None,
    env: Env = None,
    env_files: EnvFiles = None,
    timeout: Annotated[str | None, option("TIME", "Running time. Default: none.")] = None,
    results: Annotated[Path | None, option("DIR", "Save images, tables and other results there.")] = None,
    json: Json = False,
) -> int:
    """Run a cell of code that shares its variables with earlier ones, and print its output and value.

    Exits with 1 if it raised an error, 124 on a timeout, or 125 if the fleet failed or output was lost.
    Ctrl-C and SIGTERM interrupt it, and the variables stay.
    """
    source, box, output = (
        _read_code(code, file),
        handle(sandbox_id),
        OutputPrinter("none" if json else "both"),
    )
    shown = _ResultPrinter(output, results, quiet=json)
    stop_on_signals()
    cell = box.run_code(
        source,
        language=cast(Language, language),
        context=context,
        env=variables(env, env_files),
        timeout=timeout,
        on_output=output.show,
        on_result=shown.show,
    )
    if json:
        print_json({**_document(cell), "saved": shown.saved})
    else:
        if cell.error:
            output.show(LogChunk("stderr", cell.error.traceback.encode(), 1))
        if cell.reason and not (cell.error and cell.reason in cell.error.traceback):
            notice(cell.reason)
        for line in cell.denied:
            notice(f"the network denied {line}")
    if cell.truncated:
        notice("some of the cell's output or results may be missing")
    if cell.timed_out:
        notice("the cell ran past its timeout")
    return TIMED_OUT if cell.timed_out else 1 if cell.error else FLEET_FAILED if cell.truncated else 0


@contexts.command(epilog="Example: sandfleet sandbox context create $box report --cwd reports")
def create(
    sandbox_id: Id,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Default: a random one.")] = None,
    language: LanguageName = "python",
    cwd: Cwd = None,
    user: User = None,
    env: Env = None,
    env_files: EnvFiles = None,
    json: Json = False,
) -> None:
    """Make a context with a folder, variables and user of its own, and print its name."""
    made = handle(sandbox_id).create_context(
        name, language=cast(Language, language), cwd=cwd, env=variables(env, env_files), user=user
    )
    report(made, made.id, json)


@contexts.command("list", epilog="Example: sandfleet sandbox context list $box")
def list_contexts(sandbox_id: Id, json: Json = False) -> None:
    """List a sandbox's contexts."""
    columns: Columns[CodeContext] = {
        "CONTEXT": lambda each: each.id,
        "LANGUAGE": lambda each: each.language,
        "STATE": lambda each: each.state,
        "CELLS": lambda each: each.execution_count,
        "FOLDER": lambda each: each.cwd,
    }
    print_listing(handle(sandbox_id).contexts(), json, columns)


@contexts.command(epilog="Example: sandfleet sandbox context restart $box python")
def restart(sandbox_id: Id, name: ContextName, json: Json = False) -> None:
    """Discard a context's variables, and kill all that its cells started."""
    report(handle(sandbox_id).restart_context(name), None, json)


@contexts.command(epilog="Example: sandfleet sandbox context remove $box report")
def remove(sandbox_id: Id, name: ContextName, json: Json = False) -> None:
    """Remove a context, and kill all that its cells started."""
    handle(sandbox_id).remove_context(name)
    report({"removed": name}, None, json)
