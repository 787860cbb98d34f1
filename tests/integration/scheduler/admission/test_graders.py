"""A grader meets the same rules as its job."""

import pytest

from tests.support.stand_in import eventually

NETWORK = {"allow": ["judge.test"]}


@pytest.mark.parametrize(
    ("grade", "status", "cause"),
    [
        ({"command": ["sh"]}, 403, "the program 'sh'"),
        ({"network": {"allow": ["*"]}}, 403, "the destination *"),
        ({"secrets": ["PROD"]}, 403, "the secret PROD"),
        ({"template": "code"}, 403, "the template code@"),
        ({"timeout": "2h"}, 403, "`timeout` may be at most"),
        ({"inputs": [{"source": "s3://others/tests", "path": "t"}]}, 403, "may not read"),
        ({"template": "bsae"}, 422, "Did you mean 'base'"),
    ],
)
async def test_what_a_job_may_not_do_its_grader_may_not(connect, grade, status, cause):
    policy = {"templates": ["base"], "programs": ["true"], "secrets": [], "destinations": [], "timeout": "1h"}
    api = await connect("acme", policy=policy)
    job = {"template": "base", "command": ["true"], "grade": {"command": ["true"], **grade}}
    detail = await api.refusal(status, "POST", "/v1/jobs", json=job)
    assert detail.startswith("grade: ")
    assert cause in detail
    assert (await api.json("GET", "/v1/jobs"))["jobs"] == []


async def test_a_missing_upload_of_the_grader_is_refused_and_only_the_grader_can_read_one(api, worker):
    def job(source):
        return {"command": "true", "grade": {"command": "true", "inputs": [{"source": source, "path": "t"}]}}

    assert "no upload" in await api.refusal(422, "POST", "/v1/jobs", json=job("upload:" + "0" * 64))
    status = await api.json("POST", "/v1/jobs", json=job(await api.upload(b"tests")))
    await (first := await worker.claim(status["id"])).end()
    assert (len(first.claim.uploads), len((await worker.claim(status["grade"]["id"])).claim.uploads)) == (
        0,
        1,
    )


@pytest.mark.parametrize(
    ("rule", "cause"),
    [({"what": "job", "network": True}, ""), ({"what": "artifacts"}, "its grader has a network")],
)
async def test_a_grader_that_needs_an_approval_holds_its_job_and_one_approval_is_for_both(
    connect, fleet, rule, cause
):
    api, approver = await connect("acme", policy={"hold": [rule]}), await connect("acme", ["approve"])
    assert (await api.job(await api.submit(artifacts="out", grade="true")))["state"] == "queued"
    job = await api.job(await api.submit(artifacts="out", grade={"command": "true", "network": NETWORK}))
    assert job["state"] == "held"
    assert cause in job["waiting"]
    await approver.json("POST", f"/v1/jobs/{job['id']}/approve")
    assert (await fleet.ledger.grants.start_conditions(job["grade"]["id"])).approved


async def test_a_grader_in_a_vm_reaches_no_further_than_what_that_started_from(api):
    origin = await api.submit(after="freeze")
    job = {"command": "true", "from": origin, "grade": {"command": "true", "network": NETWORK}}
    await api.json("POST", "/v1/jobs", json=job)
    job["grade"]["sees"] = "files"
    assert "could not reach the destination judge.test" in await api.refusal(
        403, "POST", "/v1/jobs", json=job
    )


async def test_a_job_says_why_its_grader_waits_and_is_removed_with_it(api, worker):
    job = await api.job(await api.submit(grade="true"))
    attempt = await worker.claim(job["id"])
    await attempt.end()

    async def why():
        return "assigned to worker" in ((await api.job(job["id"]))["waiting"] or "")

    await eventually(why)
    await worker.run(job["grade"]["id"], score=1)
    assert (await api.delete(f"/v1/jobs/{job['id']}")).status_code == 204
    await api.refusal(404, "GET", f"/v1/jobs/{job['grade']['id']}")
