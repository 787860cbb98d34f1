"""From a file with names to a plan, and the lines that follow its steps."""

import json
import random
from contextlib import closing
from types import SimpleNamespace

import pytest

from sandfleet import InvalidRequest
from sandfleet.models.spec.job import JobSpec
from sandfleet.transfer.inputs import draft
from sandfleet_cli.batch import steps
from sandfleet_cli.batch.checks import check_defaults, read_plan
from sandfleet_cli.batch.graph import JobGraph, step_of
from sandfleet_cli.batch.plan import BatchPlan


class Preparer:
    def __init__(self):
        self.prepared = []

    def prepare(self, fields, shared):
        self.prepared.append(JobSpec.parse(draft(fields)[0]))
        return self.prepared[-1]


@pytest.fixture
def fleet():
    return Preparer()


@pytest.fixture
def read(tmp_path, fleet):
    def read(text, name="jobs", repeat=1, **flags):
        (tmp_path / name).write_text(text)
        with closing(BatchPlan(repeat)) as plan:
            graph = read_plan(fleet, tmp_path / name, plan, {"command": "true", **flags}, [])
            return graph, list(plan.in_order())

    return read


def test_parents_go_first_and_results_keep_the_order_and_lines_of_the_file(read, fleet):
    _, items = read(
        "\n# a comment\n"
        "- name: report\n  inputs: job://test:in\n"
        "- command: alone\n"
        "- {name: test, from: build}\n"
        "- name: build\n  after: freeze\n"
        "- command: last\n"
    )
    assert [job.name or job.command for job in fleet.prepared] == ["alone", "build", "test", "report", "last"]
    assert [(item.line, item.position) for item in items] == [(3, 3), (5, 0), (6, 2), (7, 1), (9, 4)]


@pytest.mark.parametrize("seed", range(5))
def test_any_graph_in_any_order_is_sent_parents_first(read, fleet, seed):
    chance = random.Random(seed)
    jobs = [
        {"name": f"j{n}", "needs": [f"j{m}" for m in range(n) if chance.random() < 0.2]} for n in range(30)
    ]
    chance.shuffle(jobs)
    read("\n".join(map(json.dumps, jobs)))
    sent = [job.name for job in fleet.prepared]
    assert sorted(sent) == sorted(job["name"] for job in jobs)
    assert all(sent.index(parent) < sent.index(job["name"]) for job in jobs for parent in job["needs"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "- {name: a, needs: b}\n- {name: b, needs: c}\n- {name: c, inputs: 'job://a'}",
            "2: .*a -> b -> c -> a$",
        ),
        ("- {name: a, needs: a}", "2: a cycle.*: a -> a$"),
        ("- name: Build\n- needs: biuld", "3: no job is named 'biuld'; did you mean 'Build'"),
        ("- inputs: [{source: 'job://x/y'}]", "2: no job is named 'x'$"),
        ("- name: a\n- name: a", "3: line 2 has the name 'a' too"),
        ("- name: a\n- from: a", "3: it starts from 'a', which keeps no VM"),
        ("- name: unit tests", "2: name: 'unit tests' must be"),
        ("- echo hi", "2: each entry must hold the fields of one job"),
    ],
)
def test_a_wrong_name_is_refused_with_its_line_before_any_upload(read, fleet, text, cause):
    with pytest.raises(InvalidRequest, match=f"jobs, line {cause}"):
        read(f"- command: fine\n{text}")
    assert fleet.prepared == []


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("jobs.yaml", "jobs:\n- command: a", "line 1: expected .* a YAML list"),
        ("jobs.yaml", "# nothing", "holds no jobs"),
        ("jobs.jsonl", "- command: a", "line 1: each line must be one whole JSON object"),
    ],
)
def test_a_file_of_another_shape_says_what_is_expected(read, name, text, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read(text, name)


def test_a_file_without_names_keeps_nothing_in_the_graph(read):
    graph, items = read(json.dumps({"needs": "job_" + "0" * 25}) + '\n{"from": null}')
    assert (graph.steps, len(items)) == ({}, 2)


def test_names_and_groups_cannot_be_repeated(read, fleet):
    with pytest.raises(InvalidRequest, match=r"line 2: .* cannot be used with --repeat"):
        read("- command: a\n- name: b", repeat=2)
    assert fleet.prepared == []
    with pytest.raises(InvalidRequest, match="either --group or --repeat"):
        check_defaults({"group": "ci"}, 2)
    with pytest.raises(InvalidRequest, match=r"line 1: .* each run would cancel the last"):
        read("- {group: a, supersede: true}", repeat=2)


def test_the_group_flags_give_each_job_its_own_group_and_leave_a_lines_group_alone(read, fleet):
    read("- name: a\n- command: b\n- group: deploy", group="ci", supersede=True)
    groups = [(job.group, job.supersede) for job in fleet.prepared]
    assert groups == [("ci/a", True), ("ci/#2", True), ("deploy", False)]


def wide_pipeline(status_of, redrawn):
    graph, shards = JobGraph(), [f"s{n}" for n in range(25)]
    tracker = steps.StepTracker(graph, status_of, redrawn=redrawn)
    for place, fields in enumerate([*({"name": name} for name in shards), {"needs": shards}]):
        graph.add(place, step_of(place + 1, fields))
        tracker.submitted(place, str(place))
    return tracker


def test_a_wide_pipeline_is_polled_in_turn_and_fits_the_terminal(monkeypatch, capsys):
    monkeypatch.setattr(steps, "_POLL_EVERY", 0)
    asked = []

    def status_of(job):
        asked.append(job)
        return SimpleNamespace(done=False, state="running" if job == "19" else "queued", waiting=None)

    tracker = wide_pipeline(status_of, redrawn=True)
    tracker.poll()
    tracker.poll()
    assert asked == [str(n) for n in range(20)]
    assert list(tracker.rows(3)) == ["s19: running", "s0: queued", "and 24 more"]
    assert list(tracker.rows(26))[-1] == "line 26: waits for s0, s1, s2 and 22 more"
    assert capsys.readouterr().err == ""


def test_a_failure_shows_the_end_of_its_output_as_text(capsys):
    tracker = wide_pipeline(None, redrawn=True)
    output = "".join(f"{n}\r\n" for n in range(50)) + "\x1b[31mFAILED\x1b[0m \x9b2J\n"
    result = {"id": "0", "state": "failed", "exit_code": 2, "reason": None, "timings": {"run": 1500}}
    tracker.ended(0, {**result, "stdout": output, "stderr": ""}, reused=False)
    assert [line.removeprefix("sandfleet: s0") for line in capsys.readouterr().err.splitlines()] == [
        ": failed in 1.5 s (exit code 2)",
        *(f" | {n}" for n in range(31, 50)),
        r" | FAILED \x9b2J",
        ": for all its output, run `sandfleet logs 0`",
    ]
