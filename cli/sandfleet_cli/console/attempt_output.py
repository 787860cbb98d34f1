"""Keep standard output to one attempt's bytes when a job starts again."""

import os
import stat
import sys
from contextlib import suppress

MIXED = (
    "standard output has passed on what an earlier attempt wrote, and the last attempt wrote something else; "
    "`sandfleet logs {id}` prints the last alone, and with 2>&1 the output counts as a log of all attempts"
)


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() in ("true", "1")


class AttemptOutput:
    """A file is rewound. A pipe cannot be, so there a new attempt's bytes are held back while they repeat.

    A terminal, and a destination that standard error shares, are logs: they show every attempt.
    """

    def __init__(self) -> None:
        self._stream, self._attempt = sys.stdout.buffer, 0
        self._is_file, self._is_log = False, True
        with suppress(OSError):  # it has no descriptor
            found = os.fstat(self._stream.fileno())
            shared = bool(found.st_ino) and os.path.samestat(found, os.fstat(sys.stderr.fileno()))
            self._is_file = stat.S_ISREG(found.st_mode)
            self._is_log = shared or stat.S_ISCHR(found.st_mode)
        self._sent = bytearray()  # the server's max_log bounds it
        self._repeated = 0  # how much of that the current attempt has written
        self._start: int | None = None  # in the file
        self._diverged = False

    @property
    def mixed(self) -> bool:
        """Whether the reader got other bytes than the last attempt's. A CI runner's log is a pipe too."""
        differs = self._diverged or self._repeated < len(self._sent)
        return differs and (self._is_file or not in_ci())

    def begin(self, attempt: int) -> None:
        if attempt == self._attempt:
            return
        self._attempt, self._repeated = attempt, 0
        if self._start is None:
            return
        # What another program has added to the file meanwhile is not ours to remove.
        if not self._diverged and os.fstat(self._stream.fileno()).st_size == self._start + len(self._sent):
            self._stream.seek(self._start)
            self._stream.truncate()
            self._sent, self._start = bytearray(), None

    def write(self, data: bytes) -> None:
        if self._is_log:
            return self._send(data)
        expected = self._sent[self._repeated : self._repeated + len(data)]
        if data.startswith(expected):
            new = data[len(expected) :]
        else:
            new = bytes(self._sent[: self._repeated]) + data  # so that a log shows this attempt whole
            self._diverged, self._sent = True, bytearray()
        self._send(new)
        if self._is_file and not self._sent:
            self._start = os.lseek(self._stream.fileno(), 0, os.SEEK_CUR) - len(new)
        self._sent += new
        self._repeated += len(data)
        return None

    def _send(self, data: bytes) -> None:
        self._stream.write(data)
        self._stream.flush()
