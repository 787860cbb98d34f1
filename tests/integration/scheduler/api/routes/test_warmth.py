"""What `template warm` stores is what the routes report, and what a worker's pool is told."""

import asyncio
from types import SimpleNamespace

import pytest

from sandfleet_store.runtime.aio import background
from sandfleet_templates.models import Image
from sandfleet_templates.stock import STARTUPS, resolve
from sandfleet_workers.pool.warmer import PoolWarmer


async def told_to_keep(fleet, image, prewarm):
    async def get(ref, progress):
        return image or Image(*resolve(ref), "digest", None)

    told = asyncio.Queue()
    images = SimpleNamespace(stock=SimpleNamespace(is_built=lambda name: True, get=get))
    pool = SimpleNamespace(keep=lambda kept, limits: told.put_nowait(kept))
    async with background(PoolWarmer(pool, images, fleet.ledger, prewarm).run()):
        return await told.get()


@pytest.mark.parametrize("name", ["base", "app"])
async def test_every_report_of_the_current_version_has_its_count(operator, worker, name):
    for _ in range(2):
        await worker.build(operator, "app")
    for count in (3, 0):
        await operator.json("PUT", f"/v1/templates/{name}/warm", json={"count": count})
        listed = (await operator.json("GET", "/v1/templates"))["templates"]
        assert {each["name"]: each["warm"] for each in listed if each["warm"]} == ({name: 3} if count else {})
        assert (await operator.json("GET", f"/v1/templates/{name}"))["warm"] == count
        current, *older = (await operator.json("GET", f"/v1/templates/{name}/versions"))["templates"]
        assert [current["warm"], *(each["warm"] for each in older)] == [count, *[0] * len(older)]


@pytest.mark.parametrize(("count", "kept"), [(None, [1]), (2, [2]), (0, [])])
async def test_a_count_overrules_the_workers_prewarm_even_if_it_is_0(operator, fleet, count, kept):
    if count is not None:
        await operator.json("PUT", "/v1/templates/code/warm", json={"count": count})
    assert list((await told_to_keep(fleet, Image("code", 1, "digest", None), ["code"])).values()) == kept


async def test_a_count_follows_the_newest_version_and_prewarm_can_name_another(operator, fleet):
    await operator.json("PUT", "/v1/templates/code/warm", json={"count": 2})
    kept = await told_to_keep(fleet, None, ["code@1"])
    assert {kind.image.ref: count for kind, count in kept.items()} == {"code@2": 2, "code@1": 1}


async def test_a_tenant_keeps_no_more_templates_warm_than_its_limit(connect, worker):
    admin = await connect("acme", ["admin"], max_warm_shapes=1)
    await worker.build(admin, "app")
    for count in (1, 2):
        await admin.json("PUT", "/v1/templates/app/warm", json={"count": count})
    detail = await admin.refusal(429, "PUT", "/v1/templates/desktop/warm", json={"count": 1})
    assert "`max_warm_shapes` of 1" in detail
    await admin.json("PUT", "/v1/templates/app/warm", json={"count": 0})
    await admin.json("PUT", "/v1/templates/desktop/warm", json={"count": 1})
    await admin.refusal(403, "PUT", "/v1/templates/code/warm", json={"count": 1})


async def test_a_stock_template_with_services_is_warm_only_for_the_tenant_that_asks(connect, operator, fleet):
    admin, other = [await connect(name, ["admin"]) for name in ("acme", "other")]
    for api, count in ((operator, 1), (admin, 2)):
        await api.json("PUT", "/v1/templates/desktop/warm", json={"count": count})
    shown = [(await api.json("GET", "/v1/templates/desktop"))["warm"] for api in (operator, admin, other)]
    assert shown == [1, 2, 0]
    kept = await told_to_keep(fleet, Image("desktop", 1, "digest", None, startup=STARTUPS["desktop"]), [])
    assert {kind.image.tenant: count for kind, count in kept.items()} == {"default": 1, "acme": 2}


async def test_a_malformed_template_name_is_refused(operator):
    assert "template" in await operator.refusal(422, "PUT", "/v1/templates/No:Name/warm", json={"count": 1})
