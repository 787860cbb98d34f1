"""A copy of the ledger is of one instant, whatever is written while it is read."""

import random
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from redis import Redis

import sandfleet_store
from sandfleet import Conflict, HostError, Unavailable
from sandfleet_store.ledger import Ledger, connection
from sandfleet_store.ledger.backups import copy as copy_module
from sandfleet_store.ledger.backups.copy import copying
from tests.support.backups import contents, database
from tests.support.ledger import NO_OUTAGE, join, submit
from tests.support.redis import RedisServer

LEDGER = Path(sandfleet_store.__file__).parent / "ledger"
FAR = 4_000_000_000_000
OWN = (b"sf:format", b"sf:copying")


def random_change(rng, client):
    """Commands that suit the key's present type. Keys also change their type, and come and go."""
    name, member = f"sf:k{rng.randrange(12)}", lambda: b"m\xff%d" % rng.randrange(400)
    kind = client.type(name).decode()
    kind = rng.choice(["hash", "set", "zset", "list", "string"]) if kind == "none" else kind
    many = [member() for _ in range(rng.choice([1, 2, 300]))]
    pairs = [word for each in many for word in (each, rng.randrange(9))]
    scored = [word for each in many for word in (rng.choice([rng.random(), FAR, "inf", 0]), each)]
    choices = {
        "hash": [("HSET", *pairs), ("HDEL", *many), ("HINCRBY", member(), 2), ("HSETNX", member(), 0)],
        "set": [("SADD", *many), ("SREM", *many), ("SADD", *many), ("SPOP",)],
        "zset": [
            ("ZADD", *scored),
            ("ZADD", "XX", "GT", *scored),
            ("ZREM", *many),
            ("ZREMRANGEBYRANK", 0, 1),
        ],
        "list": [("RPUSH", *many), ("LPOP",), ("LTRIM", 3, -1)],
        "string": [("SET", rng.randbytes(9)), ("SETRANGE", 3, "x"), ("SET", "", "PXAT", FAR)],
    }[kind]
    rare = [("DEL", f"sf:k{rng.randrange(12)}"), ("PEXPIREAT", FAR + rng.randrange(9))]
    if kind == "hash" and (fields := client.hkeys(name)):
        rare.append(("HDEL", *fields))
    command, *words = rng.choice(choices if rng.random() < 0.93 else rare)
    return command, name, *words


async def replay(url, commands):
    async with Ledger(url) as target:
        await target.restores.write(commands)


async def change(ledger, command):
    """Without the reply, which may be binary."""
    text = connection.scripts.build("backups/write")[0].replace("return cjson.encode(replies)", "")
    with ledger.connection.redis() as redis:
        await redis.eval(text, 0, f'{{"sizes": [{len(command)}]}}', *command)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.full) for n in range(3, 60))]
)
async def test_it_is_the_ledger_at_its_instant_whatever_is_written_meanwhile(
    server, redis, ledger, monkeypatch, seed
):
    monkeypatch.setattr(copy_module, "_KEYS", 2)
    monkeypatch.setattr(copy_module, "_MEMBERS", 40)
    rng, commands = random.Random(seed), []
    for _ in range(60):
        await change(ledger, random_change(rng, redis))
    async with copying(ledger.connection) as copy:
        expected = {name: value for name, value in contents(redis).items() if name not in OWN}
        async for some in copy.commands():
            commands += some
            for _ in range(3):
                await change(ledger, random_change(rng, redis))
    await replay(database(server, 1), commands)
    assert redis.hlen("sf:undo") > 5
    with Redis.from_url(database(server, 1)) as other:
        assert contents(other) == expected

    await ledger.backups.keep(copy.id, None)
    await ledger.backups.collect()
    assert redis.keys("sf:undo*") == redis.keys("sf:copying") == []


async def test_it_takes_no_other_keys_and_needs_no_command_that_managed_services_forbid(tmp_path):
    with RedisServer(tmp_path) as server, server.client() as client:
        client.set("theirs", "x")
        with Redis.from_url(database(server, 2)) as other:
            other.set("sf:of-another-fleet", "x")
        rules = "on", ">secret", "~*", "&*", "+@all", "-@dangerous", "-@admin", "-dump"
        client.execute_command("ACL", "SETUSER", "fleet", *rules)
        url = server.url.replace("//", "//fleet:secret@")
        async with Ledger(url) as ledger:
            await ledger.open()
            job = await submit(ledger)
            async with copying(ledger.connection) as copy:
                await ledger.jobs.cancel("default", job)
                commands = [each async for some in copy.commands() for each in some]
            await ledger.backups.keep(copy.id, None)
            assert not {b"theirs", b"sf:of-another-fleet"} & {command[1] for command in commands}
            await replay(f"{url.removesuffix('/0')}/1", commands)
            async with Ledger(database(server, 1)) as target:
                assert (await target.jobs.find("default", job)).state == "queued"

            client.execute_command("ACL", "SETUSER", "fleet", "-copy")
            with pytest.raises(HostError, match="refuses the command COPY"):
                async with copying(ledger.connection):
                    pass


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("valkey-server"), reason="valkey-server is not on PATH")
@pytest.mark.parametrize(
    "programs", [("valkey-server", "redis-server"), ("redis-server", "valkey-server")], ids=str
)
async def test_it_moves_between_redis_and_valkey(tmp_path, programs):
    source, target = (RedisServer(tmp_path / each, program=each) for each in programs)
    with source, target, source.client() as old, target.client() as new:
        async with Ledger(source.url) as ledger:
            await ledger.open()
            rng = random.Random(0)
            for _ in range(60):
                await change(ledger, random_change(rng, old))
            async with copying(ledger.connection) as copy:
                expected = {name: value for name, value in contents(old).items() if name not in OWN}
                for _ in range(60):
                    await change(ledger, random_change(rng, old))
                await replay(target.url, [each async for some in copy.commands() for each in some])
        assert contents(new) == expected


async def test_it_leaves_out_the_queues_of_a_worker_that_is_forgotten_meanwhile(redis, ledger):
    """They are Celery's keys, and a restore refuses a file that names any but the ledger's."""
    await ledger.workers.resign("gone", await join(ledger, "gone"))
    async with copying(ledger.connection) as copy:
        await ledger.uploads.collect(keep_uploads=0, keep_workers=-1)
        assert not redis.exists("sf:worker:gone")
        names = {command[1] async for some in copy.commands() for command in some}
    assert b"sf:worker:gone" in names
    assert [name for name in names if not name.startswith(b"sf:")] == []


async def test_a_full_redis_ends_the_backup_and_not_the_write_that_frees_memory(redis, ledger):
    redis.rpush("sf:list", *range(9))
    async with copying(ledger.connection) as copy:
        redis.config_set("maxmemory", 1)
        try:
            await ledger.connection.write(("LTRIM", "sf:list", 5, -1))
        finally:
            redis.config_set("maxmemory", 0)
        assert redis.llen("sf:list") == 4
        with pytest.raises(HostError, match="ran out of memory"):
            [each async for each in copy.commands()]


async def test_one_backup_is_taken_at_a_time_and_a_killed_one_lapses(redis, ledger):
    async with copying(ledger.connection) as killed:
        await submit(ledger)
    with pytest.raises(Conflict, match="another backup"):
        async with copying(ledger.connection):
            pass
    assert 0 < redis.pttl("sf:copying") <= 60_000
    redis.delete("sf:copying")
    async with copying(ledger.connection) as copy:
        assert (copy.id > killed.id, redis.keys("sf:undo*")) == (True, [])
        with pytest.raises(HostError, match="given up"):
            await killed.renew()


async def test_a_restart_of_redis_fails_it(tmp_path):
    with RedisServer(tmp_path) as server:
        async with Ledger(server.url) as ledger:
            await ledger.open()
            async with copying(ledger.connection) as copy:
                server.stop()
                server.start()
                with suppress(Unavailable):
                    await ledger.exists()  # so that the copy meets no broken connection
                with pytest.raises(Unavailable, match="restarted or failed over"):
                    [each async for each in copy.commands()]


async def test_it_is_refused_while_release_0_1_0_writes(redis, ledger):
    await join(ledger, "old")
    await ledger.workers.expire(NO_OUTAGE)
    async with copying(ledger.connection) as copy:
        redis.hincrby("sf:pulse", "last", -1)  # as its server writes it
        await ledger.workers.expire(NO_OUTAGE)
        with pytest.raises(Conflict, match=r"a server runs release 0\.1\.0"):
            [each async for each in copy.commands()]
    redis.delete("sf:pulse")
    redis.hdel("sf:worker:old", "templates")
    with pytest.raises(Conflict, match=r"worker old runs release 0\.1\.0"):
        async with copying(ledger.connection):
            pass


def test_every_write_of_the_ledger_saves_what_it_replaces(redis):
    """Redis itself says which commands write, and which of their words are keys."""
    known = {name.upper(): facts for name, facts in redis.command().items()}
    writes = {name for name, facts in known.items() if "write" in facts["flags"]}
    lua = "".join(path.read_text() for path in LEDGER.glob("lua/*/*.lua") if path.name != "undo.lua")
    reads = set(
        re.search(r"READS = set_of\(\[\[(.*?)\]\]", (LEDGER / "lua/lib/undo.lua").read_text(), re.S)[
            1
        ].split()
    )
    used = set(re.findall(r"\bcall\('([A-Z]+)'", lua))
    assert (reads & writes, used - writes - reads) == (set(), set())
    assert {name for name in used & writes if known[name]["last_key_pos"] != 1} <= {"DEL", "UNLINK"}
    assert lua.count("redis.call") == 1

    python = "".join(path.read_text() for path in LEDGER.parent.rglob("*.py"))
    sent = set(re.findall(r'(?:\b_?call|execute_command)\(\s*"([A-Z]+)"', python))
    assert (sent & writes) - connection._WRITES == {
        "BLPOP",
        "SETNX",
    }  # of `wake` and `format`, which need no copy
    blocks = re.findall(r"\.redis\(\) as redis.*?\n\n", python, re.S)
    methods = {name.upper() for block in blocks for name in re.findall(r"\.(\w+)\(", block)}
    assert methods & (writes | {"DELETE"}) <= {"APPEND", "COPY"}  # of Python's lists
