"""Find secrets in a stream of bytes, however it is cut into chunks and wrapped into lines."""

import base64
import html
import json
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple
from urllib.parse import quote, quote_plus, unquote

MASK = b"***"
_BREAKS = b"\r\n"
# Output that ends in fewer of a secret's first bytes is not held back. Otherwise a terminal would
# swallow every key that a secret happens to start with.
_HOLD_FROM = 4
_SHORTEST_FORM = 6
_SHORTEST_WRAPPED = 12
_SHORTEST_PIECE = 16  # of a secret that has lines or is JSON; shorter ones, such as `{`, are everywhere
_NAMES_A_SECRET = re.compile(r"pass|pwd|secret|token|key|auth|credential", re.IGNORECASE)
_PUBLIC = re.compile(r"-----[A-Z0-9 ]+-----|https?://[^@?]*")
# A line that ends in so short a start of a secret is shown, or a client that waits for that line would hang.
_SHORT_START = 12
_MOST_HELD = 256 * 1024
_MOST_CANDIDATES = 64
_MOST_LATER = 4
_INDEXED_FROM = 200  # fewer needles are found sooner one by one


def _forms(value: str) -> Iterator[tuple[bytes, bool]]:
    """Each, and whether it is found across lines. A short value would turn up there by chance."""
    raw, long = value.encode(), _may_be_wrapped(value)
    texts = [value, value.lower(), quote(value), quote(value, safe=""), quote_plus(value)]
    texts += (repr(value)[1:-1], html.escape(value, quote=False))  # as a cell shows a value, and a table
    texts += (json.dumps(value, ensure_ascii=escaped)[1:-1] for escaped in (True, False))
    yield from ((text.encode(), long) for text in texts)
    yield from ((text.encode(), long or not text.isdigit()) for text in (raw.hex(), raw.hex().upper()))
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        yield from ((encode(raw), True), (encode(raw + b"\n"), True))
        for shift in range(3):  # inside a longer text: the characters that its neighbours do not change
            yield encode(bytes(shift) + raw)[-(-shift * 4 // 3) : (shift + len(raw)) * 4 // 3], True


def _may_be_wrapped(value: str) -> bool:
    return len(value.strip()) >= _SHORTEST_WRAPPED or len(value.strip().splitlines()) > 1


def _leaves(node: object, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(node, str):
        yield name, node
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, key if isinstance(key, str) else name)


def _pieces(value: str) -> Iterator[str]:
    """What in it is secret by itself. Public parts, such as a project's name, turn up in honest output."""
    for password in re.findall(r"://[^\s:/@]*:([^\s/]+)@", value):
        yield from (password, unquote(password))
    leaves: list[tuple[str, str]] = []
    with suppress(ValueError, RecursionError):
        leaves = list(_leaves(json.loads(value)))
    named = [text for name, text in leaves if _NAMES_A_SECRET.search(name) and not _PUBLIC.fullmatch(text)]
    yield from named
    for text in named or [text for _, text in leaves] or [value]:
        lines = map(str.strip, text.splitlines())
        yield from (line for line in lines if len(line) >= _SHORTEST_PIECE and not _PUBLIC.fullmatch(line))


def _flat_forms(value: str) -> set[tuple[bytes, bool]]:
    forms = {*_forms(value), *(_forms(value.strip()) if value != value.strip() else ())}
    forms.update((piece.encode(errors="replace"), _may_be_wrapped(piece)) for piece in _pieces(value))
    return {(form.translate(None, _BREAKS), wrapped) for form, wrapped in forms}


class Masks:
    """All the forms of some secrets, without their line breaks."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._first = {form for value in values for form in _flat_forms(value)}
        self._later: dict[str, deque[str]] = {}
        self._index(self._first)

    def add(self, name: str, value: str) -> None:
        """Mask a secret's new value too, also in streams that are open. Its last few are remembered."""
        self._later.setdefault(name, deque(maxlen=_MOST_LATER)).append(value)
        self._index(self._first.union(*(_flat_forms(each) for last in self._later.values() for each in last)))

    def _index(self, flat: set[tuple[bytes, bool]]) -> None:
        self.needles = sorted({form for form, _ in flat if len(form) >= _SHORTEST_FORM})
        self.wrapped = {form for form, wrapped in flat if wrapped}
        self.longest = max(map(len, self.needles), default=0)
        self._by_start: dict[int, list[bytes]] = {}
        for needle in self.needles:
            self._by_start.setdefault(memoryview(needle)[:4].cast("I")[0], []).append(needle)

    def starting_in(self, text: bytes) -> list[bytes]:
        """At least the needles whose first four bytes are in `text`, at a cost that hardly grows."""
        if len(self.needles) < _INDEXED_FROM:
            return self.needles
        starts, view = set[int](), memoryview(text)
        for part in (view[shift:] for shift in range(4)):
            starts |= self._by_start.keys() & part[: len(part) // 4 * 4].cast("I").tolist()
        return [needle for start in starts for needle in self._by_start[start]]

    def __bool__(self) -> bool:
        return bool(self.needles)

    def text(self, text: str, *, is_cut: bool = False) -> str:
        """A text that `is_cut` also loses an end that may be the start of a secret."""
        masker = Masker(self)
        masked = masker.feed(text.encode(errors="replace"))
        if is_cut and masker.state.held:
            return (masked + MASK).decode(errors="replace")
        masked += masker.flush()
        return masked.decode(errors="replace") if masker.found else text


class MaskerState(NamedTuple):
    context: bytes = b""  # the last bytes that are settled, without line breaks but the last
    held: bytes = b""  # what may be the start of a secret


class Masker:
    def __init__(self, masks: Masks, state: MaskerState | None = None) -> None:
        self.found = False
        self.state = state or MaskerState()
        self._masks = masks

    def feed(self, data: bytes) -> bytes:
        """Return what can be shown by now."""
        if not self._masks:
            return data
        text = _Text(self.state, data)
        raw, flat, base = text.raw, text.flat, text.base
        spans = self._spans(text)
        settled = max(self._unsettled(text), base)
        if not spans and settled == len(flat):
            self.state = text.state(settled, b"", self._masks.longest)
            return raw
        if settled < len(flat) and len(raw) - text.place(settled) > _MOST_HELD:  # endless line breaks
            spans, settled = _merged([*spans, (settled, len(flat))]), len(flat)
        for start, end in spans:  # what is masked anyway need not wait
            settled = end if start <= settled < end else settled
        shown, at = bytearray(), 0
        for start, end in spans:
            if end <= settled:
                shown += raw[at : text.place(start)] + MASK
                at, self.found = text.place(end - 1) + 1, True
        cut = text.place(settled) if settled < len(flat) else len(raw)
        self.state = text.state(settled, raw[cut:], self._masks.longest)
        return bytes(shown + raw[at:cut])

    def flush(self) -> bytes:
        """At the stream's end, return what was held back."""
        raw, spans = self.state.held, self._spans(_Text(self.state, b""))
        self.state = MaskerState()
        self.found |= bool(spans)
        return MASK if spans else raw

    def _spans(self, text: "_Text") -> list[tuple[int, int]]:
        spans, flat, base = [], text.flat, text.base
        for needle in self._masks.starting_in(flat):
            at = flat.find(needle, max(base - len(needle) + 1, 0))
            while at >= 0:
                end = at + len(needle)
                if needle in self._masks.wrapped or text.line_start(end - 1) <= at:
                    spans.append((max(at, base), end))
                    at = flat.find(needle, end)
                else:
                    at = flat.find(needle, text.line_start(end - 1))
        return _merged(spans)

    def _unsettled(self, text: "_Text") -> int:
        """Where the longest end of the text begins that a secret starts with."""
        flat, line_ended, last_line = text.flat, text.raw.endswith(b"\n"), text.last_line_start
        earliest, view = len(flat), memoryview(flat)
        for needle in self._masks.starting_in(flat[-self._masks.longest :]):
            at = max(len(flat) - len(needle), -1 if needle in self._masks.wrapped else last_line - 1)
            for tries in range(_MOST_CANDIDATES + 1):
                at = flat.find(needle[:_HOLD_FROM], at + 1)
                if not 0 <= at < earliest or (
                    line_ended and len(flat) - at < min(_SHORT_START, len(needle) // 2)
                ):
                    break
                if tries == _MOST_CANDIDATES or needle.startswith(view[at:]):  # in doubt, hold
                    earliest = at
                    break
        return earliest


class Maskers:
    """One for each stream of a command."""

    def __init__(self, masks: Masks, states: Mapping[int, MaskerState] | None = None) -> None:
        self._masks = masks
        self._each = {stream: Masker(masks, state) for stream, state in (states or {}).items()}

    def feed(self, stream: int, data: bytes) -> bytes:
        if stream not in self._each:
            self._each[stream] = Masker(self._masks)
        return self._each[stream].feed(data)

    def flush(self) -> list[tuple[int, bytes]]:
        return [(stream, masker.flush()) for stream, masker in self._each.items()]

    def save(self) -> dict[int, MaskerState]:
        return {stream: masker.state for stream, masker in self._each.items()}


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


class _Text:
    """`raw` is not shown yet. `flat` is that without line breaks, after `base` bytes that are."""

    def __init__(self, state: MaskerState, data: bytes) -> None:
        earlier, _, line = state.context.rpartition(b"\n")
        self.raw, self.base = state.held + data, len(earlier) + len(line)
        self.flat = earlier + line + self.raw.translate(None, _BREAKS)
        self._first_line_start = len(earlier)
        last_break = max(map(self.raw.rfind, _BREAKS))
        after_it = len(self.raw) - last_break - 1
        self.last_line_start = len(self.flat) - after_it if last_break >= 0 else len(earlier)

    @cached_property
    def _lines(self) -> tuple[list[int], list[int]]:
        """Where each line that is not empty starts, in `raw` and in `flat`."""
        runs = [match.span() for match in re.finditer(rb"[^\r\n]+", self.raw)]
        sizes = (end - start for start, end in runs)
        return [start for start, _ in runs], list(accumulate(sizes, initial=self.base))

    def place(self, index: int) -> int:
        """From an index in `flat` to one in `raw`."""
        in_raw, in_flat = self._lines
        line = bisect_right(in_flat, index) - 1
        return in_raw[line] + index - in_flat[line]

    def line_start(self, index: int) -> int:
        """Where the line begins that has this byte of `flat`, which is not before `base`."""
        if index >= self.last_line_start:
            return self.last_line_start
        in_raw, in_flat = self._lines
        line = bisect_right(in_flat, index) - 1
        return in_flat[line] if in_raw[line] else self._first_line_start

    def state(self, settled: int, held: bytes, longest: int) -> MaskerState:
        start = max(settled - longest, 0)
        line = max(self.line_start(settled), start)
        earlier = self.flat[start:line] + b"\n" if line > start else b""
        return MaskerState(earlier + self.flat[line:settled], held)
