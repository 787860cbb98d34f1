"""Keep GitHub's runner from taking what we print for workflow commands.

It obeys a line that starts with `::`, and `##[` anywhere, on both streams. `::stop-commands::` would not do:
the two streams race, and the marker would end up in `$(...)` and in JSON. So the last character of each
opening is written as its JSON escape, which leaves a JSON document the same document.
"""

import io
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from .output import notice

# The runner ends lines at CR too, and trims every kind of Unicode space.
_BLANKS = rb"[\r\n][^!-~\r\n]*+"
_OPENING = re.compile(_BLANKS + rb"::|##\[")
_UNFINISHED = re.compile(rb"(?:%b(:?)|(##?))\Z" % _BLANKS)
# .NET takes these for the start of a byte-order mark, and would read the rest as UTF-16 or UTF-32.
_OTHER_ENCODING = b"\xfe\xff\0"


class _OpeningTracker:
    """What one reader of our output has seen of an opening so far."""

    def __init__(self) -> None:
        self.seen = b"\n"

    def openings(self, data: bytes) -> set[int]:
        return {found.end() - 1 - len(self.seen) for found in _OPENING.finditer(self.seen + data)}

    def read(self, data: bytes) -> None:
        found = _UNFINISHED.search(self.seen + data)
        self.seen = (found[2] or b"\n" + found[1]) if found else b""


class WorkflowCommandGuard(io.BufferedIOBase):
    """Holds nothing back. `twin` guards the other stream, since `2>&1` could join an opening from both."""

    def __init__(self, target: Any, twin: "WorkflowCommandGuard | None" = None) -> None:
        self._target, self._fresh, self.escaped = target, True, False
        self._lock: threading.RLock = twin._lock if twin else threading.RLock()
        self._readers: tuple[_OpeningTracker, _OpeningTracker] = (
            _OpeningTracker(),
            twin._readers[1] if twin else _OpeningTracker(),
        )

    def write(self, given: Any) -> int:
        if not (data := bytes(given)):
            return 0
        with self._lock:
            places = {place for reader in self._readers for place in reader.openings(data)}
            if self._fresh and data[0] in _OTHER_ENCODING:
                places.add(0)
            safe, start = bytearray(), 0
            for place in sorted(places):
                safe += data[start:place] + b"\\u%04x" % data[place]
                start = place + 1
            safe += data[start:]
            self._fresh, self.escaped = False, self.escaped or bool(places)
            for reader in self._readers:
                reader.read(bytes(safe))
            self._target.write(safe)
            self._target.flush()
        return len(data)

    def finish(self) -> None:
        """End a half-made opening, which the output of the next command could complete."""
        if any(reader.seen.strip() for reader in self._readers):
            self.write(b"\n")

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._target.fileno())

    def isatty(self) -> bool:
        return bool(self._target.isatty())


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Guard standard output and standard error, unless they go to a file."""
    guards: list[WorkflowCommandGuard] = []
    for name in ("stdout", "stderr"):
        stream: TextIO = getattr(sys, name)
        if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            guards.append(guard := WorkflowCommandGuard(stream.buffer, *guards))
            text = io.TextIOWrapper(guard, stream.encoding, stream.errors, write_through=True)  # type: ignore[type-var]
            setattr(sys, name, text)
    try:
        yield
    finally:
        with suppress(OSError):
            for guard in guards:
                guard.finish()
        if any(guard.escaped for guard in guards):
            notice("escaped what GitHub would take for a workflow command; a file would get the exact bytes")
