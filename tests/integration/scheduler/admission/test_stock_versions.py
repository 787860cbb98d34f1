"""A stock template has a new version: what names an earlier one, or was queued before, stays on that."""

import asyncio

import pytest

from sandfleet.models.spec.job import JobSpec
from sandfleet.models.templates import BuildRequest
from sandfleet_scheduler.admission.pipeline import Admitter
from sandfleet_scheduler.scheduling.fleet_view import FleetView
from sandfleet_templates import stock
from tests.support.stand_in import StandIn, eventually


@pytest.mark.parametrize(("given", "pinned"), [(None, "code@2"), ("code", "code@2"), ("code@1", "code@1")])
async def test_a_worker_is_told_the_version(api, worker, given, pinned):
    job = await api.submit(**({"template": given} if given else {}))
    assert (await worker.claim(job)).claim.template == (await api.job(job))["template"] == pinned


async def test_a_job_that_was_queued_before_the_upgrade_keeps_its_version(api, fleet, worker, monkeypatch):
    fields = {"command": "true", "template": "code", "idempotency_key": "once"}
    with monkeypatch.context() as earlier:
        earlier.setitem(stock.STOCK, "code", 1)
        admitter = Admitter(fleet, FleetView(fleet.ledger), await fleet.ledger.tenants.known("acme"), "test")
        job, _ = await admitter.submit(JobSpec(**fields), None)
    assert await api.submit(**fields) == job.id
    claim = (await worker.claim(job.id)).claim
    assert (claim.spec.template, claim.template) == ("code", "code@1")


@pytest.mark.parametrize("release", ["0.1.0", "later"])
async def test_a_job_waits_for_a_worker_that_has_its_version(api, cluster, fleet, release):
    older = await StandIn(fleet, "older").join(templates={"code": 1})
    if release == "0.1.0":
        with cluster.redis.client() as redis:
            assert redis.hdel("sf:worker:older", "templates")
    newest, pinned = await api.submit(), await api.submit(template="code@1")
    await older.run(pinned)

    async def says_why():
        return "upgraded to a release with code@2" in (await api.job(newest))["waiting"]

    await eventually(says_why)
    upgraded = await StandIn(fleet, "upgraded").join(templates=stock.STOCK)
    await upgraded.run(newest)


async def test_a_policy_allows_all_versions_by_name_and_one_by_number(connect):
    api = await connect("acme", policy={"templates": ["code"]})
    for template in ("code", "code@1", "code@2"):
        await api.submit(template=template)
    api = await connect("acme", policy={"templates": ["code@1"]})
    await api.submit(template="code@1")
    assert "code@2 is not allowed" in await api.refusal(403, "POST", "/v1/jobs", json={"command": "true"})


async def test_a_build_pins_each_base(api, worker):
    recipe = {"recipe": {"dockerfile": "FROM code@1 AS old\nFROM code\nCOPY --from=old /etc/os-release /"}}
    job = await api.json("POST", "/v1/templates/app/builds", json=recipe)
    assert (await worker.claim(job["id"])).claim.spec.bases == {"code@1": "code@1", "code": "code@2"}


async def test_reports_show_each_version_and_which_is_current_and_warm(cluster, operator):
    await operator.json("PUT", "/v1/templates/code/warm", json={"count": 3})

    def facts(*found):
        return [(each.version, each.current, each.warm, each.stock) for each in found]

    with cluster.client(token=operator.token.token) as fleet:
        history = await asyncio.to_thread(fleet.template_versions, "code")
        shown = [await asyncio.to_thread(fleet.template, ref) for ref in ("code", "code@1")]
        listed = [each for each in await asyncio.to_thread(fleet.templates) if each.name == "code"]
    assert facts(*history) == facts(*shown) == [(2, True, 3, True), (1, False, 0, True)]
    assert facts(*listed) == facts(history[0])
    assert "code@2 or code@1" in await operator.refusal(422, "GET", "/v1/templates/code?version=3")


async def test_a_template_from_before_a_stock_one_took_its_name_keeps_it(api, connect, fleet, monkeypatch):
    worker = await StandIn(fleet, "upgraded").join(templates=stock.STOCK)
    recipe = {"recipe": {"dockerfile": "FROM scratch"}}

    async def listed(client):
        found = (await client.json("GET", "/v1/templates"))["templates"]
        return [(each["version"], each["stock"]) for each in found if each["name"] == "docker"]

    async def is_own(job):
        claim = (await worker.claim(job)).claim
        return claim.template in claim.templates

    with monkeypatch.context() as earlier:
        earlier.delitem(stock.STOCK, "docker")
        admitter = Admitter(fleet, FleetView(fleet.ledger), await fleet.ledger.tenants.known("acme"), "test")
        job, _ = await admitter.build("docker", BuildRequest.parse(recipe), None, None)
    await worker.end_build(job.id, "docker")
    await worker.build(keeper := await connect("acme", ["templates"]), "docker")
    assert (await listed(api), await listed(await connect("other"))) == ([(2, False)], [(1, True)])
    assert await is_own(await api.submit(template="docker"))
    await keeper.json("DELETE", "/v1/templates/docker")
    assert not await is_own(await api.submit(template="docker"))
    assert "stock template" in await api.refusal(403, "POST", "/v1/templates/docker/builds", json=recipe)
