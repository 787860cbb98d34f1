"""Builds, freezes, removals, kills and collection in any order: nothing live is lost, and nothing is left.

A seed fixes the operations and where each is interrupted. Those of one round run at the same time.
"""

import asyncio
import json
import random
from collections import Counter

import pytest

from sandfleet_store.chunks.cutting import BLOCK
from sandfleet_store.ledger import scripts
from sandfleet_store.ledger.connection import decoded
from sandfleet_store.secrets.cipher import read_header
from sandfleet_store.secrets.rotation import rotate
from sandfleet_workers.parts.part import PartDamaged
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.snapshots.store import SnapshotStore
from tests.support.interruptions import Interrupted, allow_interruptions, until_through
from tests.support.ledger_fake import fake_server  # noqa: F401
from tests.support.ledger_fixtures import redis  # noqa: F401
from tests.support.storage_fleet import HOSTS, TENANTS, StorageFleet, use_small_chunks

OPERATIONS = {
    "build": 4,
    "freeze": 5,
    "step": 3,
    "stock": 1,
    "remove": 3,
    "collect": 2,
    "prune": 1,
    "rotate": 1,
}


class Exploration:
    def __init__(self, fleet, client, seed):
        self.fleet, self.redis, self.rng = fleet, client, random.Random(seed)
        self.sources = [self.rng.randbytes(40 * BLOCK) for _ in range(3)]  # the first is also stock
        self.live, self.steps, self.met = [], {}, Counter()
        self.oldest_key = 0  # of the last rotation that finished

    def content(self):
        """It overlaps with others, of either tenant."""
        rng, source = self.rng, self.rng.choice(self.sources)
        start, end = sorted(rng.randrange(41) * BLOCK for _ in range(2))
        changed = source[:start] + rng.randbytes(3 * BLOCK) + source[start:]
        joined = source[:start] + bytes(4 * BLOCK) + rng.choice(self.sources)[end:] + b"tail"
        return rng.choice([source, changed, changed, joined, source[start:end], b"small", bytes(9 * BLOCK)])

    def interruptions(self):
        events = ["kill", "outage", "outage", self.fleet.collect, self.fleet.collect, self.fleet.collect_all]
        points = (self.rng.randint(1, self.rng.choice([8, 30, 90])) for _ in range(self.rng.randrange(4)))
        return Interrupted({point: self.rng.choice(events) for point in points})

    async def round(self):
        rng, fleet, work = self.rng, self.fleet, []
        kinds = rng.sample(list(OPERATIONS), 4, counts=OPERATIONS.values())
        for kind in sorted(kinds, key="remove".__eq__):  # so that it may take what a freeze starts from
            host = rng.choice(HOSTS)
            work.append((self.interruptions(), host, *await self.prepare(kind, rng.choice(TENANTS), host)))
        await asyncio.gather(*(operation.run(coroutine) for operation, _, coroutine, _ in work))
        for operation, host, _, run in work:
            self.met.update(operation.met)
            if operation.killed:
                await fleet.start_host(host)
            if saved := run and await fleet.end(run):
                self.live.append(saved)
                self.met["saved"] += 1
        await fleet.reconcile(rng.choice(HOSTS))

    async def prepare(self, kind, tenant, host):
        """The operation, and its attempt if it has one."""
        rng, fleet = self.rng, self.fleet
        match kind:
            case "build":
                return fleet.build(run := await fleet.claim(tenant, host), self.content()), run
            case "freeze":
                origin = rng.choice([None, *(each for each in self.live if each.tenant == tenant)])
                run = await fleet.claim(tenant, host, origin)
                return fleet.freeze(run, origin or self.sources[0], self.content(), self.content()), run
            case "step":
                self.steps[tenant, step := f"step{len(self.steps)}"] = layer = self.content()
                return fleet.cache_step(tenant, host, step, layer), None
            case "stock":
                return fleet.store_stock(host, self.sources[0]), None
            case "prune":
                return fleet.prune(tenant), None
            case "rotate":
                return self.rotate(), None
            case "remove" if self.live:
                await fleet.remove(self.live.pop(rng.randrange(len(self.live))))
        return fleet.collect(), None

    async def rotate(self):
        assert (await until_through(rotate, self.fleet.backends)).damaged == []
        self.oldest_key = (await until_through(self.fleet.backends.keys.load)).newest

    def records(self, kind="part"):
        names = decoded(self.redis.keys(f"sf:{kind}:*"))
        return {name.split(":")[2]: decoded(self.redis.hgetall(name)) for name in names}

    def object_of(self, fields):
        return self.fleet.folder / "store" / fields["object"]

    async def check_counters(self):
        """Against what snapshots and steps can reach, and the sizes of the objects themselves."""
        records, snapshots = self.records(), self.records("snapshot")
        charges = {name: each.split() for name, each in decoded(self.redis.hgetall("sf:charges")).items()}

        def reach(parts):
            found = {
                *parts,
                *(pack for part in parts for pack in json.loads(records.get(part, {}).get("packs", "[]"))),
            }
            assert found <= records.keys(), "a record that is needed has been collected"
            return found

        def size(names):
            return sum(self.object_of(records[name]).stat().st_size for name in names)

        stock = {name for name, fields in records.items() if "shared" in fields}
        needs = {id: reach(json.loads(fields["parts"])) for id, fields in snapshots.items()}
        layers = [name for name, fields in records.items() if len(name) == 64 and fields.get("steps") == "1"]
        owned = []
        for tenant in TENANTS:
            saved = {name for id in needs if snapshots[id]["tenant"] == tenant for name in needs[id]} - stock
            cached = reach([name for name in layers if charges[f"sf:part:{name}"][0] == tenant]) - stock
            counters = self.redis.hmget(
                f"sf:tenant:{tenant}", "snapshot_bytes", "stored_bytes", "ledger_bytes"
            )
            in_ledger = sum(int(charge[1]) for charge in charges.values() if charge[0] == tenant)
            expected = [size(saved), size(cached - saved), in_ledger]
            assert [int(each or 0) for each in counters] == expected, "a counter is wrong"
            owned.append(saved | cached)
        assert not set.intersection(*owned)
        for saved in self.live:
            others = stock.union(reach(layers), *(needs[id] for id in needs if id != saved.id))
            mine = needs[saved.id]
            assert await self.fleet.cost(saved) == (size(mine - others), size(mine & others))

    async def check_contents(self, host):
        for fields in self.records().values():
            assert read_header(self.object_of(fields).read_bytes()).generation >= self.oldest_key
        parts = await self.fleet.start_host(host)
        for saved in self.live:
            if saved.manifest:
                with await SnapshotStore(parts).fetch(saved.tenant, saved.manifest) as snapshot:
                    assert set(snapshot.manifest.parts().values()) == saved.files.keys()
            with Pins(parts.cache, saved.tenant) as pins:
                for part, content in saved.files.items():
                    assert (await parts.fetch(pins, "file", part)).read_bytes() == content
        for (tenant, step), content in self.steps.items():
            layer = await self.fleet.ledger.templates.step(tenant, step)
            if layer and self.redis.exists(f"sf:part:{layer.name}"):
                with Pins(parts.cache, tenant) as pins:
                    part = await self.fleet.steps(tenant, parts).fetch(step, pins)
                    assert part, "a cached step cannot be read"
                    assert pins.path(part.sha256).read_bytes() == content

    async def remove_all(self):
        fleet = self.fleet
        await fleet.collect()
        for saved in self.live:
            cost, before = await fleet.cost(saved), await fleet.ledger.accounts.space(saved.tenant)
            await fleet.remove(saved)
            await fleet.collect()
            assert (
                before.stored - (await fleet.ledger.accounts.space(saved.tenant)).stored
                == cost.exclusive_bytes
            )
        for tenant in TENANTS:
            await fleet.prune(tenant)
            assert (await fleet.ledger.accounts.space(tenant)).stored == 0
        for abandoned in self.redis.zrange("sf:garbage", 0, -1):  # a day passes
            self.redis.zadd("sf:garbage", {abandoned: 0})
        await fleet.collect_all()

    async def check_nothing_is_left(self):
        assert [each.key async for each in self.fleet.store.list()] == []
        kinds = (
            "part chunks parts shared_parts garbage snapshot snapshots snapshot_expiry step charges expiring"
        )
        assert [name for name in decoded(self.redis.keys()) if name.split(":")[1] in kinds.split()] == []
        await self.check_counters()
        for host in self.fleet.hosts:
            await self.fleet.reconcile(host)
            assert list((self.fleet.folder / host).glob("*")) == []


@pytest.fixture
def explore(server, redis, tmp_path, monkeypatch):  # noqa: F811
    use_small_chunks(monkeypatch)
    allow_interruptions(monkeypatch)

    async def explore(seed, rounds):
        async with StorageFleet(tmp_path, server.url) as fleet:
            exploration = Exploration(fleet, redis, seed)
            for number in range(1, rounds + 1):
                await exploration.round()
                await exploration.check_counters()
                if number % 10 == 0 or number == rounds:
                    await exploration.check_contents(f"fresh{number}")
            await exploration.remove_all()
            exploration.live = []
            await exploration.check_nothing_is_left()
        print(exploration.met, exploration.oldest_key)
        assert {"saved", "kill", "outage", "collect"} <= exploration.met.keys()

    return explore


async def test_nothing_live_is_lost_and_nothing_is_left(explore):
    await explore(seed=0, rounds=8)


async def test_a_mended_part_is_counted_with_its_new_packs(server, redis, tmp_path, monkeypatch):  # noqa: F811
    use_small_chunks(monkeypatch)
    async with StorageFleet(tmp_path, server.url) as fleet:
        exploration, tenant = Exploration(fleet, redis, 0), TENANTS[0]
        first = exploration.sources[1]
        await fleet.version(tenant, first[: 30 * BLOCK])
        exploration.live = [await fleet.version(tenant, first) for _ in range(2)]
        await fleet.cache_step(tenant, "first", "step", first)
        for name, fields in exploration.records().items():
            if "chunks" in fields:
                await fleet.ledger.parts.report_damage(name, fields["object"])
        exploration.live.append(await fleet.version(tenant, first))
        [listed] = json.loads(exploration.records("snapshot")[exploration.live[0].id]["parts"])
        records = exploration.records()
        assert not any("damaged" in records[pack] for pack in json.loads(records[listed]["packs"]))
        await exploration.check_counters()
        await exploration.check_contents("fresh")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("call('HINCRBY', key('part', pack), 'lists', 1)", "call('HINCRBY', key('part', pack), 'lists', 2)"),
        ("work + use_part(load_part(name), tenant, by)", "work + use_part(load_part(name), tenant, 1)"),
        ("part.users == '0' and (part.lists or '0') == '0'", "(part.lists or part.users == '0')"),
    ],
    ids=["packs are never collected", "packs are never refunded", "packs are collected in use"],
)
@pytest.mark.full
async def test_it_catches_a_wrong_count_of_references(explore, monkeypatch, right, wrong):
    def broken(name, intact=scripts.build):
        text = intact(name)[0]
        return (text.replace(right, wrong), "0" * 40) if right in text else intact(name)

    monkeypatch.setattr(scripts, "build", broken)
    with pytest.raises((AssertionError, PartDamaged)):
        await explore(seed=0, rounds=10)
