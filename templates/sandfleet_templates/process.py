"""Runs the programs of a build so that none of them outlives its caller."""

import errno
import os
import selectors
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from sandfleet.errors import HostError
from sandfleet_templates import system

Command = Sequence[str | Path]

_REAPER = Path(__file__).with_name("reaper.py")
_SILENCE_SECONDS = 1800
_KEPT_LINES = 200


class ProgramFailed(HostError):
    """A program of a build exited with an error. `output` holds its last lines."""

    def __init__(self, name: str, code: int, output: Sequence[str]) -> None:
        said = [line for line in output if line.startswith("E: ")][:3] or output[-3:]
        super().__init__(f"{name} failed with exit code {code}: {' / '.join(said) or 'it printed nothing'}")
        self.output = output


@contextmanager
def supervised(
    argv: Command, *, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a program, with both outputs on `stdout`. It ends with the block, or with this process."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", _REAPER, *argv],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PATH": system.search_path(), "LC_ALL": "C.UTF-8", **(env or {})},
        cwd=cwd,
        start_new_session=True,  # Ctrl-C must not kill the reaper before the program
        umask=0o022,
    ) as process:
        try:
            yield process
        finally:
            process.communicate()  # closes the reaper's input, and waits for the program's end


def run(
    argv: Command,
    *,
    name: str | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], None] = lambda line: None,
) -> list[str]:
    """Run a program to its end, and return the last lines of its output. Errors call it `name`."""
    name = name or Path(argv[0]).name
    output: deque[str] = deque(maxlen=_KEPT_LINES)
    with supervised(argv, env=env, cwd=cwd) as process:
        for line in _lines(process, name):
            output.append(line)
            on_line(line)
        code = process.wait()
    if code:
        raise_if_disk_full(output)
        raise ProgramFailed(name, code, list(output))
    return list(output)


def raise_if_disk_full(output: Sequence[str]) -> None:
    """Turn a program's message about a full disk into the error that Python's own writes raise."""
    signs = ("No space left on device", "Disk quota exceeded", "enough free space", "short write")
    if any(sign in line for line in output for sign in signs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _lines(process: subprocess.Popen[bytes], name: str) -> Iterator[str]:
    assert process.stdout
    pending = b""
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while selector.select(_SILENCE_SECONDS):
            chunk = os.read(process.stdout.fileno(), 65536)
            *lines, pending = (pending + (chunk or b"\n")).replace(b"\r", b"\n").split(b"\n")
            yield from (line.decode(errors="replace") for line in lines if line.strip())
            if not chunk:
                return
    raise HostError(
        f"{name} printed nothing for {_SILENCE_SECONDS // 60} minutes and was stopped. Try again."
    )
