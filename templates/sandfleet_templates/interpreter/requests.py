"""The lines that a kernel reads from its standard input."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote

_WITH_JSON = frozenset({"python", "javascript", "typescript"})


@dataclass(frozen=True)
class CellRequest:
    mark: str
    count: int
    code: str
    cwd: str
    env: Mapping[str, str]  # the context's, of which a kernel applies what has changed
    cell_env: Mapping[str, str]


def cell_line(language: str, cell: CellRequest) -> bytes:
    """Languages that come without a parser for JSON get fields with commas between them."""
    if language in _WITH_JSON:
        return json.dumps(vars(cell)).encode() + b"\n"
    variables = (
        f"{kind}{name}={value}"
        for kind, values in (("e", cell.env), ("c", cell.cell_env))
        for name, value in values.items()
    )
    fields = (cell.mark, str(cell.count), cell.code, cell.cwd, *variables)
    return ",".join(quote(field, safe=" =/") for field in fields).replace("%", r"\x").encode() + b"\n"


def interrupt_line(language: str, mark: str) -> bytes:
    """It goes with SIGINT, which is all that the other languages get."""
    return json.dumps({"mark": mark, "interrupt": True}).encode() + b"\n" if language in _WITH_JSON else b""
