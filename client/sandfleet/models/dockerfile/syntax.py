"""From a Dockerfile's text to its instructions, each with its flags and here-documents.

No parser on PyPI gives both here-documents and line numbers, so this one is our own.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import InvalidRequest, TooLarge

_DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=(.*)", re.IGNORECASE)
_WORD = re.compile(r"""(?:[^\s"'\\]|\\.?|"(?:[^"\\]|\\.)*"|'[^']*'|["'])+""")
_HERE = re.compile(r"""(?<!<)<<(-?)[ \t]{0,8}(["']?)([^\s<>"';|&()]+)\2|"(?:[^"\\]|\\.)*"|'[^']*'|\\.""")
_FLAG = re.compile(rf"--([\w-]+)(?:=({_WORD.pattern})?)?(?:\s+|\Z)")
_MOST_FLAGS = 16
_WITH_DOCUMENTS = ("RUN", "COPY", "ADD")
_WITH_FLAGS = ("FROM", *_WITH_DOCUMENTS)


class HereDocument(NamedTuple):
    marker: str  # as written, such as <<-"EOF"
    name: str
    text: str
    raw: str  # with its tabs and its last line, for a shell
    expands: bool


@dataclass(frozen=True)
class Instruction:
    line: int
    name: str
    flags: dict[str, str]
    text: str
    documents: tuple[HereDocument, ...]
    escape: str

    def __str__(self) -> str:
        flags = [f"--{name}={value}".removesuffix("=") for name, value in self.flags.items()]
        return " ".join([self.name, *flags, *self.text.split()])[:200]

    @property
    def array(self) -> list[str] | None:
        """Its arguments, where they are in the JSON form."""
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(self.text), list) and all(isinstance(x, str) for x in found):
                return found
        return None

    @contextmanager
    def located_errors(self) -> Iterator[None]:
        try:
            yield
        except (InvalidRequest, TooLarge) as error:
            raise type(error)(f"line {self.line}, {self.name}: {error}") from None


def instructions(text: str) -> Iterator[Instruction]:
    rows, escape = re.split(r"\r?\n", text.removeprefix("\ufeff")), "\\"
    for row in rows:
        if not (directive := _DIRECTIVE.fullmatch(row)):
            break
        escape = directive[2].strip() if directive[1].lower() == "escape" else escape
    if escape not in ("\\", "`"):
        raise InvalidRequest("line 1: the escape directive takes \\ or `")
    lines, endings = enumerate(rows, 1), {row.lstrip("\t") for row in rows}
    content = ((number, row) for number, row in lines if row.strip() and not row.lstrip().startswith("#"))
    for number, row in content:
        whole = ""
        while row.rstrip(" \t").endswith(escape):
            whole += row.rstrip(" \t")[:-1]
            row = next(content, (0, ""))[1]
        name, rest = [*(whole + row).split(None, 1), "", ""][:2]
        name, rest, flags = name.upper(), rest.strip(), {}
        for _ in range(_MOST_FLAGS if name in _WITH_FLAGS else 0):
            if not (flag := _FLAG.match(rest)):
                break
            flags[flag[1]], rest = flag[2] or "", rest[flag.end() :]
        markers = _HERE.finditer(rest) if name in _WITH_DOCUMENTS and not rest.startswith('["') else ()
        documents = [_document(each, lines, number) for each in markers if _opens_one(each, endings)]
        yield Instruction(number, name, flags, rest, tuple(documents), escape)


def _opens_one(marker: re.Match[str], endings: set[str]) -> bool:
    """Unless it is a word of its own, it may be a shift, as in $((1 << n)): then some line must end it."""
    before, after = (
        marker.string[marker.start() - 1 : marker.start()],
        marker.string[marker.end() : marker.end() + 1],
    )
    alone = len(marker[0].split()) == 1 and not (before + after).strip()
    return bool(marker[3]) and (alone or marker[3] in endings)


def _document(marker: re.Match[str], lines: Iterator[tuple[int, str]], start: int) -> HereDocument:
    dash, quote, name = marker.groups()
    raw, text = list[str](), list[str]()
    for _, row in lines:
        raw.append(row + "\n")
        if (row := row.lstrip("\t") if dash else row) == name:
            return HereDocument(marker[0], name, "".join(text), "".join(raw), not quote)
        text.append(row + "\n")
    raise InvalidRequest(
        f"line {start}: the here-document has no line {name!r:.70}, without spaces, to end it"
    )
