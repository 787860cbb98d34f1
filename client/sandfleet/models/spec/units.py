"""Sizes, durations and priorities as people write them. Each parser raises ValueError with the cause."""

import math
import re

MIB = 1024 * 1024
PRIORITIES = {"low": 10, "normal": 50, "high": 90}
# What is stored is parsed again when it is read, so every result must be a number that the parsers take.
LARGEST = 10**15 - 1
LONGEST_TEXT = 64

_NUMBER = r"(\d{1,15}(?:\.\d{1,15})?|\.\d{1,15})"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(?:i?b?)|(b))?", re.IGNORECASE | re.ASCII)
_BYTES = {"b": 1, "k": 1024, "m": MIB, "g": 1024 * MIB, "t": MIB * MIB}
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_SPAN = re.compile(rf"{_NUMBER}\s*(ms|[dhms])\s*", re.IGNORECASE | re.ASCII)

# The usual spellings, for the OpenAPI description. The parsers also take any case, and spaces.
_DECIMAL = r"[0-9]{1,15}(\.[0-9]{1,15})?"
SIZE_TEXT = rf"^{_DECIMAL}([kmgtKMGT]i?[bB]?|[bB])?$"
RATE_TEXT = SIZE_TEXT.removesuffix("$") + "(/s)?$"
DURATION_TEXT = rf"^({_DECIMAL}|({_DECIMAL}(ms|[dhms])){{1,5}})$"
PRIORITY_TEXT = r"^(low|normal|high|100|[0-9]{1,2})$"


def _as_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.12f}"
    text = str(value).strip() if isinstance(value, int | str) else ""
    return text if len(text) <= LONGEST_TEXT else ""


def _mib(text: str) -> float | None:
    match = _SIZE.fullmatch(text)
    return float(match[1]) * _BYTES[(match[2] or match[3] or "m").lower()] / MIB if match else None


def parse_size(value: object) -> int:
    """Return whole MiB, rounded up. All units are binary, and a bare number is MiB."""
    if (mib := _mib(_as_text(value))) is None:
        raise ValueError(f"{value!r:.70} is not a size; write it like 512M, 512MiB or 1.5G")
    if mib > LARGEST:
        raise ValueError(f"{value!r:.70} is too large to be a size")
    return math.ceil(mib)


def parse_rate(value: object) -> float:
    """Return MiB a second."""
    if (mib := _mib(_as_text(value).removesuffix("/s"))) is None:
        raise ValueError(f"{value!r:.70} is not a size per second; write it like 10M, 10M/s or 512K")
    if not 1 / 128 <= mib <= MIB:
        raise ValueError("must be from 8K to 1T a second; a bare number is MiB")
    return mib


def format_size(mib: int) -> str:
    return f"{round(mib / 1024, 2):.12g}G" if mib >= 1024 else f"{mib}M"


def format_bytes(size: int) -> str:
    if size >= 1024 * MIB:
        return format_size(size // MIB)
    return f"{round(size / MIB, 2):g}M" if size >= MIB else f"{math.ceil(size / 1024)}K"


def parse_duration(value: object) -> float:
    """Return seconds. A bare number is seconds."""
    text = _as_text(value)
    if re.fullmatch(_NUMBER, text, re.ASCII):
        text += "s"
    if not text or _SPAN.sub("", text):
        raise ValueError(f"{value!r:.70} is not a duration; write it like 90, 90s, 10m or 1h30m")
    seconds = sum(float(number) * _SECONDS[unit.lower()] for number, unit in _SPAN.findall(text))
    if seconds > LARGEST:
        raise ValueError(f"{value!r:.70} is too large to be a duration")
    return float(_as_text(seconds))


def parse_priority(value: object) -> int:
    text = _as_text(value).lower()
    if text in PRIORITIES:
        return PRIORITIES[text]
    if re.fullmatch(r"\d{1,3}(\.0*)?", text, re.ASCII) and float(text) <= 100:
        return int(float(text))
    raise ValueError(f"{value!r:.70} is not a priority; use low, normal, high or a number from 0 to 100")
