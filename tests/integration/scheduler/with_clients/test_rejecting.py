"""An approver's `reject`, through both clients and the command line."""

import asyncio
import json

import pytest

from sandfleet import AsyncClient, Conflict, Forbidden


@pytest.fixture(params=["Client", "AsyncClient", "sandfleet"])
async def reject(request, cluster, connect):
    """Gives the status as a dictionary."""
    token = (await connect("acme", ["approve"])).token.token

    async def reject(id, note="", artifacts=False):
        if request.param == "AsyncClient":
            async with cluster.client(token=token, kind=AsyncClient) as fleet:
                return (await fleet.reject(id, note=note, artifacts=artifacts)).model_dump()
        if request.param == "Client":
            with cluster.client(token=token) as fleet:
                return (
                    await asyncio.to_thread(fleet.reject, id, note=note, artifacts=artifacts)
                ).model_dump()
        flags = ["--note", note, "--json", *["--artifacts"] * artifacts]
        return json.loads(cluster.cli("reject", id, *flags, token=token, check=True).stdout)

    return reject


async def test_rejected_work_never_runs_and_rejected_artifacts_never_leave(connect, worker, reject):
    holds = [{"what": ["job", "sandbox"], "labels": {"risky": "yes"}}, {"what": "artifacts"}]
    api = await connect("acme", policy={"hold": holds})
    job = await reject(await api.submit(labels={"risky": "yes"}), note="not today")
    assert (job["state"], job["attempts"], job["reason"].endswith(": not today")) == ("cancelled", 0, True)
    box = await api.json("POST", "/v1/sandboxes", json={"labels": {"risky": "yes"}})
    assert (await reject(box["id"]))["state"] == "destroyed"

    await worker.run(ran := await api.submit(artifacts=["out"]), artifacts={"out": b"data"})
    assert (await reject(ran, artifacts=True))["export"] == "rejected"
    assert "was rejected" in await api.refusal(403, "GET", f"/v1/jobs/{ran}/artifacts/out")


async def test_a_rejection_is_refused_to_the_submitter_and_after_an_approval(cluster, connect):
    api = await connect("acme", ["submit", "approve"], policy={"hold": [{"what": "job"}]})
    job, other = await api.submit(), (await connect("acme", ["approve"])).token.token
    with cluster.client(token=api.token.token) as fleet, pytest.raises(Forbidden, match="someone else"):
        fleet.reject(job)
    with cluster.client(token=other) as fleet:
        fleet.approve(job)
        with pytest.raises(Conflict, match="approved already"):
            fleet.reject(job)
    done = cluster.cli("reject", job, token=other)
    assert (done.returncode != 0, b"approved already" in done.stderr) == (True, True)
    assert (await api.job(job))["state"] == "queued"
