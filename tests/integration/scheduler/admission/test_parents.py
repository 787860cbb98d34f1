"""Parents through HTTP: by id and by name, of other tenants, in the archive, and kept from retention."""

import pytest

from sandfleet_scheduler.scheduling.removal import Pruner
from sandfleet_store.ledger.leases.attempts import Outcome
from tests.support.stand_in import retention

FAILED = Outcome("failed", exit_code=1)


def taking(job):
    return [{"source": f"job://{job}/out", "path": "in"}]


async def add(api, *jobs):
    batch = (await api.json("POST", "/v1/batches", json={"name": "pipeline"}))["id"]
    items = [{"job": {"command": "true", **job}, "occurrence": 0} for job in jobs]
    return await api.json("POST", f"/v1/batches/{batch}/jobs", json={"items": items})


async def test_a_waiting_job_says_what_for(api):
    parents = [await api.submit(group="g") for _ in range(5)]

    async def waiting(**fields):
        return (await api.job(await api.submit(**fields)))["waiting"]

    assert await waiting(needs=parents[:1]) == f"waiting for job {parents[0]}"
    assert (await waiting(needs=parents)).endswith(" and 2 more")
    assert (
        await waiting(group="g") == f"waiting for the group g, which {parents[0]} has, and 4 more ahead of it"
    )
    assert (await waiting(delay="1h")).startswith("waiting for its delay, which ends in 3")


@pytest.mark.parametrize("how", [lambda job: {"needs": [job]}, lambda job: {"inputs": taking(job)}])
async def test_a_job_of_another_tenant_or_a_name_outside_a_batch_is_no_parent(api, connect, how):
    foreign = await (await connect("other")).submit()
    assert "no job has the id" in await api.refusal(
        404, "POST", "/v1/jobs", json={"command": "x", **how(foreign)}
    )
    assert "jobs of a batch" in await api.refusal(
        422, "POST", "/v1/jobs", json={"command": "x", **how("build")}
    )


async def test_groups_and_volumes_of_one_name_are_each_tenants_own(api, connect):
    same = {"group": "g", "supersede": True, "volumes": [{"name": "v", "path": "v"}]}
    first, other = await api.submit(**same), await connect("other")
    await other.refusal(404, "GET", "/v1/volumes/v")
    second = await other.submit(**same)
    assert (await api.job(first))["state"] == "queued"
    assert [each["holder"] for each in (await other.json("GET", "/v1/volumes"))["volumes"]] == [second]


async def test_names_stand_for_earlier_items_and_a_change_reaches_all_that_depend_on_it(api):
    def pipeline(lint):
        first = {"name": "build", "after": "freeze", "memory": 256}, {"name": "lint", "command": lint}
        return *first, {"name": "test", "from": "build"}, {"needs": ["test"], "inputs": taking("lint")}

    check = {"items": [{"job": {"command": "true", **job}} for job in pipeline("a")]}
    assert (await api.json("POST", "/v1/jobs/check", json=check))["refusal"] is None
    build, lint, test, last = (await add(api, *pipeline("a")))["ids"]
    assert ((await api.job(last))["needs"], (await api.job(test))["memory"]) == ([test, lint], 256)
    again = (await add(api, *pipeline("b")))["ids"]
    assert [new == old for new, old in zip(again, (build, lint, test, last), strict=True)] == [
        True,
        False,
    ] * 2
    receipt = await add(api, {"needs": ["lint"]}, {"needs": ["later"]}, {"name": "later"})
    assert (await api.job(receipt["ids"][0]))["needs"] == [again[1]]
    assert (receipt["refusal"]["index"], "'later'" in receipt["refusal"]["detail"]) == (1, True)


async def test_an_archived_parent_decides_and_outlasts_its_time_while_a_child_needs_its_artifacts(
    api, fleet, worker
):
    await worker.run(parent := await api.submit(), outcome=FAILED, artifacts={"out": b"kept"})
    assert await retention(fleet, archive_after=0).archive() == 1
    assert (await api.job(await api.submit(needs=[parent])))["skipped"]
    child = await api.submit(inputs=taking(parent), when="failure", delay="1h")
    await retention(fleet, keep_jobs=0.001).expire()
    assert "takes the artifacts" in await api.refusal(409, "DELETE", f"/v1/jobs/{parent}")
    await Pruner(fleet, "acme", "somebody").prune(0)
    assert await fleet.ledger.accounts.archives("acme", "-inf", "+inf"), "they still count"
    assert (await api.get(f"/v1/jobs/{parent}/artifacts/out")).content == b"kept"
    await api.json("POST", f"/v1/jobs/{child}/cancel")
    await retention(fleet, keep_jobs=0.001).expire()
    await api.refusal(404, "GET", f"/v1/jobs/{parent}")


async def test_a_rule_on_artifacts_holds_a_job_that_could_pass_files_on_through_a_volume(connect):
    api = await connect("ruled", policy={"hold": [{"what": ["artifacts"], "reason": "export"}]})

    async def state(**mount):
        return (await api.job(await api.submit(volumes=[{"name": "v", "path": "v", **mount}])))["state"]

    assert [await state(), await state(mode="read_only"), await state(mode="cache", save=False)] == [
        "held",
        "queued",
        "queued",
    ]


async def test_a_tenant_whose_volumes_fill_its_quota_can_read_them_but_not_write(cluster, connect):
    api = await connect("full", max_snapshot_size=1)
    job = {"command": "true", "volumes": [{"name": "v", "path": "v"}]}
    await api.submit(**job)
    with cluster.redis.client() as redis:
        redis.hset("sf:tenant:full", "snapshot_bytes", 2**20)
    assert "fill its quota" in await api.refusal(403, "POST", "/v1/jobs", json=job)
    await api.submit(volumes=[{"name": "v", "path": "v", "mode": "read_only"}])
