"""What `template warm` stores is what the routes report, and what a worker's pool is told."""

import asyncio
from types import SimpleNamespace

import pytest

from sandfleet_templates.parts import Image
from sandfleet_workers.warming import Warming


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

    async def image(ref, progress):
        return Image("code", 1, "digest", None)

    told = asyncio.Queue()
    images = SimpleNamespace(is_built=lambda name: True, get=image)
    view = SimpleNamespace(ledger=fleet.ledger, settings=SimpleNamespace(prewarm=["code"]))
    pool = SimpleNamespace(keep=lambda kept, limits: told.put_nowait(kept))
    shop = SimpleNamespace(fleet=view, images=images, pool=pool)
    warming = asyncio.create_task(Warming(shop).run())
    try:
        assert list((await told.get()).values()) == kept
    finally:
        warming.cancel()
