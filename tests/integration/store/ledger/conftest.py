"""A ledger on a Redis of its own."""

import pytest

from sandfleet_store.ledger import Ledger
from tests.support.ledger import join
from tests.support.ledger_bench import Bench
from tests.support.redis import RedisServer


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def redis(server):
    with server.client() as client:
        yield client


@pytest.fixture
async def ledger(server):
    ledger = Ledger(server.url, timeout=60)
    await ledger.open()
    yield ledger
    await ledger.close()


@pytest.fixture
async def bench(ledger):
    return Bench(ledger, await join(ledger, "w", compat="x", platform="test"))
