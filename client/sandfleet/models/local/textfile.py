"""Read text as editors on any system save it: in UTF-8 or UTF-16, with or without a byte-order mark."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from ...errors import InvalidRequest

_LIMIT = 64 * 1024 * 1024
# Undecodable bytes become a NUL, which no text has, so that the error can name their line.
codecs.register_error("sandfleet-nul", lambda error: ("\0", getattr(error, "end", 0)))


def read_text(path: Path, *, keep_line_endings: bool = False) -> str:
    """Unless they are kept, all line endings become newlines."""
    return join_lines(read_lines(path, keep_line_endings=keep_line_endings), path)


def join_lines(lines: Iterable[str], path: Path) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        if text.tell() > _LIMIT:
            raise InvalidRequest(f"{path} is larger than {_LIMIT >> 20} MiB")
    return text.getvalue()


def read_lines(
    path: Path, opened: io.BufferedReader | None = None, *, keep_line_endings: bool = False
) -> Iterator[str]:
    """One line at a time, from `opened` if it is given."""
    try:
        with opened or path.open("rb") as file:
            newline = "" if keep_line_endings else None
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "sandfleet-nul", newline)
            for number, line in enumerate(iter(partial(text.readline, _LIMIT + 1), ""), 1):
                if len(line) > _LIMIT:
                    raise InvalidRequest(f"{path}, line {number}: is longer than {_LIMIT >> 20} MiB")
                if "\0" in line:  # also when PowerShell's >> adds UTF-16 to a file in UTF-8
                    raise not_text(f"{path}, line {number}")
                yield line.lstrip("\ufeff")  # files that were joined have a byte-order mark at each seam
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None


def not_text(where: str) -> InvalidRequest:
    return InvalidRequest(f"{where}: not UTF-8 or UTF-16 text; save it as UTF-8")


def invisible_cause(text: str) -> str:
    """The end of a message about a syntax error, if the text seems to be pasted from a page."""
    if "\N{NO-BREAK SPACE}" in text:
        return "; the file has no-break spaces, which do not count as spaces"
    return "; the file has curly quotes, which do not count as quotes" if "\u201c" in text else ""
