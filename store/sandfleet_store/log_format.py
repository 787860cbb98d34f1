"""An attempt's log, format 1: frames of a stream number, a length and data, in the order they came.

The log is cut into segments of a fixed size, without regard to frames. Full segments are objects in the
store. The open one is the live tail in Redis, until the attempt ends and stores it too.
"""

import struct
from collections.abc import Iterator

STDOUT, STDERR, NOTICE = 1, 2, 3
NAMES = {STDOUT: "stdout", STDERR: "stderr", NOTICE: "notice"}
SEGMENT = 1024 * 1024
LONGEST = 0xFFFF
_HEAD = struct.Struct(">BH")
HEAD_SIZE = _HEAD.size


def segment_key(prefix: str, offset: int) -> str:
    return f"{prefix}log-v1/{offset // SEGMENT:06d}"


def frames(stream: int, data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), LONGEST):
        piece = data[start : start + LONGEST]
        yield _HEAD.pack(stream, len(piece)) + piece


class LogDecoder:
    def __init__(self, offset: int = 0) -> None:
        self._offset = offset
        self._rest = b""

    def feed(self, data: bytes) -> list[tuple[int, bytes, int]]:
        """Return the stream, data and end offset of the frames now complete. Neighbours are joined."""
        buffer, start = self._rest + data, 0
        runs: list[tuple[int, list[bytes], int]] = []
        while len(buffer) - start >= HEAD_SIZE:
            stream, length = _HEAD.unpack_from(buffer, start)
            if (end := start + HEAD_SIZE + length) > len(buffer):
                break
            pieces = runs.pop()[1] if runs and runs[-1][0] == stream != NOTICE else []
            pieces.append(buffer[start + HEAD_SIZE : end])
            runs.append((stream, pieces, self._offset + end))
            start = end
        self._rest, self._offset = buffer[start:], self._offset + start
        return [(stream, b"".join(pieces), end) for stream, pieces, end in runs]
