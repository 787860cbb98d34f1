"""Which hours a report of usage covers."""

from datetime import UTC, datetime

import pytest

from sandfleet.errors import InvalidRequest
from sandfleet_scheduler.api.routes.usage import hours_between

NOW, KEEP = datetime(2027, 3, 10, 9, 20, tzinfo=UTC), 400 * 86400


@pytest.mark.parametrize(
    ("since", "until", "first", "end"),
    [
        (None, None, "2027-02-09T00", "2027-03-10T10"),
        (None, "2027-02", "2027-01-02T00", "2027-02-01T00"),
        ("2027-01", "2027-02", "2027-01-01T00", "2027-02-01T00"),
        ("2027-01-31", "2027-02-01T00:00:01", "2027-01-31T00", "2027-02-01T01"),
        ("2027-01-01T00:00+01:00", "2027-01-01T00:00-08:00", "2026-12-31T23", "2027-01-01T08"),
        ("90m", None, "2027-03-10T07", "2027-03-10T10"),
        ("1798761600.5", "1d", "2027-01-01T00", "2027-03-09T10"),
        ("1970-01-01", None, "2026-02-03T00", "2027-03-10T10"),
        ("2020-01", "2020-02", "2026-02-03T00", "2026-02-03T00"),
        ("2030-01", None, "2030-01-01T00", "2030-01-01T00"),
    ],
)
def test_a_span_is_widened_to_hours_and_cut_to_the_retention(since, until, first, end):
    hours = hours_between(since, until, NOW, KEEP)
    shown = [f"{datetime.fromtimestamp(hour * 3600, UTC):%Y-%m-%dT%H}" for hour in (hours.start, hours.stop)]
    assert shown == [first, end]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "yesterday",
        "7",
        "2027",
        "-1d",
        "2027-02-30",
        "0001-01-01T00:00+05:00",
        "9" * 14 + "d",
        "9999-12-31",
    ],
)
def test_what_is_no_time_is_refused(text):
    with pytest.raises(InvalidRequest, match=r"until: .* write it like"):
        hours_between(None, text, NOW, KEEP)


def test_a_span_that_runs_backwards_is_refused():
    with pytest.raises(InvalidRequest, match="later than"):
        hours_between("1d", "2d", NOW, KEEP)
