"""The value of --chmod: octal, or symbolic as for chmod(1) with no umask."""

import re
import stat
from dataclasses import dataclass

from ...errors import InvalidRequest

_ACTION = re.compile(r"([-+=])([ugo]|[rwxXst]*)")
_CLAUSE = re.compile(rf"([ugoa]*)((?:{_ACTION.pattern})+)")
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_SHIFTS = {"u": 6, "g": 3, "o": 0}
_LONGEST = 100


@dataclass(frozen=True)
class ModeChange:
    octal: int | None
    actions: tuple[tuple[int, str, str], ...] = ()  # the bits concerned, the operator, the permissions

    @classmethod
    def parse(cls, text: str) -> "ModeChange":
        if re.fullmatch(r"0{0,20}[0-7]{1,4}", text):
            return cls(int(text, 8))
        actions = []
        for clause in text.split(","):
            if len(text) > _LONGEST or not (found := _CLAUSE.fullmatch(clause)):
                raise InvalidRequest(f"--chmod takes a mode such as 755 or u=rwX,go=rX, not {text!r:.70}")
            who = _union(_WHO, found[1] or "a")
            actions += [(who, operator, letters) for operator, letters in _ACTION.findall(found[2])]
        return cls(None, tuple(actions))

    def apply(self, mode: int) -> int:
        """`mode` has the file's type too."""
        if self.octal is not None:
            return stat.S_IFMT(mode) | self.octal
        searchable = stat.S_ISDIR(mode) or mode & 0o111
        for who, operator, letters in self.actions:
            if letters in _SHIFTS:
                bits = (mode >> _SHIFTS[letters] & 7) * 0o111
            else:
                bits = _union(_BITS, letters.replace("X", "x" if searchable else ""))
            mode &= ~who if operator == "=" else ~0
            mode = mode & ~(bits & who) if operator == "-" else mode | bits & who
        return mode


def _union(table: dict[str, int], letters: str) -> int:
    bits = 0
    for letter in letters:
        bits |= table[letter]
    return bits
