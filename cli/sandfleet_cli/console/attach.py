"""Connect our standard input, and perhaps our terminal, to a process in a sandbox."""

import os
import select
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress

from sandfleet import Conflict, ExecResult, LogChunk, Process, SandfleetError

from .output import notice
from .terminal import STDIN, TerminalSize, raw_terminal

_READ_SIZE = 256 * 1024


def attach(
    process: Process, on_output: Callable[[LogChunk], object] | None, *, terminal: TerminalSize | None = None
) -> ExecResult:
    """Return when it has ended. If we are interrupted before that, it is killed."""
    with raw_terminal(process, terminal) if terminal else nullcontext():
        threading.Thread(target=_pass_input, args=(process,), daemon=True).start()
        return process.follow(on_output)


def _read_input() -> bytes:
    while True:
        try:
            return os.read(STDIN, _READ_SIZE)
        except BlockingIOError:  # another program has made it non-blocking
            select.select([STDIN], [], [])


def _pass_input(process: Process) -> None:
    try:
        while data := _read_input():
            process.write(data)
        process.close_input()
    except Conflict:
        pass  # it has ended without reading everything
    except (SandfleetError, OSError) as error:
        # It must neither wait for ever, nor take a broken input for a complete one.
        notice(f"cannot pass standard input on: {error}")
        with suppress(SandfleetError):
            process.kill(patience=0)
