"""Quotes, escapes and variables, as a Dockerfile has them outside the commands that a shell reads."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ...errors import InvalidRequest

Lookup = Callable[[str], str | None]
"""Gives a variable's value, or None if it is not set."""

_NAME = re.compile(r"\d+|[@*#?$!-]|\w+")
_MODIFIER = re.compile(r":?[-+?]|##?|%%?|//?")
_PLAIN = re.compile(r"""[^$"'\\`}/]+""")
_RAW = {
    escape: re.compile(
        rf"""(?:\$\{{[^{{}}"']*+\}}|[^\s"'\{escape}]|\{escape}.?|"(?:[^"\{escape}]|\{escape}.?)*+"?|'[^']*+'?)++"""
    )
    for escape in "\\`"
}
_FORMS = "${NAME}, ${NAME:-WORD}, ${NAME:+WORD}, ${NAME:?WORD}, ${NAME#PATTERN} or ${NAME/PATTERN/WORD}"
_LONGEST = 1 << 17
_MOST_WORK = 16 << 20
_DEEPEST = 32
PATTERN_COST = 2048  # compiling one takes about as long as expanding so many characters


class MalformedText(InvalidRequest):
    """It is wrong whatever the variables hold."""


class ExpansionBudget:
    """For one Dockerfile, whose variables may double one another, and whose patterns take time."""

    def __init__(self) -> None:
        self._spent = 0

    def spend(self, characters: int) -> None:
        self._spent += characters
        if self._spent > _MOST_WORK:
            raise MalformedText(
                f"the Dockerfile's variables and patterns come to more than {_MOST_WORK >> 10} KiB"
            )


def raw_words(text: str, escape: str) -> list[str]:
    """The words between unquoted spaces, as they are written."""
    return _RAW[escape].findall(text)


class Expander(NamedTuple):
    lookup: Lookup
    escape: str
    budget: ExpansionBudget

    def word(self, text: str) -> str:
        return _WordReader(text, self, quotes=True).until("")

    def document(self, text: str) -> str:
        """Quotes mean nothing in a here-document, and the escape directive does not apply."""
        return _WordReader(text, self._replace(escape="\\"), quotes=False).until("")


class _WordReader:
    def __init__(self, text: str, expander: Expander, *, quotes: bool) -> None:
        self._text, self._quotes = text, quotes
        self._lookup, self._escape, self._budget = expander
        self._at = self._depth = self._added = 0

    def until(self, end: str, *, keep_escapes: bool = False) -> str:
        """Takes `end` too. An empty one stands for the end of the text."""
        parts = []
        while (char := self._match(_PLAIN) or self._take()) != end:
            if not char:
                raise MalformedText(f"a variable lacks its {end}; it must be like {_FORMS}")
            if char == "'" and self._quotes:
                if (close := self._text.find("'", self._at)) < 0:
                    raise MalformedText("a ' is not closed")
                char, self._at = self._text[self._at : close], close + 1
            elif char == '"' and self._quotes:
                char = self._quoted(keep_escapes)
            elif char == "$":
                char = self._variable()
            elif char == self._escape:
                char = char * keep_escapes + self._take()
            parts.append(char)
        return "".join(parts)

    def _quoted(self, keep_escapes: bool) -> str:
        parts = []
        while (char := self._match(_PLAIN) or self._take()) != '"':
            if not char:
                raise MalformedText('a " is not closed')
            if char == "$":
                char = self._variable()
            elif char == self._escape and self._next in ('"', "$", self._escape):
                char = char * keep_escapes + self._take()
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
            self._at, self._depth = self._at + 1, self._depth + 1
            value = self._braced()
            self._depth -= 1
        else:
            value = self._lookup(name) or "" if (name := self._match(_NAME)) else "$"
        self._check_room(len(value))
        self._added += len(value)
        self._budget.spend(len(value))
        return value

    def _check_room(self, size: int) -> None:
        if self._added + size > _LONGEST:
            raise InvalidRequest(f"its variables come to more than {_LONGEST >> 10} KiB")

    def _braced(self) -> str:
        name, modifier = self._match(_NAME), self._match(_MODIFIER)
        if not name or self._depth > _DEEPEST or not (modifier or self._take() == "}"):
            raise MalformedText(f"a variable must be like {_FORMS}")
        value = self._lookup(name)
        if not modifier:
            return value or ""
        if modifier[0] in "#%/":
            return self._edited(value or "", modifier)
        word = self.until("}")
        is_set = bool(value) if modifier.startswith(":") else value is not None
        if modifier.endswith("+"):
            return word if is_set else ""
        if modifier.endswith("?") and not is_set:
            raise InvalidRequest(f"{name:.70}: {word[:200] or 'is not set'}")
        return value or "" if is_set else word

    def _edited(self, value: str, modifier: str) -> str:
        replaces, doubled = modifier[0] == "/", len(modifier) == 2
        written = self.until("/" if replaces else "}", keep_escapes=True)
        self._budget.spend((len(value) + 64) * (len(written) + 1) + PATTERN_COST)
        tokens = re.findall(r"\\.|.", written, re.DOTALL)
        if replaces:
            return self._replaced(value, _pieces(tokens), self.until("}", keep_escapes=True), every=doubled)
        order = 1 if modifier[0] == "#" else -1  # a suffix is a prefix of the reversed value
        end = _end_of_match(_pieces(tokens[::order]), value[::order], 0, longest=doubled)
        return value[::order][end or 0 :][::order]

    def _replaced(self, value: str, pieces: list[re.Pattern[str]], word: str, *, every: bool) -> str:
        parts, done, size = list[str](), 0, 0
        while (first := pieces[0].search(value, done)) and (every or not parts):
            if (end := _end_of_match(pieces, value, first.start(), longest=True)) is None:
                break
            if end == done and parts:  # an empty match
                break
            parts += value[done : first.start()], word
            self._check_room(size := size + len(word))
            done = end
        return "".join([*parts, value[done:]])


def _pieces(tokens: list[str]) -> list[re.Pattern[str]]:
    """What stands between a pattern's stars. One expression for all of it could backtrack for days."""
    pieces: list[list[str]] = [[]]
    for token in tokens:
        if token == "*":
            pieces.append([])
        else:
            pieces[-1].append("." if token == "?" else re.escape(token[-1]))
    return [re.compile("".join(piece), re.DOTALL) for piece in pieces]


def _end_of_match(pieces: list[re.Pattern[str]], value: str, start: int, *, longest: bool) -> int | None:
    found = pieces[0].match(value, start)
    for number, piece in enumerate(pieces[1:], 2):
        if found and longest and number == len(pieces):
            found = re.compile(f".*{piece.pattern}", re.DOTALL).match(value, found.end())
        elif found:
            found = piece.search(value, found.end())
    return found.end() if found else None
