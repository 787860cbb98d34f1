"""Artifacts that a rule holds are not delivered until someone approves them."""

import asyncio

from tests.support.stand_in import eventually


async def test_a_download_of_held_artifacts_exits_125_until_they_are_approved(
    cluster, connect, worker, tmp_path
):
    api = await connect("acme", policy={"hold": [{"what": "artifacts", "reason": "customer data"}]})
    approver = await connect("acme", ["approve"])

    def cli(*words):
        return asyncio.create_task(asyncio.to_thread(cluster.cli, *words, token=api.token.token))

    async def submitted():
        return (await api.json("GET", "/v1/jobs"))["jobs"]

    running = cli("run", "--artifact", "report", "--out", str(tmp_path), "true")
    await worker.run(job := (await eventually(submitted))[0]["id"], artifacts={"report": b"data"})
    done = await running
    assert (done.returncode, list(tmp_path.iterdir())) == (125, [])
    assert b"are held: customer data" in done.stderr

    await approver.json("POST", f"/v1/jobs/{job}/approve")
    done = await cli("artifacts", job, "--out", str(tmp_path))
    assert (done.returncode, (tmp_path / "report").read_bytes()) == (0, b"data")
