"""What the commands print. Text from jobs is shown as text: it cannot drive the terminal."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

if TYPE_CHECKING:
    from pydantic import BaseModel

T = TypeVar("T")
Columns = Mapping[str, Callable[[T], object]]  # each heading, with what an entry shows beneath it

TIMED_OUT, FLEET_FAILED, CANCELLED = 124, 125, 130

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else.")]


def plain(value: object) -> str:
    text = "-" if value is None else local_time(value) if isinstance(value, datetime) else str(value)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def local_time(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def notice(message: str) -> None:
    with suppress(OSError):
        print(f"sandfleet: {plain(message)}", file=sys.stderr, flush=True)


def newest(listing: Callable[..., Iterable[T]], limit: int, **filters: object) -> list[T]:
    """The first `limit` entries of a listing, which takes a limit itself. Says so if there are more."""
    found = list(listing(limit=limit + 1, **filters))
    if len(found) > limit:
        notice(f"these are only the newest {limit:,}; a higher --limit lists more")
    return found[:limit]


def print_json(document: object) -> None:
    def encode(value: "BaseModel") -> object:
        return value.model_dump(mode="json")

    print(json.dumps(document, default=encode, indent=2))


def report(document: object, text: str | None, json: bool) -> None:
    """Print the document with --json, and else the text, if there is one."""
    if json:
        print_json(document)
    elif text is not None:
        print(text)


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [[plain(cell) for cell in row] for row in ([head] if head else []) + list(rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_listing(found: Sequence[T], json: bool, columns: Columns[T]) -> None:
    rows = ([cell(each) for cell in columns.values()] for each in found)
    return print_json(found) if json else print_table(list(columns), rows)


def print_fields(document: object, json: bool, fields: Mapping[str, object]) -> None:
    rows = [(name, value) for name, value in fields.items() if value not in (None, "")]
    return print_json(document) if json else print_table([], rows)
