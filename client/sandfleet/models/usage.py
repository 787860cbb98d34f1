"""What tenants have used, for billing."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from pydantic import Field

from ..errors import InvalidRequest
from .results import ResponseModel
from .spec.units import LONGEST_TEXT, parse_duration

LABEL = "label:"
ALL_TENANTS = "*"
MOST_ROWS = 50_000  # of a page
GROUPING = r"^(day|template|tenant|label:[^\x00]{1,256})$"
_EPOCH, _LAST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


class UsageTotals(ResponseModel):
    cpu_seconds: float = Field(description="Of the host's CPUs, for the VMs")
    memory_gib_seconds: float = Field(description="The VMs' `memory`, times the time for which they ran")
    stored_gib_days: float = Field(
        description="The bytes kept in the object store, by time. They have no template and no labels"
    )
    stored_bytes: int = Field(description="What runs added to the object store")
    sent_bytes: int = Field(description="From the guests to the network")
    received_bytes: int
    runs: int = Field(description="Attempts of jobs, graders and builds, starts of sandboxes, and resumes")


class UsageRow(UsageTotals):
    key: str | None = Field(description="Null for all that lacks the label, or has no template")


class UsageReport(ResponseModel):
    since: datetime = Field(description="The start of the first hour that it covers")
    until: datetime = Field(description="The end of the last")
    by: str
    tenant: str | None = Field(description="Null if it covers all tenants")
    rows: list[UsageRow] = Field(description="In the order of their keys, with null last")
    total: UsageTotals = Field(description="Of all pages")
    next: str | None = Field(None, description="Pass as `cursor` for further rows; null on the last page")


def check_grouping(by: str) -> None:
    if not (isinstance(by, str) and re.fullmatch(GROUPING, by)):
        raise InvalidRequest(f"by: {by!r:.70} is no grouping; use day, template, tenant or label:KEY")


def parse_time(name: str, text: str, now: datetime) -> datetime:
    """A month, a day or a time, in UTC unless it names its zone; a Unix time; or a duration before `now`."""
    with suppress(ValueError, OverflowError):
        if len(text) <= LONGEST_TEXT and _EPOCH <= (moment := _moment(text, now)) <= _LAST:
            return moment.astimezone(UTC)
    raise InvalidRequest(
        f"{name}: {text!r:.70} is not a time since 1970; "
        "write it like 2027-01, 2027-01-31, 2027-01-31T09:00Z, or 7d for a week ago"
    )


def _moment(text: str, now: datetime) -> datetime:
    if re.fullmatch(r"[0-9]{10}(\.[0-9]*)?", text):
        return _EPOCH + timedelta(seconds=float(text))
    if text.endswith(tuple("dhms")):
        return now - timedelta(seconds=parse_duration(text))
    moment = datetime.fromisoformat(f"{text}-01" if re.fullmatch(r"[0-9]{4}-[0-9]{2}", text) else text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
