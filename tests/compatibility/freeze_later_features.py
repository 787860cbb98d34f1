"""Adds to the fleet of `freeze_fleet` what the first release did not have."""

import time

from sandfleet.models.links import PreviewRequest
from sandfleet_scheduler.api.visitors.signed_links import SignedLink
from sandfleet_scheduler.e2b.templates.marks import Marks
from tests.compatibility.samples import FOR_EVER
from tests.support.cluster import SMALL
from tests.support.usage import totals

NOTES = {"name": "notes", "path": "/notes"}
NOTE = b"a note\n"
MARKS = Marks("tools", "6c1d0f0e-5a53-4f6b-9d0a-73616e64666c", {"cpus": 2}, "/app", (("A", "$B"),))
PATHS = ("/v1/volumes", "/v1/aliases", "/v1/templates/tools/tags", "/v1/drafts/sample")


async def save_volume(fleet, client):
    """Returns the keys of the parts that were stored meanwhile, which the samples keep, however large."""
    before = {each.key async for each in fleet.store.list("parts/")}
    saved = client.run(
        "cp note /notes/; ln -s note /notes/link", files={"note": NOTE}, volumes=[NOTES], **SMALL
    )
    assert saved.state == "succeeded", saved.reason
    return {each.key async for each in fleet.store.list("parts/")} - before


async def finished_work(fleet, client, tenant, ids):
    client.tag_template("tools", "stable")
    client.alias_template("registry.example.test/tools:1", "tools")
    client.save_draft("sample", {"a": [1]})
    grade = """cat answer; echo '{"tests": 0.5, "style": 1}' > $SANDFLEET_SCORE"""
    graded = client.run("echo 42 > answer", artifacts=["answer"], grade=grade, **SMALL)
    # Neither of these can last so long through the API.
    request = PreviewRequest.model_construct(port=8000, expires=FOR_EVER)
    _, preview = await fleet.ledger.links.create_preview(tenant, ids["sandbox"], request, "sample")
    link = SignedLink(tenant, graded.id, graded.artifacts[0].sha256, time.time() + FOR_EVER, "answer")
    return {"graded": graded.id, "preview": preview.id, "link": link.path(await fleet.keys.load())}


def waiting_work(client, ids):
    inputs = [f"job://{ids['graded']}/answer"]
    waiting = client.submit("cat answer", needs=[ids["queued"]], inputs=inputs, group="deploy", **SMALL)
    return {"waiting": waiting.id}


def documents(client, worker):
    """Those that lie outside the ledger and the store."""
    with client.sandbox(**SMALL):
        [disk] = worker.home.glob("worker/disks/*")
        found = {name: (disk / name).read_text() for name in ("record.json", "run.json")}
    return found | {"marks": str(MARKS)}


async def store_usage(fleet, redis, tenant):
    """As at the end of a day. What comes later stays in the ledger."""
    redis.delete(f"sf:usage_open:{tenant}")
    await fleet.usage.store_due(tenant)


async def cpu_time(fleet, tenant):
    by_template = await totals(fleet.usage, "template", tenant=tenant)
    return {name: amounts.cpu_ms for name, amounts in by_template.items() if name}
