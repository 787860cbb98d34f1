"""Quotes, escapes and variables, as a Dockerfile has them outside RUN."""

import re
from collections.abc import Mapping

from ...errors import InvalidRequest

_NAME = re.compile(r"\w+", re.ASCII)
_MODIFIER = re.compile(r":?[-+?]")
_LONGEST = 1 << 17  # variables that double one another must not fill the memory
_DEEPEST = 32


def split(text: str, variables: Mapping[str, str], escape: str = "\\") -> list[str]:
    """The words between unquoted spaces. A variable's value is not split again."""
    reader, words = _WordReader(text, variables, escape), []
    while reader.skip_spaces():
        words.append(reader.until(" \t"))
    return words


def expand(text: str, variables: Mapping[str, str], escape: str = "\\") -> str:
    return _WordReader(text, variables, escape).until("")


def expand_document(text: str, variables: Mapping[str, str], escape: str = "\\") -> str:
    """Quotes mean nothing here."""
    return _WordReader(text, variables, escape).quoted("")


class _WordReader:
    def __init__(self, text: str, variables: Mapping[str, str], escape: str) -> None:
        self._text, self._variables, self._escape = text, variables, escape
        self._at = self._depth = self._added = 0

    def skip_spaces(self) -> bool:
        while self._next in (" ", "\t"):
            self._at += 1
        return bool(self._next)

    def until(self, ends: str) -> str:
        parts = []
        while self._next and self._next not in ends:
            char = self._take()
            if char == "'":
                if (end := self._text.find("'", self._at)) < 0:
                    raise InvalidRequest("a ' is not closed")
                char, self._at = self._text[self._at : end], end + 1
            elif char == '"':
                char = self.quoted('"')
            elif char == "$":
                char = self._variable()
            elif char == self._escape:
                char = self._take()
            parts.append(char)
        return "".join(parts)

    def quoted(self, end: str) -> str:
        parts = []
        while (char := self._take()) != end:
            if not char:
                raise InvalidRequest('a " is not closed')
            if char == "$":
                char = self._variable()
            elif char == self._escape and self._next and self._next in (end, "$", self._escape):
                char = self._take()
            parts.append(char)
        return "".join(parts)

    @property
    def _next(self) -> str:
        return self._text[self._at : self._at + 1]

    def _take(self) -> str:
        char, self._at = self._next, self._at + 1
        return char

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        self._at = match.end() if match else self._at
        return match[0] if match else ""

    def _variable(self) -> str:
        if self._next == "{":
            self._at += 1
            value = self._braced()
        else:
            value = self._variables.get(name, "") if (name := self._match(_NAME)) else "$"
        self._added += len(value)
        if self._added > _LONGEST:
            raise InvalidRequest(f"its variables come to more than {_LONGEST >> 10} KiB")
        return value

    def _braced(self) -> str:
        name, modifier = self._match(_NAME), self._match(_MODIFIER)
        self._depth += 1
        word = self.until("}") if modifier and self._depth < _DEEPEST else ""
        self._depth -= 1
        if not name or self._take() != "}":
            raise InvalidRequest(
                "a variable must be like ${NAME}, ${NAME:-WORD}, ${NAME:+WORD} or ${NAME:?WORD}"
            )
        value = self._variables.get(name)
        is_set = bool(value) if modifier.startswith(":") else value is not None
        if modifier.endswith("+"):
            return word if is_set else ""
        if modifier.endswith("?") and not is_set:
            raise InvalidRequest(f"{name}: {word or 'is not set'}")
        return value or "" if is_set else word
