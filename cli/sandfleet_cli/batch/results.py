"""The results file: appended to as jobs end, and put in input order at the end."""

import json
import os
import shutil
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from sandfleet import HostError, InvalidRequest, JobStatus

from .plan import PlannedRun, scratch_database

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE results (id TEXT PRIMARY KEY, outcome TEXT, start INTEGER, length INTEGER) WITHOUT ROWID;
CREATE TABLE reruns (first TEXT, rerun INTEGER, id TEXT, PRIMARY KEY (first, rerun)) WITHOUT ROWID;
"""
_OPENING = b'{"line": '
_MARKER_FORMAT = 1
_STATE_OF = {"undelivered": "succeeded", "skipped": "cancelled"}


class EarlierBatch(NamedTuple):
    """The batch that a results file belongs to. `digest` is that of a plan whose run was cut short."""

    batch: str
    digest: str | None = None


class Tally:
    """How some items have ended."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # by state
        self.undelivered = 0  # the ones that succeeded, but lack output, an artifact, their VM or a score
        self.skipped = 0  # the ones that were cancelled only because of their `when`

    def add(self, outcome: str, items: int = 1) -> None:
        self.counts[_STATE_OF.get(outcome, outcome)] += items
        self.undelivered += items * (outcome == "undelivered")
        self.skipped += items * (outcome == "skipped")

    @property
    def outcomes(self) -> dict[str, int]:
        """Like `counts`, with the skipped jobs apart from the cancelled ones."""
        return {**self.counts, "cancelled": self.counts["cancelled"] - self.skipped, "skipped": self.skipped}


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file so that a crash leaves either the old one or the new."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _line(item: PlannedRun, fields: dict[str, Any]) -> bytes:
    place = {"line": item.line, "repeat": item.repeat}
    return json.dumps({**place, **fields, **place}).encode() + b"\n"


def undelivered(fields: Mapping[str, Any]) -> list[str]:
    """What a job lacks though its command succeeded. Release 0.1.0 did not write that field."""
    if fields["state"] != "succeeded":
        return []
    return fields["undelivered"] if "undelivered" in fields else JobStatus.model_validate(fields).undelivered


def _index_result(index: sqlite3.Connection, fields: Mapping[str, Any], start: int, length: int) -> None:
    outcome = (
        "undelivered" if undelivered(fields) else "skipped" if fields.get("skipped") else fields["state"]
    )
    index.execute("REPLACE INTO results VALUES (?, ?, ?, ?)", (fields["id"], outcome, start, length))
    if first := fields.get("rerun_of"):
        index.execute("REPLACE INTO reruns VALUES (?, ?, ?)", (first, fields["rerun"], fields["id"]))


class ResultsFile:
    def __init__(self, path: Path) -> None:
        self.name, self._path = path, path.resolve()
        # Until the first result is written, only this says which batch the file belongs to.
        self.marker = self._path.with_name(f".{self._path.name}.batch")
        self.lock = self._path.with_name(f".{self._path.name}.lock")
        self._lock = self._take_lock()
        self._new = not self._path.exists()
        self._file = self._path.open("a+b")
        self._index = scratch_database(_SCHEMA)
        self._batch: str | None = None
        self.count = 0

    def _take_lock(self) -> sqlite3.Connection:
        """SQLite's lock works on every system, and ends with its process."""
        try:
            lock = sqlite3.connect(self.lock, timeout=0)
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise InvalidRequest(f"another `sandfleet batch` is writing to {self.name}") from None
            raise HostError(f"cannot lock {self.lock}: {error}") from None
        return lock

    def close(self) -> None:
        self._file.close()
        self._index.close()
        if self._new and self._batch is None:
            self._path.unlink(missing_ok=True)
        self._lock.close()
        with suppress(OSError):
            self.lock.unlink()

    def recover(self) -> EarlierBatch | None:
        """Take the file over, with what an earlier run wrote to it."""
        self._file.seek(0)
        start, batch = 0, None
        for number, line in enumerate(self._file, 1):
            try:
                if line.strip():
                    fields = json.loads(line)
                    batch, _ = fields["batch"], fields["line"]
                    self._record(fields, start, len(line))
            except (ValueError, KeyError, TypeError):
                if line.endswith(b"\n") or line[: len(_OPENING)] != _OPENING[: len(line)]:
                    raise InvalidRequest(
                        f"{self.name}, line {number}: not a result of a batch; choose another --out"
                    ) from None
                self._file.truncate(start)  # a crash cut it short, and the server still has it
            else:
                if not line.endswith(b"\n"):
                    self._write(b"\n")
            start += len(line)
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            marker = json.loads(self.marker.read_bytes())
            if not self._new and batch in (None, marker["batch"]):
                return EarlierBatch(marker["batch"], marker["digest"])
        return EarlierBatch(batch) if batch else None

    def begin(self, batch: str, digest: str) -> None:
        self._batch = batch
        with replacing(self.marker) as file:
            file.write(json.dumps({"format": _MARKER_FORMAT, "batch": batch, "digest": digest}).encode())

    def _record(self, fields: Mapping[str, Any], start: int, length: int) -> None:
        _index_result(self._index, fields, start, length)
        self.count += 1

    def _write(self, data: bytes) -> int:
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(data)
        self._file.flush()
        return start

    def outcome_of(self, job_id: str) -> str | None:
        """Its state, or `skipped`, or `undelivered` for a success that lacks something."""
        found = self._index.execute("SELECT outcome FROM results WHERE id = ?", (job_id,)).fetchone()
        return str(found[0]) if found else None

    def append(self, item: PlannedRun, status: JobStatus) -> None:
        fields = {**status.model_dump(mode="json"), "batch": self._batch}
        line = _line(item, fields := fields | ({"rerun_of": item.first} if item.rerun else {}))
        self._record(fields, self._write(line), len(line))

    def tries(self, item: PlannedRun) -> list[PlannedRun]:
        """A first try, and those of its reruns that have a result."""
        query = "SELECT rerun, id FROM reruns WHERE first = ? ORDER BY rerun"
        found = self._index.execute(query, (item.job_id,))
        return [item, *(item._replace(job_id=id, rerun=rerun, first=item.job_id) for rerun, id in found)]

    def with_reruns(self, items: Iterable[PlannedRun]) -> Iterator[PlannedRun]:
        return (each for item in items for each in self.tries(item))

    def latest(self, items: Iterable[PlannedRun]) -> Iterator[PlannedRun]:
        return (self.tries(item)[-1] for item in items)

    def tally(self, items: Iterable[PlannedRun]) -> Tally:
        tally = Tally()
        for outcome in filter(None, (self.outcome_of(item.job_id) for item in items)):
            tally.add(outcome)
        return tally

    def read(self, items: Iterable[PlannedRun]) -> Iterator[tuple[PlannedRun, dict[str, Any] | None]]:
        """Each item with its result, if it has one."""
        for item in items:
            query = "SELECT start, length FROM results WHERE id = ?"
            if place := self._index.execute(query, (item.job_id,)).fetchone():
                self._file.seek(place[0])
            yield item, json.loads(self._file.read(place[1])) if place else None

    def put_in_order(self, items: Iterable[PlannedRun]) -> None:
        """Results of lines that have changed or gone are left out. `read` goes on to work."""
        index = scratch_database(_SCHEMA)
        with replacing(self._path) as file:
            for item, fields in self.read(self.with_reruns(items)):
                if fields:
                    _index_result(index, fields, file.tell(), file.write(_line(item, fields)))
            self._file.close()  # Windows replaces no file that is open
        self._index.close()
        self._file, self._index = self._path.open("a+b"), index

    def complete(self) -> None:
        self.marker.unlink(missing_ok=True)
