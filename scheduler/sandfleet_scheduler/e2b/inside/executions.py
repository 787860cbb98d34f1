"""A cell's output, results and end, as the messages from which E2B's SDKs make an `Execution`."""

import base64
import codecs
import json
import math
import time
from typing import Any

from sandfleet import Cell, CellResult, LogChunk

from .processes import denial

Output = dict[str, Any]

_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/javascript": "javascript",
    "application/json": "json",
    "e2b/data": "data",
    "e2b/chart": "chart",
}
_LONGEST_HELD = 64 * 1024
_LONGEST_COMPLAINT = 1024
_DEEPEST = 200  # of JSON. Python can read a little more than it can write again


class Execution:
    """Programs take each piece of output for whole lines, so it holds the start of one until `flush`."""

    def __init__(self, *, is_new_kernel: bool = False) -> None:
        self._may_be_refused = is_new_kernel
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")
        }
        self._held = dict.fromkeys(self._decoders, "")
        self._held_since: dict[str, float] = {}

    @property
    def patience(self) -> float:
        """The seconds until it is time to `flush`. They count from the start of the held line."""
        now = time.monotonic()
        waited = now - min((self._held_since[name] for name, text in self._held.items() if text), default=now)
        return max((5.0 if self._may_be_refused else 0.5) - waited, 0.0)

    def take(self, event: LogChunk | CellResult | Cell) -> list[Output]:
        if isinstance(event, CellResult):
            self._may_be_refused = False
            return [*self.flush(), result_of(event)]
        if isinstance(event, Cell):
            for stream, decoder in self._decoders.items():
                self._held[stream] += decoder.decode(b"", final=True)
            return [*self.flush(), *_ending(event)]
        if event.stream == "notice":  # the end says that output is missing
            return []
        text = self._held[event.stream] + self._decoders[event.stream].decode(event.data)
        # A kernel that cannot start says why. Once that is sent, the refusal can no longer be an exception.
        self._may_be_refused &= event.stream == "stderr" and len(text) <= _LONGEST_COMPLAINT
        whole = len(text) if len(text) > _LONGEST_HELD else text.rfind("\n") + 1
        end = 0 if self._may_be_refused else whole
        if end or not self._held[event.stream]:
            self._held_since[event.stream] = time.monotonic()
        self._held[event.stream] = text[end:]
        return [_printed(event.stream, text[:end])] if end else []

    def flush(self) -> list[Output]:
        held, self._held = self._held, dict.fromkeys(self._held, "")
        self._may_be_refused &= not any(held.values())
        return [_printed(stream, text) for stream, text in held.items() if text]


def _printed(stream: str, text: str) -> Output:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def result_of(result: CellResult) -> Output:
    known: Output = {}
    extra: Output = {}
    for media_type, content in result.items():
        value: Any = content if isinstance(content, str) else base64.b64encode(content).decode()
        name = _FORMATS.get(media_type)
        if name in ("json", "data", "chart") or media_type.endswith("+json"):
            try:
                value = _parsed(value)
            except (ValueError, RecursionError):
                name = None
        if name:
            known[name] = _unquoted(value) if name == "text" else value
        else:
            extra[media_type] = value
    return {"type": "result", "is_main_result": result.is_value, **known, "extra": extra}


def _parsed(text: str) -> Any:
    value = json.loads(text, parse_constant=lambda _: None, parse_float=_finite)
    level = [value]
    for _ in range(_DEEPEST):
        nested = (each for each in level if isinstance(each, dict | list))
        if not (level := [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]):
            return value
    raise ValueError("it is nested too deeply")


def _finite(text: str) -> float | None:
    """JavaScript's parser refuses what Python writes for the others."""
    return number if math.isfinite(number := float(text)) else None


def _unquoted(text: str) -> str:
    """E2B shows a string without its quotes."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def failure(name: str, value: str, traceback: str = "") -> Output:
    return {"type": "error", "name": name, "value": value, "traceback": traceback or f"{name}: {value}\n"}


def _ending(cell: Cell) -> list[Output]:
    found = []
    if cell.reason and not (cell.error and cell.reason == cell.error.value):
        found.append(_printed("stderr", f"sandfleet: {cell.reason}\n"))
    if cell.truncated:
        found.append(_printed("stderr", "sandfleet: some of the cell's output or results are missing\n"))
    if cell.execution_count:
        found.append({"type": "number_of_executions", "execution_count": cell.execution_count})
    if error := cell.error:
        value, traceback = error.value, error.traceback
        if cell.denied:  # in both, as programs show either
            note = f"sandfleet: {denial(list(cell.denied))}"
            value, traceback = f"{value}\n{note}", f"{traceback}{note}\n"
        found.append(failure(error.name, value, traceback))
    return [*found, {"type": "end_of_execution"}]
