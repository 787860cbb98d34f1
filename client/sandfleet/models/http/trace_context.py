"""W3C Trace Context: the two headers that say which span a request belongs to."""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(r"[ -~]{0,512}")  # the length that the standard asks everybody to pass on


class TraceContext(NamedTuple):
    traceparent: str
    tracestate: str = ""

    @classmethod
    def parse(cls, traceparent: str | None, tracestate: str | None = None) -> Self | None:
        """The standard asks that a malformed header be ignored, not refused."""
        if not (traceparent and _TRACEPARENT.fullmatch(traceparent)):
            return None
        return cls(
            traceparent, tracestate.strip() if tracestate and _TRACESTATE.fullmatch(tracestate) else ""
        )

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> Self | None:
        return cls.parse(headers.get("traceparent"), headers.get("tracestate"))

    @classmethod
    def from_text(cls, text: str | None) -> Self | None:
        return cls.parse(*text.split(" ", 1)) if text else None

    @property
    def headers(self) -> dict[str, str]:
        return {name: value for name, value in self._asdict().items() if value}

    @property
    def text(self) -> str:
        """As the ledger keeps it."""
        return " ".join(self).rstrip()
