"""Read a JSON Lines file of jobs, one line at a time."""

import codecs
import io
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

from sandfleet.errors import InvalidRequest
from sandfleet.models.local.textfile import encoding_of

from ..options.job_file import job_from_line

STDIN = Path("-")
_LONGEST = 64 * 1024 * 1024
# No text decodes to a lone surrogate, so one marks the place of bytes that are not text.
_UNDECODABLE = "\udcff"
codecs.register_error("sandfleet.mark", lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))
_FOREIGN = re.compile("[\0\udcff]")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as file:
            encoding = encoding_of(cast(io.BufferedReader, file).peek(4)[:4])
            text = io.TextIOWrapper(file, encoding, "sandfleet.mark")
            for number, line in enumerate(iter(lambda: text.readline(_LONGEST + 1), ""), 1):
                if len(line) > _LONGEST:
                    raise InvalidRequest(f"{path}, line {number}: is longer than {_LONGEST >> 20} MiB")
                if _FOREIGN.search(line):
                    raise InvalidRequest(f"{path}, line {number}: not UTF-8 or UTF-16 text; save it as UTF-8")
                # Files that were joined have a byte-order mark at each seam.
                if line := line.lstrip("\ufeff").strip():
                    yield number, line
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None


def parse_line(line: str, path: Path) -> dict[str, Any]:
    if not (line.startswith("{") and line.endswith("}")):
        raise InvalidRequest('each line must be one whole JSON object, such as {"command": "echo hi"}')
    return job_from_line(line, path)
