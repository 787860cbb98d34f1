"""Read a JSON Lines file of jobs, one line at a time."""

import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from sandfleet import InvalidRequest
from sandfleet.models.local import textfile

from ..options.job_file import job_from_line

STDIN = Path("-")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    opened = cast(io.BufferedReader, sys.stdin.buffer) if path == STDIN else None
    lines = map(str.strip, textfile.read_lines(path, opened))
    return ((number, line) for number, line in enumerate(lines, 1) if line)


def parse_line(line: str, path: Path) -> dict[str, Any]:
    if not (line.startswith("{") and line.endswith("}")):
        raise InvalidRequest('each line must be one whole JSON object, such as {"command": "echo hi"}')
    return job_from_line(line, path)
