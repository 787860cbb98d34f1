import asyncio
import os
import secrets
import signal
import tempfile
from contextlib import ExitStack, aclosing
from urllib.parse import quote

import pytest
import redis
from celery import Celery
from kombu.exceptions import OperationalError

from sandfleet_store.runtime.redis_url import OUTAGE, broker_settings, connect
from tests.support.processes import scaled, wait_until
from tests.support.redis import RedisServer, SentinelGroup
from tests.support.tls import make_certificates

PASSWORD = "p@ss:w/o?r#d %41+&;,é"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("tls files"))


@pytest.fixture(scope="module", params=["redis", "rediss", "unix", "sentinel", "sentinel-tls"])
def deployment(request, certificates):
    """Each kind of Redis, with an awkward password, in a folder short enough for a socket."""
    tls = certificates if request.param in ("rediss", "sentinel-tls") else None
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="a b;c"))
        if request.param.startswith("sentinel"):
            made = SentinelGroup(
                folder, tls=tls, password=PASSWORD, sentinel_password=PASSWORD[::-1], down_after=600
            )
        else:
            made = RedisServer(folder, tls=tls, password=PASSWORD, unix=request.param == "unix")
        yield stack.enter_context(made)


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


def master_of(deployment):
    return deployment.wait_for_master() if isinstance(deployment, SentinelGroup) else deployment


def celery_for(url):
    app = Celery(set_as_current=False)
    app.conf.update(broker_settings(url))
    return app


def send_and_receive(app):
    queue = secrets.token_hex(4)
    app.send_task("attempt", args=[queue], queue=queue)
    with app.connection_for_read() as connection, connection.SimpleQueue(queue) as inbox:
        message = inbox.get(timeout=scaled(30))
        message.ack()
    assert (message.headers["task"], message.payload[0]) == ("attempt", [queue])


async def despite_outage(call):
    async with asyncio.timeout(scaled(90)):
        while True:
            try:
                return await call()
            except OUTAGE:
                await asyncio.sleep(0.05)


async def test_commands_blocking_reads_and_subscriptions_work(deployment):
    async with aclosing(connect(deployment.url, timeout=scaled(5))) as client, client.pubsub() as channel:
        await client.set("key", b"\xff")
        assert await client.get("key") == b"\xff"
        await channel.subscribe("news")
        assert (await channel.get_message(timeout=scaled(30)))["type"] == "subscribe"
        assert await channel.get_message(timeout=0.01) is None
        await client.publish("news", "hello")
        assert (await channel.get_message(timeout=scaled(30)))["data"] == b"hello"
        await client.rpush("list", "item")
        assert await client.blpop(["list"], 1) == (b"list", b"item")


def test_celery_sends_and_receives(deployment):
    with celery_for(deployment.url) as app:
        send_and_receive(app)


async def test_the_ledger_and_celery_use_the_same_database(deployment):
    url = deployment.url.replace("/0?", "/3?").replace("db=0", "db=3")
    url = url.removesuffix("0") + "3" if url.endswith("/0") else url
    with celery_for(url) as app:
        app.send_task("attempt", queue="third")
    async with aclosing(connect(url)) as third, aclosing(connect(deployment.url)) as first:
        assert (await third.llen("third"), await first.llen("third")) == (1, 0)


async def test_closing_frees_every_connection(deployment):
    def sockets():
        targets = {os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}
        return {target for target in targets if "socket:" in target}

    before = sockets()
    client = connect(deployment.url, timeout=scaled(5))
    await asyncio.gather(*(client.ping() for _ in range(5)))
    assert sockets() - before
    await client.aclose()
    assert not sockets() - before


async def test_a_connection_that_the_server_dropped_is_replaced_unnoticed(deployment):
    async with aclosing(connect(deployment.url, timeout=scaled(5))) as client:
        await client.set("count", 0)
        with master_of(deployment).client() as admin:  # blocks the loop, which so misses the close
            admin.client_kill_filter(_id=await client.client_id())
        assert await client.incr("count") == 1


async def test_a_restart_goes_unnoticed(server):
    async with aclosing(connect(server.url)) as client:
        await asyncio.gather(*(client.incr("count") for _ in range(10)))
        server.kill()
        server.start()
        assert max(await asyncio.gather(*(client.incr("count") for _ in range(10)))) == 20


async def test_a_command_whose_reply_is_lost_is_not_sent_again(server):
    async with aclosing(connect(server.url, timeout=2)) as client:
        await despite_outage(client.ping)
        os.kill(server.pid, signal.SIGSTOP)
        with pytest.raises(redis.TimeoutError, match="reading"):
            await client.incr("count")
        os.kill(server.pid, signal.SIGCONT)
        assert await despite_outage(lambda: client.get("count")) == b"1"


async def test_a_command_cut_off_by_a_close_is_not_sent_again(server):
    async with aclosing(connect(server.url)) as client:
        with server.client() as admin:
            identity = await client.client_id()
            waiting = asyncio.create_task(client.blpop(["list"], 0))
            await asyncio.to_thread(wait_until, lambda: admin.info()["blocked_clients"], "BLPOP to block")
            admin.client_kill_filter(_id=identity)
            admin.rpush("list", "a second BLPOP would take this")
        with pytest.raises(redis.ConnectionError):
            await waiting


async def test_an_empty_blocking_read_of_one_second_is_no_timeout(server):
    async with aclosing(connect(server.url, timeout=scaled(1))) as client:
        assert await client.blpop(["list"], 1) is None


async def test_many_tasks_share_the_pool(server):
    async with aclosing(connect(server.url, timeout=scaled(30))) as client:
        assert sorted(await asyncio.gather(*(client.incr("n") for _ in range(1000)))) == list(range(1, 1001))


async def test_a_stopped_or_read_only_server_is_an_outage(server, tmp_path):
    with RedisServer(tmp_path / "replica", replica_of=server) as replica:
        async with aclosing(connect(replica.url)) as client:
            with pytest.raises(OUTAGE):
                await client.eval("return redis.call('set', 'a', 1)", 0)
            replica.kill()
            with pytest.raises(OUTAGE):
                await client.ping()


async def test_a_user_name_is_sent(server):
    with server.client() as admin:
        admin.execute_command("ACL", "SETUSER", "a@b", "on", f">{PASSWORD}", "~*", "&*", "+@all")
        admin.execute_command("ACL", "SETUSER", "default", "off")
    url = f"redis://a%40b:{quote(PASSWORD, safe='')}@127.0.0.1:{server.port}"
    async with aclosing(connect(url)) as client:
        assert await client.execute_command("ACL", "WHOAMI") == b"a@b"
    with celery_for(url) as app:
        send_and_receive(app)


@pytest.mark.parametrize("fault", ["another name", "another authority"])
async def test_a_wrong_certificate_is_refused(tmp_path, certificates, fault):
    tls = make_certificates(tmp_path, "other.test" if fault == "another name" else "127.0.0.1")
    with RedisServer(tmp_path, tls=tls) as server:
        url = server.url
        if fault == "another authority":
            url = url.replace(quote(str(tls.ca), safe=""), quote(str(certificates.ca), safe=""))
        async with aclosing(connect(url)) as client:
            with pytest.raises(redis.ConnectionError, match="certificate verify failed"):
                await client.ping()
        with celery_for(url) as app, app.connection_for_write() as connection:  # noqa: SIM117
            with pytest.raises(OperationalError, match="certificate verify failed"):
                connection.ensure_connection(max_retries=0)


async def test_clients_follow_a_failover(tmp_path):
    with SentinelGroup(tmp_path, password=PASSWORD) as group, celery_for(group.url) as app:
        async with aclosing(connect(group.url)) as client:
            await client.set("before", 1)
            send_and_receive(app)
            old = group.kill_master()
            await despite_outage(lambda: client.set("after", 2))
            assert group.wait_for_master() is not old
            group.sentinels[0].kill()
            assert await client.mget("before", "after") == [b"1", b"2"]
            send_and_receive(app)
        async with aclosing(connect(group.url)) as newcomer:
            assert await newcomer.get("after") == b"2"


async def test_a_client_leaves_a_master_that_was_demoted(tmp_path):
    with SentinelGroup(tmp_path, down_after=600) as group:
        async with aclosing(connect(group.url)) as client:
            await client.set("key", 1)
            old, new = group.servers
            with group.sentinels[0].client() as sentinel:
                wait_until(lambda: _forced_failover(sentinel), "a replica fit for promotion")
            wait_until(lambda: group.wait_for_master() is new, "the new master", 90)
            with old.client() as admin:  # as Sentinel will soon, but keeping our connection open
                admin.replicaof(new.bind, new.port)
            await despite_outage(lambda: client.eval("return redis.call('set', 'key', 2)", 0))
            with new.client() as admin:
                assert admin.get("key") == b"2"


def _forced_failover(sentinel):
    try:
        return sentinel.execute_command("SENTINEL", "FAILOVER", SentinelGroup.name)
    except redis.ResponseError:
        return False
