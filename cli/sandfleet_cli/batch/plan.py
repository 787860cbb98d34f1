"""The jobs of a batch and what has become of each, in a scratch database, so that memory stays flat."""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sandfleet.errors import InvalidRequest
from sandfleet.models.batches import BatchEntry, check_repeatable, job_json
from sandfleet.models.spec.job import JobSpec

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE lines (
    ordinal INTEGER PRIMARY KEY, place INTEGER, number INTEGER, occurrence INTEGER, job TEXT,
    repeat INTEGER, rerun INTEGER, first TEXT
);
CREATE INDEX lines_by_place ON lines (place);
CREATE TABLE contents (content TEXT PRIMARY KEY, lines INTEGER) WITHOUT ROWID;
CREATE TABLE keys (key TEXT PRIMARY KEY, content TEXT, number INTEGER) WITHOUT ROWID;
CREATE TABLE items (position INTEGER PRIMARY KEY, id TEXT, waiting INTEGER);
CREATE INDEX waiting_items ON items (position) WHERE waiting;
CREATE INDEX items_by_job ON items (id);
"""


def scratch_database(schema: str) -> sqlite3.Connection:
    """SQLite keeps a nameless database in a deleted file, with a cache of 2 MB."""
    database = sqlite3.connect("")
    database.executescript(schema)
    return database


def job_label(place: int, name: str | None) -> str:
    """For a job's group and folder. No name has a `#`."""
    return name or f"#{place + 1}"


class PlannedRun(NamedTuple):
    """One run of one line."""

    position: int  # in the order of submission
    place: int  # of its job among those of the file, from 0
    line: int
    repeat: int  # from 1
    job_id: str  # empty until it is submitted
    rerun: int = 0  # the tries before this one
    first: str = ""  # the job of a rerun's first try


class BatchPlan:
    def __init__(self, repeat: int) -> None:
        self.repeat, self.lines = repeat, 0
        self._database = scratch_database(_SCHEMA)
        self._digest = hashlib.sha256(str(repeat).encode())

    def close(self) -> None:
        self._database.close()

    @property
    def total(self) -> int:
        return self.lines * self.repeat

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def add(self, place: int, number: int, spec: JobSpec) -> None:
        """Jobs are submitted in the order in which they are added."""
        run, content = self._database.execute, spec.content
        check_repeatable(spec, self.repeat)
        if key := spec.idempotency_key:
            run("INSERT OR IGNORE INTO keys VALUES (?, ?, ?)", (key, content, number))
            other, line = run("SELECT content, number FROM keys WHERE key = ?", (key,)).fetchone()
            if other != content:
                raise InvalidRequest(f"line {line} has the same idempotency key, and other content")
        [equal] = run("SELECT lines FROM contents WHERE content = ?", (content,)).fetchone() or [0]
        run("REPLACE INTO contents VALUES (?, ?)", (content, equal + 1))
        row = self.lines, place, number, equal * self.repeat, job_json(spec)
        run("INSERT INTO lines VALUES (?, ?, ?, ?, ?, 1, 0, '')", row)
        self._digest.update(content.encode())
        self.lines += 1

    def add_rerun(self, item: PlannedRun, entry: BatchEntry, rerun: int) -> None:
        """Another try of another plan's item. This plan's `repeat` is 1."""
        row = self.lines, item.place, item.line, entry.occurrence, entry.job, item.repeat, rerun, item.job_id
        self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        self.lines += 1

    def entries(self, start: int = 0, *, each_line_once: bool = False) -> Iterator[BatchEntry]:
        query = "SELECT ordinal, occurrence, job, rerun FROM lines WHERE ordinal >= ? ORDER BY ordinal"
        for ordinal, occurrence, job, rerun in self._database.execute(query, (start // self.repeat,)):
            first = ordinal * self.repeat
            for n in range(max(start - first, 0), 1 if each_line_once else self.repeat):
                yield BatchEntry(first + n, job, occurrence + n, rerun)

    def line_of(self, position: int) -> int:
        query = "SELECT number FROM lines WHERE ordinal = ?"
        return int(self._database.execute(query, (position // self.repeat,)).fetchone()[0])

    def submitted(self, position: int, job_id: str, *, waiting: bool) -> PlannedRun:
        self._database.execute("INSERT INTO items VALUES (?, ?, ?)", (position, job_id, waiting))
        [item] = self._items("WHERE position = ?", (position,))
        return item

    def has_job(self, job_id: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM items WHERE id = ?", (job_id,)).fetchone())

    def ended(self, job_id: str) -> list[PlannedRun]:
        """The items that waited for this job. There are several where lines share an idempotency key."""
        items = list(self._items("WHERE id = ? AND waiting", (job_id,)))
        self._database.execute("UPDATE items SET waiting = 0 WHERE id = ?", (job_id,))
        return items

    def waiting(self, after: int, most: int) -> list[PlannedRun]:
        return list(self._items("WHERE waiting AND position > ? ORDER BY position LIMIT ?", (after, most)))

    def as_submitted(self) -> Iterator[PlannedRun]:
        return self._items("ORDER BY position", ())

    def in_order(self) -> Iterator[PlannedRun]:
        """Every item, in the order of the file."""
        run = self._database.execute
        query = "SELECT ordinal, place, number, repeat, rerun, first FROM lines ORDER BY place"
        for ordinal, place, number, repeat, *tries in run(query):
            start, last = ordinal * self.repeat, (ordinal + 1) * self.repeat - 1
            ids = dict(run("SELECT position, id FROM items WHERE position BETWEEN ? AND ?", (start, last)))
            for n in range(self.repeat):
                yield PlannedRun(start + n, place, number, repeat + n, ids.get(start + n, ""), *tries)

    def _items(self, clause: str, values: Sequence[object]) -> Iterator[PlannedRun]:
        query = (
            "SELECT position, place, number, repeat + position % ?, id, rerun, first "
            "FROM items CROSS JOIN lines ON ordinal = position / ? "
        )
        return map(
            PlannedRun._make, self._database.execute(query + clause, (self.repeat, self.repeat, *values))
        )
