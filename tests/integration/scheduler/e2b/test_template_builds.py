"""What names stand for in the E2B front's builds, and how a build is found."""

import asyncio

import pytest

from sandfleet_store.ledger.storage.tags import MOST_TAGS


@pytest.fixture
def build(e2b, worker):
    async def build(name, **request):
        request["recipe"] = {"dockerfile": "FROM scratch"}
        job = await e2b.json("POST", f"/v1/templates/{name}/builds", json=request)
        await worker.end_build(job["id"], name)

    return build


async def request_build(e2b):
    return (await e2b.json("POST", "/v3/templates", json={"name": "app"}))["buildID"]


async def test_a_templates_tag_does_not_stand_for_an_images(e2b, build):
    await build("node", tags=["22"])
    route = f"/v2/templates/app/builds/{await request_build(e2b)}"
    refused = await e2b.post(route, json={"fromImage": "node:22"})
    assert (refused.status_code, "does not have the image node:22" in refused.text) == (400, True)
    assert (await e2b.post(route, json={"fromTemplate": "node:22"})).status_code == 202


async def test_a_template_does_not_take_the_place_of_a_snapshots_id(e2b, build):
    await build(name := f"snap_{'0' * 25}")
    assert (await e2b.get(f"/templates/aliases/{name}:default")).status_code == 404
    assert (await e2b.delete(f"/templates/{name}:default")).status_code == 404


async def test_a_build_is_found_though_its_draft_could_not_take_its_job(e2b):
    build = await request_build(e2b)
    status, draft = f"/templates/app/builds/{build}/status", f"/v1/drafts/e2b-build-{build}"
    assert (await e2b.json("GET", status))["status"] == "waiting"
    before = await e2b.json("GET", draft)
    (await e2b.post(f"/v2/templates/app/builds/{build}", json={"fromTemplate": "base@1"})).raise_for_status()
    (await e2b.put(draft, json=before)).raise_for_status()
    assert (await e2b.json("GET", status))["status"] == "building"


async def test_two_starts_at_once_queue_one_build(e2b):
    route = f"/v2/templates/app/builds/{await request_build(e2b)}"
    answers = await asyncio.gather(*(e2b.post(route, json={"fromTemplate": "base@1"}) for _ in range(4)))
    assert {202} <= {each.status_code for each in answers} <= {202, 409}
    assert len((await e2b.json("GET", "/v1/jobs"))["jobs"]) == 1


async def test_a_build_cannot_pass_the_limit_on_tags(e2b, build, fleet):
    await build("app")
    for number in range(MOST_TAGS):
        await fleet.ledger.tags.put(e2b.token.tenant, "app", str(number), 1, "test")
    request = {"recipe": {"dockerfile": "FROM scratch"}, "tags": ["7", "new"]}
    refused = await e2b.post("/v1/templates/app/builds", json=request)
    assert (refused.status_code, "at most 1000 tags" in refused.text) == (429, True)
    await build("app", tags=["7"])
