"""Scores and reruns in a batch, through the command and the SDK, against a real server."""

import json
from xml.etree import ElementTree

import pytest

from sandfleet import AsyncClient


def graded(scores, **labels):
    return {"command": f"solve {scores}", "grade": f"score {scores}", "labels": labels}


async def test_a_summary_keeps_first_tries_apart_from_reruns_and_the_server_agrees(
    desk, puppet, cluster, api
):
    desk.write(graded("1", level="easy"), graded("0 1", level="easy"), graded("0.5 0 1"), graded("null 1"))
    said = await desk.run("--group-by", "level", "--json", code=125)
    first = json.loads(desk.stdout)
    stats = first["scores"]["overall"]["score"]
    assert (stats["mean"], stats["stderr"], stats["nulls"]) == (0.5, pytest.approx(0.5 / 3**0.5), 1)
    assert (first["pass_at"], first["reruns"], first["undelivered"]) == (None, None, 1)
    assert "score: 0.5 ± 0.29 of 3, pass@1 33.3%, 1 null (0.375 if those count as 0)" in said
    assert "level=easy score: 0.5 ± 0.5 of 2" in said

    said = await desk.run("--group-by", "level", "--rerun", "failed", "--json", "--junit", "junit.xml")
    again = json.loads(desk.stdout)
    assert (again["scores"], again["counts"]) == (first["scores"], first["counts"])
    assert (again["reruns"]["jobs"], again["reruns"]["scores"]["overall"]["score"]["mean"]) == (3, 0.75)
    assert "score at the first try: 0.5" in said
    assert "score after reruns: 0.75" in said
    tries = [(1, 0, 1), (2, 0, 0), (2, 1, 1), (3, 0, 0.5), (3, 1, 0), (4, 0, None), (4, 1, 1)]
    assert desk.results("line", "rerun", "score") == tries
    assert len(ElementTree.parse(desk.folder / "junit.xml").findall(".//testcase")) == 7

    async with AsyncClient(cluster.servers[0].url, token=api.token.token) as fleet:
        found = (await fleet.batch_scores(first["batch"], group_by="level")).model_dump()
    assert (found["first"], found["latest"]) == (again["scores"], again["reruns"]["scores"])
    assert (found["jobs"], found["reruns"], found["partial"]) == (7, 3, False)

    await desk.run()
    assert (desk.results("line", "rerun", "score"), puppet.started.total()) == (tries, 14)
    await desk.run("--rerun", "failed")
    assert desk.results("line", "rerun", "score") == [*tries[:5], (3, 2, 1), *tries[5:]]


async def test_a_rerun_of_a_step_runs_what_depends_on_it(desk, puppet):
    desk.write(
        {"name": "build", "command": "build"},
        {"name": "test", "command": "flaky", "needs": "build"},
        {"name": "deploy", "command": "deploy", "needs": "test"},
        {"command": "fail", "idempotency_key": "once"},
    )
    await desk.run("--rerun", "failed", code=1)
    assert desk.results("name", "rerun", "state") == [
        ("build", 0, "succeeded"),
        ("test", 0, "failed"),
        ("test", 1, "succeeded"),
        ("deploy", 0, "cancelled"),
        ("deploy", 1, "succeeded"),
        (None, 0, "failed"),
    ]
    await desk.run("--rerun", "failed", code=1)
    assert puppet.started == {"build": 1, "flaky": 2, "deploy": 1, "fail": 1}


@pytest.mark.full
async def test_a_round_of_reruns_that_was_cut_short_is_completed_before_the_next(desk, puppet):
    desk.write("fail a", "fail b")
    await desk.run("--repeat", "2", "--rerun", "failed", code=1)
    desk.out.write_text("".join(desk.out.read_text().splitlines(keepends=True)[:-1]))
    await desk.run("--repeat", "2", "--rerun", "failed", "--group-by", "none", "--json", code=1)
    assert desk.results("line", "repeat", "rerun") == [
        (a, b, c) for a in (1, 2) for b in (1, 2) for c in (0, 1)
    ]
    assert (puppet.started.total(), json.loads(desk.stdout)["pass_at"]) == (8, {"1": 0, "2": 0})


@pytest.mark.full
async def test_flags_and_lines_make_one_grade(desk, puppet, fleet):
    (desk.folder / "tests").mkdir()
    desk.write({"command": "a", "grade": "score 1"}, {"command": "b", "grade": {"timeout": 5}}, "c")
    await desk.run("--grade", "score 0 0", "--grade-input", "tests", "--grade-timeout", "1m")
    records = [await fleet.ledger.jobs.find(None, job, whole=True) for job in desk.results("id")]
    grades = [json.loads(each.spec)["grade"] for each in records]
    assert [(each["timeout"], each["inputs"][0]["path"]) for each in grades] == [
        (60, "tests"),
        (5, "tests"),
        (60, "tests"),
    ]
    assert desk.results("score") == [1, 0, 0]
