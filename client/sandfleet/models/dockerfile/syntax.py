"""From a Dockerfile's text to its instructions, each with its flags and here-documents.

No parser on PyPI gives both here-documents and line numbers, so this one is our own.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import InvalidRequest, TooLarge
from ..local.textfile import invisible_cause
from ..spec.validation import suggest
from .words import MalformedText

_FILE_FLAGS = ("chown", "chmod", "link", "exclude")
FLAGS: dict[str, tuple[str, ...]] = {
    "FROM": ("platform",),
    "RUN": ("mount", "network", "security", "device"),
    "COPY": (*_FILE_FLAGS, "from", "parents"),
    "ADD": (*_FILE_FLAGS, "checksum", "keep-git-dir", "unpack"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
    **dict.fromkeys(("ARG", "ENV", "LABEL", "WORKDIR", "USER", "SHELL", "CMD", "ENTRYPOINT"), ()),
    **dict.fromkeys(("EXPOSE", "VOLUME", "STOPSIGNAL", "MAINTAINER", "ONBUILD"), ()),
}
"""Every instruction, with its flags."""

_SWITCHES = ("link", "parents", "keep-git-dir", "unpack")
_REPEATABLE = ("mount", "device", "exclude")
_WITH_DOCUMENTS = ("RUN", "COPY", "ADD")
_WITH_LISTS = (*_WITH_DOCUMENTS, "CMD", "ENTRYPOINT", "SHELL", "VOLUME")
_MOST_FLAGS = 256

_SPACES = re.compile(r"[\t\v\f\r ]+")
_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=(.+)", re.IGNORECASE)
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'[^']*+'"""
_HERE = re.compile(rf"""(?<!<)<<(-?)[ \t]{{0,8}}((?:[^\s<>"';|&()\\]|\\.|{_QUOTED})++)|{_QUOTED}|\\.""")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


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
    flags: tuple[tuple[str, str | None], ...]  # None where there is no `=`
    text: str
    documents: tuple[HereDocument, ...]
    escape: str
    origin: str = ""  # the base whose ONBUILD it comes from; `line` is then that of the FROM

    def __str__(self) -> str:
        flags = [f"--{name}" if value is None else f"--{name}={value}" for name, value in self.flags]
        return " ".join([*["ONBUILD"] * bool(self.origin), self.name, *flags, *self.text.split()])[:200]

    @property
    def label(self) -> str:
        return f"ONBUILD {self.name:.40} of {self.origin:.100}" if self.origin else self.name[:40]

    @property
    def array(self) -> list[str] | None:
        """Its arguments, where they are in the JSON form."""
        return json_list(self.text) if self.name in _WITH_LISTS else None

    @property
    def with_documents(self) -> str:
        return "\n".join([self.text, *(each.raw for each in self.documents)])

    def values(self, flag: str) -> list[str]:
        return [value or "" for name, value in self.flags if name == flag]

    def value(self, flag: str) -> str:
        return "".join(self.values(flag)[:1])

    def switch(self, flag: str) -> bool | None:
        """None if it is not given."""
        return next((value.lower() != "false" for value in self.values(flag)), None)

    @contextmanager
    def located_errors(self) -> Iterator[None]:
        try:
            yield
        except (InvalidRequest, TooLarge) as error:
            kind = TooLarge if isinstance(error, TooLarge) else InvalidRequest
            raise kind(f"line {self.line}, {self.label}: {error}") from None


class UnreadableDockerfile(InvalidRequest):
    """Nothing can be said of the lines after this one."""

    def __init__(self, line: int, name: str, cause: str) -> None:
        super().__init__(cause)
        self.line, self.name = line, name


def json_list(text: str) -> list[str] | None:
    try:
        found = json.loads(text) if text.startswith("[") else None
    except (ValueError, RecursionError):
        return None
    if found and not all(isinstance(each, str) for each in found):
        raise MalformedText("a JSON list may hold only strings")
    if _NOT_TEXT.search("".join(found or ())):
        raise MalformedText("it has a NUL character, or half of a surrogate pair")
    return found


def instructions(text: str) -> Iterator[Instruction]:
    rows = _rows(text.removeprefix("\ufeff"))
    escape = _escape(rows)
    lines, endings = enumerate(rows, 1), {row.rstrip("\r").lstrip("\t") for row in rows}
    content = ((number, row) for number, row in lines if row.strip() and not row.lstrip().startswith("#"))
    for number, row in content:
        parts = []
        while (end := row.rstrip("\r").rstrip(" \t")).endswith(escape) and not end.endswith(escape * 2):
            parts.append(end[:-1])
            row = next(content, (0, ""))[1]
        if not (whole := "".join([*parts, row]).strip()):
            continue
        name, flags, rest = _split(whole, escape)
        inner, _, arguments = _split(rest, escape) if name == "ONBUILD" else (name, flags, rest)
        markers = _HERE.finditer(arguments) if inner in _WITH_DOCUMENTS and arguments[:2] != '["' else ()
        documents = [_document(each, lines, number, name) for each in markers if _opens_one(each, endings)]
        yield Instruction(number, name, flags, rest, tuple(documents), escape)


def _rows(text: str) -> list[str]:
    """A here-document keeps its carriage returns, unless they are the way that the whole file ends lines."""
    if "\n" not in text:
        return text.split("\r")
    return text.split("\r\n" if text.count("\n") == text.count("\r\n") else "\n")


def _escape(rows: list[str]) -> str:
    found: dict[str, str] = {}
    for number, row in enumerate(rows, 1):
        if not (directive := _DIRECTIVE.fullmatch(row)):
            break
        if (name := directive[1].lower()) in found:
            raise UnreadableDockerfile(number, name, "this directive may be given only once")
        found[name] = directive[2].strip()
        if found.get("escape", "\\") not in ("\\", "`"):
            raise UnreadableDockerfile(number, name, "the escape directive takes \\ or `")
    return found.get("escape", "\\")


def _split(line: str, escape: str) -> tuple[str, tuple[tuple[str, str | None], ...], str]:
    """The name, the flags, and the rest."""
    name, rest = [*_SPACES.split(line, 1), ""][:2]
    flags: list[tuple[str, str | None]] = []
    at = 0
    while FLAGS.get(name.upper()) and rest.startswith("--", at):
        word, at = _flag(rest, at + 2, escape)
        if not word:
            break
        flag, equals, value = word.partition("=")
        flags.append((flag, value if equals else None))
    return name.upper(), tuple(flags), rest[at:].strip()


def _flag(text: str, at: int, escape: str) -> tuple[str, int]:
    """The word at `at` without its quotes and escapes, and where the next begins."""
    chars, quote = [], ""
    while at < len(text) and (quote or not text[at].isspace()):
        char, at = text[at], at + 1
        if char == quote or (not quote and char in "\"'"):
            quote = "" if quote else char
        elif char == escape:
            chars.append(text[at : at + 1])
            at += 1
        else:
            chars.append(char)
    spaces = _SPACES.match(text, at)
    return "".join(chars), spaces.end() if spaces else at


def _unquoted(word: str) -> str:
    return re.sub(r""""([^"]*)"|'([^']*)'|\\(.)""", r"\1\2\3", word)


def _opens_one(marker: re.Match[str], endings: set[str]) -> bool:
    """Unless it is a word of its own, it may be a shift, as in $((1 << n)): then some line must end it."""
    before = marker.string[marker.start() - 1 : marker.start()]
    after = marker.string[marker.end() : marker.end() + 1]
    alone = len(marker[0].split()) == 1 and not (before + after).strip()
    return bool(marker[2]) and (alone or _unquoted(marker[2]) in endings)


def _document(
    marker: re.Match[str], lines: Iterator[tuple[int, str]], start: int, owner: str
) -> HereDocument:
    dash, word = marker.groups()
    name, raw, text = _unquoted(word), list[str](), list[str]()
    for _, row in lines:
        if (shown := row.lstrip("\t") if dash else row).rstrip("\r") == name:
            expands = not re.search("[\"']", word)
            return HereDocument(marker[0], name, "".join(text), "".join([*raw, name]), expands)
        raw.append(row + "\n")
        text.append(shown + "\n")
    cause = f"the here-document has no line {name!r:.70}, without spaces, to end it"
    raise UnreadableDockerfile(start, owner, cause)


def syntax_problems(step: Instruction) -> Iterator[str]:
    """What is wrong with it, even in a stage that is not built."""
    if step.name not in FLAGS:
        hint = invisible_cause(step.name) or f"; {suggest(step.name, map(str.lower, FLAGS))}"
        yield f"there is no such instruction{hint}"
        return
    seen = set()
    for name, value in step.flags[:_MOST_FLAGS]:
        if name not in FLAGS[step.name]:
            yield f"there is no flag --{name:.70}; it has --{', --'.join(FLAGS[step.name])}"
        elif name in seen and name not in _REPEATABLE:
            yield f"--{name} is given twice"
        elif name in _SWITCHES and value is not None and value.lower() not in ("true", "false"):
            yield f"--{name} takes true or false"
        elif name not in _SWITCHES and value is None:
            yield f"--{name} takes a value, as in --{name}=VALUE"
        seen.add(name)
    if len(step.flags) > _MOST_FLAGS:
        yield f"an instruction may have {_MOST_FLAGS} flags"
    if not step.text and step.name not in ("CMD", "ENTRYPOINT"):
        yield "it has no arguments"
    if _NOT_TEXT.search(step.with_documents + "".join(value or "" for _, value in step.flags)):
        yield "it has a NUL character, or half of a surrogate pair"


def trigger(expression: str) -> Instruction:
    """The instruction that an ONBUILD has recorded."""
    found = list(instructions(expression + "\n"))
    if len(found) != 1 or found[0].name in ("ONBUILD", "FROM", "MAINTAINER"):
        raise MalformedText("ONBUILD takes one instruction other than ONBUILD, FROM and MAINTAINER")
    if problem := next(syntax_problems(found[0]), None):
        raise MalformedText(f"{found[0].name:.40}: {problem}")
    return found[0]
