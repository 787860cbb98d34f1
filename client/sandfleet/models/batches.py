"""Batches as they travel between clients and the server."""

import difflib
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from ..errors import BY_CODE, InvalidRequest, SandfleetError
from .results import FINAL_STATES, ResponseModel, State
from .spec.fields import Short
from .spec.job import JobSpec
from .spec.validation import Count, RequestModel

MAX_ITEMS = 1_000_000
MAX_REPEAT = 100_000
ITEMS_A_REQUEST = 500
_REQUEST_BYTES = 512 * 1024  # half of the least that a server takes

_Limit = Annotated[Count, Field(ge=1, le=10**9)]


class BatchSpec(RequestModel):
    name: Short | None = Field(None, description="Opening it again continues the batch; else it is a new one")
    concurrency: _Limit | None = Field(None, description="The most jobs that may run at once")
    max_errors: _Limit | None = Field(None, description="Stop when this many jobs have ended `errored`")


class BatchStatus(ResponseModel):
    id: str
    name: str | None = None
    state: Literal["running", "finished", "cancelled", "stopped"]
    reason: str | None = Field(None, description="Why it was cancelled or stopped")
    blocked: str | None = Field(
        None, description="Why none of its jobs can start until space is freed. Not set in listings"
    )
    total: int = Field(description="Items so far; one that ran again counts once")
    counts: dict[State, int] = Field(description="Items by the state of their last run")
    replaced: int = Field(
        0, description="Ended jobs that are not counted: earlier runs, and items that a recount has dropped"
    )
    concurrency: int | None = None
    max_errors: int | None = None
    created_at: datetime

    @property
    def unfinished(self) -> int:
        return sum(count for state, count in self.counts.items() if state not in FINAL_STATES)


class BatchPage(ResponseModel):
    batches: list[BatchStatus]
    next: str | None = Field(None, description="Pass as `cursor` for older batches; null on the last page")


class Item(RequestModel):
    job: JobSpec
    occurrence: Annotated[Count, Field(ge=0, le=10**15)] | None = Field(
        None,
        description="Tells equal jobs apart. An item with the content, template version and occurrence of an "
        "earlier one gets its job. Without one, it is always a new job, so a retry can double it",
    )
    rerun: Annotated[Count, Field(ge=0, le=10**6)] = Field(
        0, description="Above 0, it is a further try of that item, and both results are kept"
    )


class Items(RequestModel):
    items: list[Item] = Field(min_length=1, max_length=ITEMS_A_REQUEST)


class Refusal(ResponseModel):
    """Why an item was refused. Those after it were not looked at."""

    index: int = Field(description="Its place among the request's items, from 0")
    code: str = Field(description="As in a problem document")
    detail: str
    retry_after: float | None = None


class Verdict(ResponseModel):
    refusal: Refusal | None = None


class Receipt(Verdict):
    ids: list[str] = Field(description="The job of each item before the refusal, or of all")


class BatchEntry(NamedTuple):
    """A job of a batch, ready to send."""

    position: int
    job: str  # JSON, as from `job_json`
    occurrence: int  # tells equal jobs apart, so that sending one again does not double it
    rerun: int = 0


def job_json(spec: JobSpec) -> str:
    return spec.model_dump_json(exclude_unset=True, by_alias=True)


def check_repeatable(spec: JobSpec, repeat: int) -> None:
    if spec.idempotency_key and repeat > 1:
        raise InvalidRequest("a job with an `idempotency_key` runs only once, so it cannot be repeated")
    if spec.name and repeat > 1:
        raise InvalidRequest("a `name` stands for one job, so a job that has one cannot be repeated")
    if spec.supersede and repeat > 1:
        raise InvalidRequest("a job with `supersede` cannot be repeated, as each run would cancel the last")


def unknown_name(name: str, known: Iterable[str]) -> str:
    """The message for a parent that is not in the batch."""
    names = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(name[:100].lower(), names, n=1)
    return f"no job is named {name!r:.110}" + (f"; did you mean {names[nearest[0]]!r}?" if nearest else "")


def in_requests(entries: Iterable[BatchEntry]) -> Iterator[list[BatchEntry]]:
    """Split into lists that each fit in one request."""
    some: list[BatchEntry] = []
    size = 0
    for entry in entries:
        length = len(entry.job.encode())
        if some and (len(some) == ITEMS_A_REQUEST or size + length > _REQUEST_BYTES):
            yield some
            some, size = [], 0
        some.append(entry)
        size += length
    if some:
        yield some


def error_of(refusal: Refusal) -> SandfleetError:
    return BY_CODE.get(refusal.code, SandfleetError)(refusal.detail, retry_after=refusal.retry_after)
