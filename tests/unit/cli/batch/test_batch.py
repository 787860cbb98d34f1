import codecs
from contextlib import closing
from pathlib import Path

import pytest

from sandfleet import InvalidRequest
from sandfleet.models.batches import BatchEntry, in_requests
from sandfleet.models.spec.job import JobSpec
from sandfleet_cli.batch.plan import BatchPlan
from sandfleet_cli.batch.progress import RateEstimate
from sandfleet_cli.options.job import over_defaults
from sandfleet_cli.options.job_file import parse_line, read_jobs

TEXT = '{"command": "é\u2028", "env": {"PORT": 8080, "V": 1.10, "ON": true}}\n\n  \n{"command": "b"}\n'
JOBS = [
    (1, {"command": "é\u2028", "env": {"PORT": "8080", "V": "1.10", "ON": "true"}}),
    (4, {"command": "b"}),
]


def jobs_in(path):
    return [(number, parse()) for number, parse in read_jobs(path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    for text in (TEXT, TEXT.rstrip()):
        (tmp_path / "jobs").write_bytes(text.replace("\n", newline).encode(encoding))
        assert jobs_in(tmp_path / "jobs") == JOBS


def test_joined_files_may_each_have_a_mark(tmp_path):
    (tmp_path / "jobs").write_bytes((codecs.BOM_UTF8 + b'{"command": "b"}\n') * 2)
    assert jobs_in(tmp_path / "jobs") == [(1, {"command": "b"}), (2, {"command": "b"})]


@pytest.mark.parametrize(
    "tail", ['{"command": "é"}'.encode("latin-1"), '{"command": "b"}'.encode("utf-16-le")]
)
def test_another_encoding_is_named_with_its_line(tmp_path, tail):
    (tmp_path / "jobs").write_bytes(b'{"command": "b"}\n' * 5000 + tail)
    with pytest.raises(InvalidRequest, match="jobs, line 5001: not UTF-8"):
        jobs_in(tmp_path / "jobs")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('[{"command": "a"}]', "one whole JSON object"),
        ("{", "one whole JSON object"),
        ("{'command': 'a'}", r"not valid JSON: .* \(column 2\)"),
        ('{"command": "a", "command": "b"}', "'command' is given twice"),
        ('{"a":' * 100_000 + "}", "nested too deeply"),
    ],
    ids=lambda text: text[:24],
)
def test_a_line_that_is_no_job_says_why(line, cause):
    with pytest.raises(InvalidRequest, match=cause):
        parse_line(line, Path("jobs"))


def test_a_line_wins_over_the_flags_and_adds_to_their_lists():
    flags = {"command": ["a"], "timeout": "1m", "cpus": "2", "env": {"A": "1"}, "artifacts": ["x"]}
    line = {"command": ["b"], "timeout": "5m", "cpus": None, "env": {"B": "2"}, "artifacts": "y"}
    merged = {
        "command": ["b"],
        "timeout": "5m",
        "cpus": "2",
        "env": {"A": "1", "B": "2"},
        "artifacts": ["x", "y"],
    }
    assert over_defaults(flags, line) == merged


def test_equal_lines_and_repeats_each_get_an_occurrence_of_their_own():
    with closing(BatchPlan(repeat=2)) as plan:
        for number, command in enumerate("aba", 10):
            plan.add(number - 10, number, JobSpec(command=command))
        entries = list(plan.entries())
        assert [entry.occurrence for entry in entries] == [0, 1, 0, 1, 2, 3]
        assert list(plan.entries(3)) == entries[3:]
        assert [plan.line_of(entry.position) for entry in plan.entries(each_line_once=True)] == [10, 11, 12]


def test_an_idempotency_key_cannot_stand_for_two_jobs():
    with closing(BatchPlan(repeat=1)) as plan, closing(BatchPlan(repeat=2)) as repeated:
        plan.add(0, 7, JobSpec(command="a", idempotency_key="k"))
        with pytest.raises(InvalidRequest, match="line 7 has the same"):
            plan.add(1, 8, JobSpec(command="b", idempotency_key="k"))
        with pytest.raises(InvalidRequest, match="cannot be repeated"):
            repeated.add(0, 1, JobSpec(command="a", idempotency_key="k"))


def test_requests_are_bounded_by_count_and_by_bytes():
    jobs = ["{}"] * 501 + ["é" * 200_000, "é" * 200_000, "x" * 900_000, "{}"]
    assert [len(some) for some in in_requests(BatchEntry(0, job, 0) for job in jobs)] == [500, 2, 1, 1, 1]


def test_the_pace_gives_a_rate_and_the_time_left():
    pace = RateEstimate()
    assert pace.describe(0, 0, 100) == ""
    assert pace.describe(10, 25, 75) == "2.5/s, 0:00:30 left"
    assert pace.describe(100, 50, 3600) == "30.0/min, 2:00:00 left"
