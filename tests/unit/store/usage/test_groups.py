"""A day's summary and a page of groups stay small, and never give a wrong sum."""

import random
from collections import Counter

import pytest

from sandfleet import InvalidRequest
from sandfleet_store.ledger.accounts.amounts import Amounts
from sandfleet_store.ledger.accounts.meters import HourRow
from sandfleet_store.usage.segments import DaySummary, Segment
from sandfleet_store.usage.totals import GroupPage

ONE = Amounts(runs=1)


def stored(summary):
    return Segment.decode(Segment.encode(summary, []), "a segment").summary


def test_a_summary_gives_up_a_label_with_many_values_and_keeps_the_others():
    summary = DaySummary()
    for part in range(3):
        labels = ({"task": f"{part}-{i}".ljust(500), "customer": f"c{i % 2}"} for i in range(600))
        summary.add(HourRow(0, "base@1", each, ONE) for each in labels)
        summary = stored(summary)
    assert summary.groups("label:task") is None
    assert summary.groups("label:customer") == {name: [*Amounts(runs=900)] for name in ("c0", "c1")}
    assert summary.groups("label:unused") == {}


def test_a_summary_of_very_many_label_names_does_not_deny_those_that_it_left_out():
    summary = DaySummary()
    summary.add(HourRow(0, "base@1", {f"name{i}": "x"}, ONE) for i in range(1000))
    summary = stored(summary)
    assert len(summary.groupings) == 128
    assert (summary.groups("label:name0"), summary.groups("label:name999")) == ({"x": [*ONE]}, None)


def test_a_segment_has_each_key_with_its_row():
    labels = [{"a": "1", "ab": "2"}, {}, {"ab": "3", 'a",\n': "4"}]
    rows = [HourRow(hour, "base@1", each, tuple(Amounts(hour))) for hour, each in enumerate(labels)]
    segment = Segment.decode(Segment.encode(DaySummary(), rows), "a segment")
    assert segment.table("label:ab") == ([0, 1, 2], [row.amounts for row in rows], [0, 2], ["2", "3"])
    assert [segment.table(f"label:{name}").keys for name in ("a", 'a",\n', "b")] == [["1"], ["4"], ()]


def test_pages_have_each_key_once_and_whole_in_whatever_order_it_comes():
    chance = random.Random(1)
    keys = [chance.choice(["", str(chance.randrange(60))]) for _ in range(400)]
    rows, after = [], None
    for _ in range(9):
        page = GroupPage(7, after)
        for key in keys:
            page.add(Amounts(runs=2), [(key, ONE)])
        found, after = page.finish()
        rows += [(key, amounts.runs) for key, amounts in found]
    assert (rows, after) == ([*sorted(Counter(keys).items()), (None, 400)], None)


def test_a_page_of_long_keys_ends_by_its_size():
    page = GroupPage(50_000)
    page.add(Amounts(runs=4000), [(f"{i:04}" + "😀" * 1020, ONE) for i in range(4000)])
    rows, after = page.finish()
    assert 0 < sum(len(key.encode()) for key, _ in rows) < 12 << 20
    assert after == rows[-1][0]


@pytest.mark.parametrize(("most", "length"), [(100_000, 6), (8192, 4096)], ids=["many", "long"])
@pytest.mark.parametrize("after", [None, "z"])
def test_a_report_is_refused_as_soon_as_it_meets_one_key_too_many(most, length, after):
    page, keys = GroupPage(10, after), [(f"{i:0{length}}", ONE) for i in range(most + 1)]
    page.add(Amounts(runs=most), keys[:-1])
    page.add(ONE, keys[:1])
    with pytest.raises(InvalidRequest, match="may have 100,000 rows, with 32 MiB of keys"):
        page.add(ONE, keys[-1:])
