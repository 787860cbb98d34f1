"""A new ledger for each test, on the fixture `server`: fakeredis in the unit tier, or else `real_server`.

A module of the integration tier runs a unit module's tests again by importing them.
"""

import pytest

from sandfleet_store.ledger import Ledger
from tests.support.ledger import join
from tests.support.ledger_bench import Bench
from tests.support.redis import RedisServer


@pytest.fixture(scope="module", name="server")
def real_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), appendonly=False) as server:
        yield server


@pytest.fixture
def redis(server):
    with server.client() as client:
        client.flushall()
        yield client


@pytest.fixture
async def ledger(server, redis):
    ledger = Ledger(server.url, timeout=60)
    await ledger.open()
    yield ledger
    await ledger.close()


@pytest.fixture
async def bench(ledger):
    return Bench(ledger, await join(ledger, "w", compat="x", platform="test"))
