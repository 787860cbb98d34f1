"""CSV in which users' text stays text when a spreadsheet opens it."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence

from .output import plain

# Text that begins with a letter, and that a spreadsheet still takes for a truth value or a date.
_CONVERTED = re.compile(
    r"(true|false)\s*|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\W\d]*\d[\W\d]*", re.IGNORECASE
)


def text_cell(text: str) -> str:
    """With an apostrophe in front, unless it is plainly a word. Removing one gives the text back."""
    return text if text[:1].isalpha() and not _CONVERTED.fullmatch(text) else f"'{text}"


def print_csv(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Pass users' text through `text_cell` first. On a terminal, control characters are escaped."""
    if sys.stdout.isatty():
        rows = ([plain(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(sys.stdout, lineterminator="\n").writerow(head)
    # All text is quoted, since spreadsheets may also split at a semicolon, a tab or a space.
    csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
