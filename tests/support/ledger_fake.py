"""fakeredis in the place of a `RedisServer`, for unit tests. It runs the ledger's real Lua."""

from unittest.mock import AsyncMock

import fakeredis
import pytest

from sandfleet_store import ledger
from sandfleet_store.runtime import redis_url

# fakeredis has no MEMORY USAGE. The length of a key's dump grows with its content too.
_MEMORY_USAGE = """
local redis = {call = function(command, ...)
  if command ~= 'MEMORY' then return redis.call(command, ...) end
  local dump = redis.call('DUMP', (select(2, ...)))
  return dump and #dump
end}
"""


class _Client(fakeredis.FakeAsyncRedis):
    def eval(self, script, *arguments):
        return super().eval(_MEMORY_USAGE + script, *arguments)


class FakeRedisServer:
    url = "redis://redis.test/0"

    def __init__(self):
        self._data = fakeredis.FakeServer()

    def client(self):
        return fakeredis.FakeRedis(server=self._data)

    def connect(self, url, *, timeout):
        return _Client(server=self._data, protocol=2)


@pytest.fixture(scope="module", name="server")
def fake_server():
    server = FakeRedisServer()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(redis_url, "connect", server.connect)
        patch.setattr(ledger, "check_server", AsyncMock())  # fakeredis gives its own version as Redis's
        yield server
