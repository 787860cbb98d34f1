"""The filters of listings. Redis leaves out most of what fails one, and the server decides on the rest."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from fastapi import Query

from sandfleet.errors import InvalidRequest
from sandfleet.models.spec.validation import SchemaHints
from sandfleet_store.ledger.indexes import Sieve
from sandfleet_store.ledger.jobs.record import JobRecord

_Label = Annotated[str, SchemaHints(pattern="=")]
Labels = Annotated[list[_Label], Query(description="`NAME=VALUE`; all must match", max_length=64)]
Search = Annotated[
    str,
    Query(
        max_length=1300,
        description="A part of an id, a name or a label; or a whole label as `NAME=VALUE`. "
        "Spaces around it and the case of ASCII letters do not matter",
    ),
]
# What a tenant's `queued` counts. Only a worker of 0.1.0 stores a sandbox as `freezing`.
WAITING = ("held", "queued", "suspended", "freezing")
# Redis's search for a text can take its length times the summary's, and serves nobody else meanwhile.
_MOST_TEXTS, _LONGEST_TEXT = 4, 100


def parse_labels(labels: Sequence[str]) -> set[tuple[str, str]]:
    if any("=" not in pair for pair in labels):
        raise InvalidRequest("label: write each as NAME=VALUE")
    return {(name, value) for name, _, value in (pair.partition("=") for pair in labels)}


def _tidy(text: str) -> str:
    """Lua changes the case of ASCII letters only."""
    return re.sub("[A-Z]+", lambda found: found[0].lower(), "=".join(map(str.strip, text.split("="))))


def is_found(search: str, *names: str | None, labels: Mapping[str, str] | None = None) -> bool:
    if not (wanted := _tidy(search)):
        return True
    pairs = [_tidy(f"{name}={value}") for name, value in (labels or {}).items()]
    # Or `n=1` would find `n=10` too.
    in_labels = wanted in pairs if "=" in wanted else any(wanted in pair for pair in pairs)
    return in_labels or any(wanted in _tidy(name) for name in names if name)


def _bounded(texts: Sequence[str]) -> list[str] | None:
    """What has all of `texts` has these too."""
    return [text[-_LONGEST_TEXT:] for text in sorted(texts)[:_MOST_TEXTS]] or None


@dataclass(frozen=True)
class WorkFilter:
    """Of jobs or sandboxes."""

    labels: Collection[tuple[str, str]] = ()
    search: str = ""
    states: Sequence[str] | None = None  # as they are stored
    field: str | None = None  # that its record must have
    ended_since: int | None = None

    @property
    def sieve(self) -> Sieve:
        """A record's summary is JSON, so this looks for texts as they are spelled there."""
        texts = [json.dumps({name: value})[1:-1] for name, value in self.labels]
        words = [json.dumps(word)[1:-1] for word in _tidy(self.search).split("=")[:2] if word]
        return Sieve(self.states, self.field, self.ended_since, _bounded(texts), _bounded(words))

    def matches(self, record: JobRecord) -> bool:
        if self.states is not None and record.state not in self.states:  # it has changed since the sieve
            return False
        if not (self.labels or self.search):
            return True
        labels = record.labels
        return all(labels.get(name) == value for name, value in self.labels) and is_found(
            self.search, record.id, record.name, labels=labels
        )
