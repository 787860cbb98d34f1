"""However large a tenant's requests and records are, one request costs the server and Redis only so much."""

import json
import re
from pathlib import Path

import pytest

from benchmarks.suite.meters import mib
from sandfleet import AsyncClient
from sandfleet.models.batches import Items
from sandfleet.models.secrets import SecretSpec
from sandfleet_scheduler.api.middleware.large_json import MOST_VALUES
from sandfleet_store.ledger.connection import key
from tests.support.raw_http import invalid_bodies
from tests.support.stand_in import retention

MIB = 2**20
JSON = {"content-type": "application/json"}
LARGE = ["echo", *["x" * 125_000] * 8]


@pytest.fixture
def pages(cluster):
    """The entries of each page, none of which may have cost more than a page and its last entry."""

    async def read(api, path, field, **params):
        found = []
        with cluster.redis.client() as redis:
            while params.get("cursor", "") is not None:
                before = redis.info("stats")["total_net_output_bytes"]
                answer = await api.get(path, params=params)
                assert (
                    len(answer.content) < 3.1 * MIB > redis.info("stats")["total_net_output_bytes"] - before
                )
                found.append(answer.json()[field])
                params["cursor"] = answer.json()["next"]
        return found

    return read


async def test_invalid_bodies_of_900_kb_are_refused_in_little_memory(cluster, api):
    pid = cluster.servers[0].pid
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = mib(pid, "status", "VmHWM")
    for name, (path, body) in invalid_bodies().items():
        detail = await api.refusal(
            400 if name == "deep nesting" else 422, "POST", f"/v1{path}", content=body, headers=JSON
        )
        assert not re.search(r"and \d\d+ more", detail), name
    assert mib(pid, "status", "VmHWM") - before < 50


async def test_every_route_that_takes_json_counts_its_values_before_it_parses_them(operator):
    body = json.dumps({"a": [0] * MOST_VALUES})
    for path, operations in (await operator.json("GET", "/openapi.json"))["paths"].items():
        for method, operation in operations.items():
            if "application/json" in operation.get("requestBody", {}).get("content", {}):
                route = re.sub(r"{\w+}", "a", path)
                assert "100,000 values" in await operator.refusal(
                    422, method, route, content=body, headers=JSON
                )


async def test_commas_and_brackets_in_a_text_are_not_values(api):
    await api.submit(files={"data.json": json.dumps([[1, 2, "\\"]] * 40_000, separators=(",", ":"))})


async def test_a_large_batch_is_judged_like_a_small_one(api):
    jobs = [{"job": {"command": "x" * 100}}] * 300
    assert await api.json("POST", "/v1/jobs/check", json={"items": jobs}) == {"refusal": None}
    wrong = {"items": [*jobs, {"job": {"command": "x", "cpus": 0}}]}
    with pytest.raises(Exception, match=r"^items\.300\.job\.cpus") as expected:
        Items.parse(wrong)
    assert await api.refusal(422, "POST", "/v1/jobs/check", json=wrong) == str(expected.value)


async def test_very_many_parameters_are_refused(api):
    assert "256 parameters" in await api.refusal(
        422, "GET", "/v1/jobs", params=dict.fromkeys(map(str, range(300)), "")
    )


async def test_a_page_of_large_jobs_is_bounded_in_bytes_in_redis_too(cluster, api, pages):
    jobs = [await api.submit(command=LARGE) for _ in range(8)]
    found = await pages(api, "/v1/jobs", "jobs", limit=1000)
    assert [(job["id"], job["command"]) for page in found for job in page] == [
        (job, LARGE) for job in jobs[::-1]
    ]
    assert await pages(api, "/v1/jobs", "jobs", state="failed") == [[]]  # a state is all that it reads
    async with cluster.client(token=api.token.token, kind=AsyncClient) as client:
        assert [job.id async for job in client.jobs()] == jobs[::-1]
    for _ in range(8):
        await api.submit(command=LARGE)
    assert await pages(api, "/v1/jobs", "jobs", label="in=none") == [[], []]


async def test_a_page_of_large_sandboxes_is_bounded(api, pages):
    labels = {str(number): "\x01" * 1024 for number in range(64)}
    boxes = [(await api.json("POST", "/v1/sandboxes", json={"labels": labels}))["id"] for _ in range(12)]
    assert [box["id"] for page in await pages(api, "/v1/sandboxes", "sandboxes") for box in page] == boxes[
        ::-1
    ]


@pytest.mark.parametrize("archived", [False, True], ids=["in the ledger", "archived"])
async def test_a_wait_for_many_large_jobs_answers_with_a_page_of_them(cluster, api, fleet, archived):
    left = {await api.submit(command=LARGE) for _ in range(8)}
    for job in left:
        await api.json("POST", f"/v1/jobs/{job}/cancel")
    if archived:
        await retention(fleet, archive_after=0).archive()
        assert not await fleet.ledger.jobs.read(None, sorted(left))
    else:
        assert sum(map(bool, (await fleet.ledger.jobs.read(None, sorted(left), ended=True)).values())) == 3
    async with cluster.client(token=api.token.token, kind=AsyncClient) as client:
        assert (await client.wait_any(left, 0)).keys() == left
    while left:
        ended = (await api.json("POST", "/v1/jobs/wait", json={"ids": sorted(left) * 2}))["jobs"]
        assert 1 <= len(ended) <= 3
        for job in ended:
            left.remove(job["id"])


async def test_pages_of_templates_and_of_versions_are_bounded(cluster, api, fleet, worker, pages):
    names = ["one", *["many"] * 5, "other", "some", "two"]
    for name in names:
        await worker.build(api, name)
        version = await fleet.ledger.templates.find("acme", name)
        with cluster.redis.client() as redis:
            redis.hset(
                key("snapshot", version.id), "document", json.dumps({"config": {"LABEL": "x" * 900_000}})
            )
    listed = [each["name"] for page in await pages(api, "/v1/templates", "templates") for each in page]
    assert (listed[-5:], len(listed)) == (sorted(set(names)), len(set(listed)))
    found = await pages(api, "/v1/templates/many/versions", "templates")
    assert [each["version"] for page in found for each in page] == [5, 4, 3, 2, 1]
    shown = cluster.cli("template", "history", "many", "--json", token=api.token.token, check=True)
    assert len(json.loads(shown.stdout)) == 5


async def test_pages_of_secrets_are_bounded(api, fleet, pages):
    spec = SecretSpec(value="hunter2", templates=["\x01" * 256] * 100)
    names = [(await fleet.vault.put("acme", f"S{number:02}", spec, "test")).name for number in range(25)]
    assert [each["name"] for page in await pages(api, "/v1/secrets", "secrets") for each in page] == names


async def test_large_audit_events_leave_redis_a_few_at_a_time(fleet, connect):
    approver = await connect("acme", ["approve"])
    for number in range(8):
        await fleet.ledger.audit.note("acme", "test", str(number), "test", bulk="x" * 400_000)
    assert len((await fleet.ledger.audit.pending("acme", 1000))[1]) == 3
    lines = (await approver.get("/v1/audit")).text.splitlines()
    assert [json.loads(line)["subject"] for line in lines] == list("01234567")
