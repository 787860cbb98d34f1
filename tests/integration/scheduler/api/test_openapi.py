"""/openapi.json is valid, and the server does what it says, by all the checks of schemathesis.

The fleet here has no worker but a stand-in, which reads no queue. So nothing can dial a generated webhook,
fetch a generated input or run a generated command.
"""

import hashlib
from functools import partial

import pytest
from openapi_spec_validator import validate

from tests.support.schemathesis import run_schemathesis
from tests.support.stand_in import StandIn

# A run in which these never succeed has tested only refusals.
CORE = {"submit_job", "get_job", "get_logs", "get_artifact", "create_sandbox", "build_template", "set_tenant"}
# Their items are jobs, all of whose edges `submit_job` meets already.
SLOW_TO_COVER = """
[[operations]]
include-operation-id = ["check_jobs", "add_to_batch"]
phases.coverage.enabled = false
"""


@pytest.fixture
async def stored(operator, connect, fleet):
    """One of each kind of object, as the values of path parameters."""
    worker = await StandIn(fleet).join(network=True)
    await operator.upload(b"data")
    job = await operator.submit(artifacts=["out"])
    attempt, snapshot = await worker.claim(job), fleet.ledger.snapshots.new_id()
    await fleet.ledger.snapshots.publish(job, attempt.claim.token, snapshot, "0" * 64, [])
    await attempt.write(b"hello")
    await attempt.end(artifacts={"out": b"data"})
    for _ in range(2):
        await worker.build(operator, "app")
    sandbox = (await operator.json("POST", "/v1/sandboxes", json={}))["id"]
    await operator.json("DELETE", f"/v1/sandboxes/{sandbox}")
    await operator.json("PUT", "/v1/secrets/KEY", json={"value": "hunter2"})
    await worker.run(spare := await operator.submit())
    return {
        "job_id": job,
        "spare_job": spare,
        "path": "out",
        "sha256": hashlib.sha256(b"data").hexdigest(),
        "sandbox_id": sandbox,
        "snapshot_id": snapshot,
        "batch_id": (await operator.json("POST", "/v1/batches", json={}))["id"],
        "template": "app",
        "secret": "KEY",
        "name": worker.name,
        "token_id": (await connect("default")).token.id,
    }


async def test_a_generator_finds_only_the_command_of_a_job_required(operator):
    schemas = (await operator.json("GET", "/openapi.json"))["components"]["schemas"]
    job = schemas["JobSpec-Input"]
    assert [name for name, field in job["properties"].items() if "default" in field] + job["required"] == [
        "command"
    ]
    assert job["properties"]["cpus"]["x-default"] == 1
    assert schemas["JobStatus"]["properties"]["attempts"]["default"] == 0


async def test_the_description_is_valid_and_leaves_nothing_out(operator):
    description = await operator.json("GET", "/openapi.json")
    validate(description)
    operations = [each for path in description["paths"].values() for each in path.values()]
    assert len({each["operationId"] for each in operations}) == len(operations)
    for operation in operations:
        assert operation["description"]
        assert "400" in operation["responses"]  # any request's head can be too long
        for status, response in operation["responses"].items():
            if status.startswith("2") and status != "204":
                assert all(each.get("schema") for each in response["content"].values()), operation[
                    "operationId"
                ]


async def test_a_wrong_method_is_told_the_right_ones(operator):
    for path, methods in {
        "/v1/jobs": "GET, POST",
        "/v1/jobs/wait": "POST",
        "/v1/secrets/A": "PUT, DELETE",
    }.items():
        response = await operator.patch(path)
        assert (response.status_code, response.headers["allow"]) == (405, methods)


@pytest.mark.full
def test_schemathesis_finds_no_fault_at_the_edges(cluster, operator, stored, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(SLOW_TO_COVER)
    server = cluster.servers[0].url, operator.token.token
    phases = "--phases", "examples,coverage"
    assert run_schemathesis(*server, stored, tmp_path, *phases, "--exclude-path", "/v1/prune") >= CORE
    # By itself and last, since it deletes what the others read.
    assert "prune" in run_schemathesis(*server, stored, tmp_path, *phases, "--include-path", "/v1/prune")


@pytest.mark.full
@pytest.mark.parametrize("phases", ["coverage", "fuzzing"])
def test_schemathesis_finds_no_fault_in_a_long_run(cluster, operator, stored, tmp_path, phases):
    server = cluster.servers[0].url, operator.token.token
    flags = ("--phases", phases, "--max-examples", "100", "--continue-on-failure")
    assert "submit_job" in run_schemathesis(*server, stored, tmp_path, *flags)


@pytest.mark.full
def test_schemathesis_finds_no_fault_in_sequences_of_requests(cluster, operator, stored, tmp_path):
    run = partial(run_schemathesis, cluster.servers[0].url, operator.token.token, stored, tmp_path)
    flags = "--phases", "stateful", "--max-examples", "100", "--continue-on-failure"
    # Jobs by themselves first, as few sequences among all routes reach one. Schemathesis begins none with
    # `submit_job`, so it has the ids from a listing.
    of_jobs = run(*flags, "--include-path-regex", "^/v1/jobs")
    assert of_jobs & {"get_job", "get_job_spec", "get_logs"}
    assert run(*flags) > of_jobs
