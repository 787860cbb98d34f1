"""What versions and snapshots cost, through the SDK and the command line."""

import asyncio
import json
import subprocess

from sandfleet import AsyncClient
from sandfleet_store.ledger.leases.attempts import AttemptReport
from sandfleet_store.ledger.storage.parts import NewPart
from tests.support.cluster import SANDFLEET, clean_environment
from tests.support.parts import MIB
from tests.support.stand_in import SUCCESS

STOCK, COMMON, IMAGE, MEMORY = (digit * 32 for digit in "1234")


async def test_listings_show_what_each_costs_alone_and_what_it_shares(cluster, api, fleet, worker):
    ledger, recipe = fleet.ledger, {"recipe": {"dockerfile": "FROM scratch"}}
    for pack, size in {STOCK: 100, COMMON: 20, IMAGE: 3, MEMORY: 7}.items():
        new = NewPart(pack, "" if pack == STOCK else "acme", chunks=[pack[:20]])
        await ledger.parts.complete(new, pack, size * MIB)

    async def save(job, packs, version=None):
        token, part = (await worker.claim(job)).claim.token, packs[0] * 2
        await ledger.parts.complete(NewPart(part, "acme", packs=packs), part, 0)
        await ledger.snapshots.publish(job, token, ledger.snapshots.new_id(), part, [part])
        assert await ledger.attempts.commit(job, token, SUCCESS, AttemptReport({}, version=version))

    async def shown(*words):
        env = clean_environment() | {
            "SANDFLEET_URL": cluster.servers[0].url,
            "SANDFLEET_TOKEN": api.token.token,
        }
        return await asyncio.to_thread(subprocess.check_output, [*SANDFLEET, *words], env=env, text=True)

    async def last_row(*words):
        head, *_, row = (await shown(*words)).splitlines()
        return [row[head.index(column) :].split()[0] for column in ("EXCLUSIVE", "SHARED")]

    build = (await api.json("POST", "/v1/templates/app/builds", json=recipe))["id"]
    await save(build, [IMAGE, COMMON, STOCK], {"name": "app", "document": "{}", "details": "{}"})
    await save(await api.submit(after="freeze"), [MEMORY, COMMON])
    async with cluster.client(token=api.token.token, kind=AsyncClient) as sdk:
        stock, *_, listed = await sdk.templates()
        for each in (listed, await sdk.template("app"), *await sdk.template_versions("app")):
            assert (each.exclusive_bytes, each.shared_bytes) == (3 * MIB, 120 * MIB)
        assert (stock.exclusive_bytes, stock.shared_bytes) == (None, None)
    assert await last_row("template", "list") == ["3M", "120M"]
    assert await last_row("snapshot", "list") == ["7M", "20M"]
    assert "exclusive 3M shared 120M" in " ".join((await shown("template", "show", "app")).split())
    [snapshot] = json.loads(await shown("snapshot", "list", "--json"))
    assert snapshot["exclusive_bytes"] == 7 * MIB
    assert await api.json("DELETE", f"/v1/snapshots/{snapshot['id']}") == snapshot
