import asyncio
import hashlib

import pytest

from sandfleet_store.ledger.leases.attempts import Outcome
from tests.support.processes import scaled
from tests.support.stand_in import StandIn

MIB = 2**20
JSON = {"content-type": "application/json"}
UPLOAD = "/v1/uploads/" + "0" * 64


@pytest.mark.parametrize(
    ("body", "status", "says"),
    [
        (b"", 422, "must be a JSON object"),
        (b"[]", 422, "must be a JSON object"),
        (b'{"command": ', 422, "not valid JSON"),
        (b'{"command": "\xff"}', 400, "parsing the body"),
        pytest.param(b"[" * 100_000, 400, "parsing the body", id="deep"),
        (b"{}", 422, "command: is required"),
        (b'{"command": "x", "memroy": 1}', 422, "did you mean 'memory'?"),
        (b'{"command": "x", "timeout": NaN}', 422, "not a duration"),
        (b'{"command": "x", "cpus": 1e999}', 422, "cpus"),
        (b'{"command": "x", "labels": {"\\ud800": "\\ud800"}}', 422, "labels"),
        (b'{"command": "x", "\\ud800": 1}', 422, "unknown field"),
        (b'{"command": "x", "template": "bsae"}', 422, "base"),
        (b'{"command": "x", "secrets": ["A"]}', 422, "has no secret A"),
        (b'{"command": "x", "stdin": {"source": "upload:' + b"0" * 64 + b'"}}', 422, "there is no upload"),
    ],
)
async def test_a_bad_job_gets_a_problem_and_is_not_stored(api, body, status, says):
    assert says in await api.refusal(status, "POST", "/v1/jobs", content=body, headers=JSON)
    assert (await api.json("GET", "/v1/jobs"))["jobs"] == []


async def test_bad_paths_and_parameters_get_problems(api):
    job = f"/v1/jobs/{await api.submit()}"
    for status, method, path, says in [
        (404, "GET", "/v1/nothing", "/v1/nothing"),
        (405, "PUT", job, "Method Not Allowed"),
        (404, "GET", "/v1/jobs/%00%ff?wait=1", "no job has the id"),
        (404, "POST", "/v1/jobs/job_1/cancel", "no job has the id"),
        (422, "GET", f"{job}?wait=301", "wait"),
        (422, "GET", f"{job}?wait=nan", "wait"),
        (404, "GET", f"{job}/logs?attempt=2", "has no attempt 2"),
        (422, "GET", f"{job}/logs?cursor=x", "cursor"),
        (404, "GET", f"{job}/artifacts/out", "is queued"),
        (422, "GET", "/v1/jobs?state=done", "state"),
        (422, "GET", "/v1/jobs?label=a", "NAME=VALUE"),
    ]:
        assert says in await api.refusal(status, method, path)
    assert "Content-Type" in await api.refusal(422, "POST", "/v1/jobs", data={"command": "true"})


@pytest.mark.parametrize("chunked", [False, True], ids=["declared", "chunked"])
@pytest.mark.parametrize(("route", "limit"), [("POST /v1/jobs", MIB), (f"PUT {UPLOAD}", 2 * MIB)])
async def test_a_body_past_its_limit_is_refused_before_it_ends(api, fleet, route, limit, chunked):
    reader, writer = await asyncio.open_connection(api.base_url.host, api.base_url.port)
    framing = "transfer-encoding: chunked" if chunked else f"content-length: {limit + 1}"
    head = [f"{route} HTTP/1.1", "host: fleet.test", f"authorization: Bearer {api.token.token}", framing]
    writer.write("\r\n".join([*head, "", ""]).encode())
    if chunked:
        writer.write(b"%x\r\n%s\r\n" % (limit + 1, b" " * (limit + 1)))
    try:
        answer = await asyncio.wait_for(reader.readuntil(b"}"), scaled(60))
    finally:
        writer.close()
    assert answer.startswith(b"HTTP/1.1 413")
    assert b"limit of %dM" % (limit // MIB) in answer
    assert [found async for found in fleet.store.list()] == []


async def test_bodies_at_the_stated_limits_are_taken(api):
    limits = await api.json("GET", "/v1/limits")
    assert limits == {"body": MIB, "upload": 2 * MIB}
    await api.json("POST", "/v1/jobs", content=b'{"command": "true"}'.ljust(MIB), headers=JSON)
    for data in (bytes(2 * MIB), b""):
        assert await api.upload(data) == "upload:" + hashlib.sha256(data).hexdigest()


async def test_an_upload_must_match_its_hash(api):
    assert "SHA-256 is" in await api.refusal(422, "PUT", UPLOAD, content=b"other")
    await api.refusal(404, "GET", UPLOAD)


async def test_a_full_queue_is_a_429_until_a_job_leaves_it(api, connect):
    limited = await connect("limited", max_queued=3)
    answers = await asyncio.gather(*(limited.post("/v1/jobs", json={"command": "true"}) for _ in range(8)))
    assert sorted(answer.status_code for answer in answers) == [201] * 3 + [429] * 5
    assert {answer.headers["retry-after"] for answer in answers if answer.is_error} == {"2"}
    await api.submit()
    accepted = next(answer for answer in answers if answer.is_success)
    await limited.json("POST", accepted.headers["location"] + "/cancel")
    await limited.submit()


async def test_a_job_outside_its_tenants_rules_is_forbidden(connect):
    tenant = await connect("ruled", max_priority="normal", max_cpus=2, max_memory="1G")
    await tenant.submit(priority=50, cpus=2, memory="1G")
    for fields, says in [
        ({"priority": 51}, "priorities up to 50, not 51"),
        ({"cpus": 3}, "at most 2 CPUs"),
        ({"memory": 1025}, "at most 1G of memory"),
    ]:
        assert says in await tenant.refusal(403, "POST", "/v1/jobs", json={"command": "true", **fields})


async def test_changing_one_rule_keeps_the_others(operator):
    await operator.json("PATCH", "/v1/tenants/acme", json={"max_cpus": 2, "max_memory": "1G"})
    rules = await operator.json("PATCH", "/v1/tenants/acme", json={"weight": 3, "max_cpus": None})
    assert (rules["weight"], rules["max_cpus"], rules["max_memory"]) == (3, None, 1024)


async def test_a_job_that_no_host_could_run_waits_with_none_online_and_is_refused_with_one(api, fleet):
    early = await api.submit(cpus=9)
    assert (await api.job(early))["waiting"] == "no worker is online"
    worker = await StandIn(fleet).join()
    detail = await api.refusal(422, "POST", "/v1/jobs", json={"command": "true", "cpus": 9})
    assert "it needs 9 CPUs, and the largest worker has 8 CPUs" in detail
    assert (await api.job(early))["waiting"].startswith("no worker that is online can run it")
    await worker.run(await api.submit(), outcome=Outcome("failed", exit_code=1))
    await worker.leave()
    assert (await api.job(await api.submit(cpus=9)))["waiting"] == "no worker is online"
