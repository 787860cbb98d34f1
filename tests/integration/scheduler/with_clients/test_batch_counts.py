"""A batch that runs again counts each item once, by its last run."""

import json

import pytest

from tests.support.cluster import sandfleet


async def counts(api):
    [batch] = (await api.json("GET", "/v1/batches"))["batches"]
    listed = (await api.json("GET", "/v1/jobs", params={"batch": batch["id"], "counted": True}))["jobs"]
    assert sorted(job["state"] for job in listed) == sorted(
        state for state, count in batch["counts"].items() for _ in range(count)
    )
    assert batch["total"] == len(listed)
    return batch["counts"], batch["replaced"]


async def test_the_lines_that_were_mended_replace_those_that_failed(desk, puppet, api):
    passing = [f"pass {n}" for n in range(15)]
    desk.write(*passing, *(f"fail {n}" for n in range(5)))
    await desk.run(code=1)
    assert await counts(api) == ({"succeeded": 15, "failed": 5}, 0)
    desk.write(*(f"mended {n}" for n in range(5)), *passing)
    assert "continuing batch" in await desk.run()
    assert await counts(api) == ({"succeeded": 20}, 5)


@pytest.mark.full
async def test_a_rerun_stands_for_its_item_also_when_the_batch_is_continued(desk, puppet, api):
    desk.write(
        {"name": "build", "command": "flaky"},
        {"name": "test", "command": "test", "needs": "build"},
        "fail always",
        "pass",
    )
    await desk.run("--rerun", "failed", code=1)
    assert await counts(api) == ({"succeeded": 3, "failed": 1}, 3)
    await desk.run(code=1)
    assert await counts(api) == ({"succeeded": 3, "failed": 1}, 3)
    await desk.run("--rerun", "failed", code=1)
    assert await counts(api) == ({"succeeded": 3, "failed": 1}, 4)
    assert sandfleet("batches", env=desk.env, check=True).stdout.split(b"\n")[1].split()[-5:] == [
        *(b"4", b"3", b"succeeded,", b"1", b"failed")
    ]


@pytest.mark.full
async def test_a_step_that_follows_an_errored_one_counts_once(desk, puppet, api):
    desk.write({"name": "build", "command": "fault"}, {"command": "test", "needs": "build"})
    await desk.run(code=125)
    puppet.healed = True
    await desk.run()
    assert await counts(api) == ({"succeeded": 2}, 2)


@pytest.mark.full
async def test_the_servers_scores_leave_out_lines_that_the_file_has_lost(desk, puppet, api):
    desk.write({"command": "a", "grade": "score 1"}, {"command": "b", "grade": "score 0"})
    await desk.run()
    desk.write({"command": "a", "grade": "score 1"}, {"command": "b", "grade": "score 0.5"})
    await desk.run("--json")
    summary = json.loads(desk.stdout)
    found = await api.json("GET", f"/v1/batches/{summary['batch']}/scores")
    assert (found["first"], found["jobs"], found["partial"]) == (summary["scores"], 2, False)
    assert found["first"]["overall"]["score"]["mean"] == 0.75


@pytest.mark.full
async def test_a_line_counts_also_when_its_key_gives_it_a_job_that_errored(desk, puppet, api):
    desk.write({"command": "fault", "idempotency_key": "once"}, "pass")
    for _ in range(2):
        await desk.run(code=125)
        assert await counts(api) == ({"errored": 1, "succeeded": 1}, 0)


@pytest.mark.full
async def test_the_servers_scores_go_back_with_a_parent_that_was_changed_back(desk, puppet, api):
    for build, mean in (("first", 1), ("second", 0), ("first", 1)):
        desk.write(
            {"name": "build", "command": build}, {"command": "a", "needs": "build", "grade": "score 1 0"}
        )
        await desk.run("--json")
        summary = json.loads(desk.stdout)
        found = await api.json("GET", f"/v1/batches/{summary['batch']}/scores")
        assert summary["scores"]["overall"]["score"]["mean"] == mean
        assert (found["first"], found["jobs"], found["partial"]) == (summary["scores"], 1, False)


@pytest.mark.full
async def test_a_parent_that_is_changed_back_leaves_the_reruns_under_the_other_behind(desk, puppet, api):
    for build, first, latest in (("first", 1, None), ("second", 0, 0), ("first", 1, None)):
        desk.write(
            {"name": "build", "command": build}, {"command": "a", "needs": "build", "grade": "score 1 0 0"}
        )
        await desk.run("--json", "--rerun", "failed")
        found = await api.json("GET", f"/v1/batches/{json.loads(desk.stdout)['batch']}/scores")
        means = [found[tries] and found[tries]["overall"]["score"]["mean"] for tries in ("first", "latest")]
        assert means == [first, latest]
