"""Wildcards in paths: those of COPY's sources, and the lists of .dockerignore, --exclude and --parents.

They come from users and run on workers, so no expression made here backtracks far.
"""

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from ...errors import InvalidRequest

_TOKEN = re.compile(r"\*\*/?|\[\^?(?:\\.|[^\]\\]){1,255}\]|\\.|.", re.DOTALL)
_LONGEST = 4096


def has_wildcards(path: str) -> bool:
    return any(token in "*?[" for token in re.findall(r"\\.|.", path, re.DOTALL))


def _character(token: str) -> str:
    if token == "?":
        return "[^/]"
    if token[0] != "[" or len(token) == 1:
        return re.escape(token[-1])
    members = re.findall(r"\\.|.", token[1:-1].removeprefix("^"), re.DOTALL)
    inside = "".join(each if each == "-" else re.escape(each[-1]) for each in members)
    return f"(?!/)[{'^' * (token[1] == '^')}{inside}]"


def _without_double_stars(tokens: list[str]) -> str:
    """A star that another follows in the same name takes as little as it can, once and for all."""
    pieces: list[list[str]] = [[]]
    for token in tokens:
        if token == "*":
            pieces.append([])
        else:
            pieces[-1].append(token)
    parts = ["".join(map(_character, pieces[0]))]
    for number, piece in enumerate(pieces[1:], 2):
        fixed = "".join(map(_character, piece))
        parts.append(f"[^/]*{fixed}" if number == len(pieces) else f"(?>[^/]*?{fixed})")
    return "".join(parts)


def compile_glob(pattern: str) -> re.Pattern[str]:
    """As Go's filepath.Match reads it, with ** for any number of folders. Use `fullmatch`."""
    if len(pattern) > _LONGEST:
        raise InvalidRequest(f"the pattern {pattern!r:.100} is longer than {_LONGEST} characters")
    runs: list[list[str]] = [[]]
    for token in _TOKEN.findall(pattern):
        if token.startswith("**"):
            runs.append([])
        else:
            runs[-1].append(token)
    first, *others = map(_without_double_stars, runs)
    parts = [first, *(f"(?>(?:[^/]*+/)*?{each})" for each in others[:-1])]
    if others:  # `**.log` matches by its end alone
        by_end = re.match(r"\*\*[^/]", pattern) and not has_wildcards(pattern[2:])
        parts.append(f".*{others[-1]}" if by_end or not others[-1] else f"(?:[^/]*+/)*{others[-1]}")
    try:
        return re.compile("".join(parts), re.DOTALL)
    except re.error:
        raise InvalidRequest(f"the pattern {pattern!r:.100} has a wrong [range]") from None


class PathRule(NamedTuple):
    pattern: re.Pattern[str]
    is_exception: bool

    @classmethod
    def parse(cls, text: str) -> "PathRule":
        if not (path := text.strip().removeprefix("!").strip()):
            raise InvalidRequest("a pattern must follow the !")
        return cls(compile_glob(posixpath.normpath(path).lstrip("/")), text.strip().startswith("!"))


class PathRules:
    """The last rule that matches a path, or a folder above it, decides whether the path is selected."""

    NONE = -1

    def __init__(self, rules: Iterable[PathRule]) -> None:
        self._rules = list(rules)

    def deciding(self, path: str, above: int) -> int:
        """The number of that rule. `above` is the one for the path's folder."""
        later = range(len(self._rules) - 1, above, -1)
        return next((number for number in later if self._rules[number].pattern.fullmatch(path)), above)

    def selects(self, rule: int) -> bool:
        return rule != self.NONE and not self._rules[rule].is_exception

    def selects_all_beneath(self, rule: int) -> bool:
        return self.selects(rule) and not any(each.is_exception for each in self._rules[rule:])
