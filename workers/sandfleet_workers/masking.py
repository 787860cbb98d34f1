"""Find secrets in a stream of bytes, however it is cut into chunks and wrapped into lines."""

import base64
import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple
from urllib.parse import quote, quote_plus, unquote

MASK = b"***"
_BREAKS = b"\r\n"
# Output that ends in fewer of a secret's first bytes is not held back. Otherwise a terminal would
# swallow every key that a secret happens to start with.
_HOLD_FROM = 4
_SHORTEST_FORM = 6
_SHORTEST_PIECE = 16  # of a secret that has lines or is JSON; shorter ones, such as `{`, are everywhere
_NAMES_A_SECRET = re.compile(r"pass|pwd|secret|token|key|auth|credential", re.IGNORECASE)
_PUBLIC = re.compile(r"-----[A-Z0-9 ]+-----|https?://[^@?]*")
# A line that ends in so short a start of a secret is shown, or a client that waits for that line would hang.
_SHORT_START = 12
_MOST_HELD = 256 * 1024
_MOST_CANDIDATES = 64


def _forms(value: str) -> Iterator[bytes]:
    raw = value.encode()
    texts = (value, value.lower(), quote(value), quote(value, safe=""), quote_plus(value))
    yield from (text.encode() for text in (*texts, raw.hex(), raw.hex().upper()))
    yield from (json.dumps(value, ensure_ascii=escaped)[1:-1].encode() for escaped in (True, False))
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        yield from (encode(raw), encode(raw + b"\n"))
        for shift in range(3):  # inside a longer text: the characters that its neighbours do not change
            yield encode(bytes(shift) + raw)[-(-shift * 4 // 3) : (shift + len(raw)) * 4 // 3]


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


class Masks:
    """All the forms of some secrets, without their line breaks."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        forms = set[bytes]()
        for value in values:
            forms.update(_forms(value), _forms(value.strip()) if value != value.strip() else ())
            forms.update(piece.encode(errors="replace") for piece in _pieces(value))
        flat = {form.translate(None, _BREAKS) for form in forms}
        self.needles = sorted(form for form in flat if len(form) >= _SHORTEST_FORM)
        self.longest = max(map(len, self.needles), default=0)

    def __bool__(self) -> bool:
        return bool(self.needles)

    def text(self, text: str) -> str:
        masker = Masker(self)
        masked = masker.feed(text.encode(errors="replace")) + masker.flush()
        return masked.decode(errors="replace") if masker.found else text


class MaskerState(NamedTuple):
    context: bytes = b""  # the last bytes that are settled, without line breaks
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
        context, raw = self.state.context, self.state.held + data
        flat, base = context + raw.translate(None, _BREAKS), len(context)
        spans = self._spans(flat, base)
        settled = max(self._unsettled(flat, line_ended=raw.endswith(b"\n")), base)
        if not spans and settled == len(flat):
            self.state = MaskerState(flat[-self._masks.longest :])
            return raw
        place = _Places(raw, base)
        if settled < len(flat) and len(raw) - place.of(settled) > _MOST_HELD:  # endless line breaks
            spans, settled = _merged([*spans, (settled, len(flat))]), len(flat)
        for start, end in spans:  # what is masked anyway need not wait
            settled = end if start <= settled < end else settled
        shown, at = bytearray(), 0
        for start, end in spans:
            if end <= settled:
                shown += raw[at : place.of(start)] + MASK
                at, self.found = place.of(end - 1) + 1, True
        cut = place.of(settled) if settled < len(flat) else len(raw)
        self.state = MaskerState(flat[:settled][-self._masks.longest :], raw[cut:])
        return bytes(shown + raw[at:cut])

    def flush(self) -> bytes:
        """At the stream's end, return what was held back."""
        context, raw = self.state
        spans = self._spans(context + raw.translate(None, _BREAKS), len(context))
        self.state = MaskerState()
        self.found |= bool(spans)
        return MASK if spans else raw

    def _spans(self, flat: bytes, base: int) -> list[tuple[int, int]]:
        spans = []
        for needle in self._masks.needles:
            at = flat.find(needle, max(base - len(needle) + 1, 0))
            while at >= 0:
                spans.append((max(at, base), at + len(needle)))
                at = flat.find(needle, at + len(needle))
        return _merged(spans)

    def _unsettled(self, flat: bytes, *, line_ended: bool) -> int:
        """Where the longest end of `flat` begins that a secret starts with."""
        earliest, view = len(flat), memoryview(flat)
        for needle in self._masks.needles:
            at = max(len(flat) - len(needle), -1)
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


class _Places:
    """From an index in the text without line breaks, which starts at `base`, to one in `raw`."""

    def __init__(self, raw: bytes, base: int) -> None:
        self._runs = [match.span() for match in re.finditer(rb"[^\r\n]+", raw)]
        self._starts = list(accumulate((end - start for start, end in self._runs), initial=base))

    def of(self, index: int) -> int:
        run = bisect_right(self._starts, index) - 1
        return self._runs[run][0] + index - self._starts[run]
