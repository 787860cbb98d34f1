"""What the ledger needs of a Redis, checked at start. This never uses CONFIG, which may be turned off."""

from collections.abc import Mapping
from typing import Any

import structlog
from redis import exceptions

from sandfleet.errors import HostError

from ..runtime.redis_pool import read_hello
from .connection import LedgerConnection

log = structlog.get_logger()

_VERSIONS = "use Redis 7.0, Redis 7.2.5 or later, or Valkey 7.2.6 or later"
_MODES = {
    "cluster": "runs in cluster mode, where a script cannot change all of the ledger; use one with that off",
    "sentinel": "is a sentinel; write its URL as sentinel://HOST:PORT/MASTER",
}
_ROUND_NUMBER = 100_000_000


async def check_server(connection: LedgerConnection) -> None:
    """Raise HostError for a Redis on which the ledger's scripts fail, or give wrong results."""
    with connection.redis() as redis:
        try:
            problem = await _incompatibility(redis)
        except exceptions.ResponseError as error:
            if "cluster mode" in str(error):  # at the choice of a database, before any command of ours
                problem = _MODES["cluster"]
            elif "unknown command" in str(error):
                problem = f"lacks a command that Sandfleet needs ({error}); {_VERSIONS}"
            else:
                raise
    if problem:
        raise HostError(f"Redis at {connection.name} {problem}")


async def _incompatibility(redis: Any) -> str | None:
    hello = read_hello(await redis.execute_command("HELLO", 2))
    if problem := _MODES.get(hello.get("mode", "")):
        return problem
    if int(hello["version"].partition(".")[0]) < 7:
        return f"is version {hello['version']}, which is too old; {_VERSIONS}"
    # The version does not tell: a Valkey without this bug may give that of a Redis with it.
    passed = (await redis.eval(f"return redis.call('PING', {_ROUND_NUMBER})", 0)).decode()
    if passed != str(_ROUND_NUMBER):
        return (
            f"is version {hello['version']}, whose scripts turn {_ROUND_NUMBER} into {passed} "
            f"and would corrupt the ledger; {_VERSIONS}"
        )
    return None


async def check_durability(connection: LedgerConnection, *, allow_lossy: bool) -> None:
    """Raise HostError for a Redis that is set to lose accepted jobs, unless the operator allows that."""
    with connection.redis() as redis:
        try:
            info = await redis.info()
        except exceptions.ResponseError as error:
            log.warning(f"cannot tell whether Redis keeps jobs through a restart, or may evict them: {error}")
            return
    for hazard in _hazards(info):
        if not allow_lossy:
            raise HostError(
                f"Redis at {connection.name} {hazard}, "
                "or accept the risk with SANDFLEET_ALLOW_LOSSY_REDIS=true"
            )
        log.warning(f"Redis {hazard}")


def _hazards(info: Mapping[str, Any]) -> list[str]:
    found = []
    if not info.get("aof_enabled") and not info.get("connected_slaves"):
        found.append("has no append-only file and no replica, so a restart loses jobs; set `appendonly yes`")
    if info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction":
        found.append("may evict keys, and jobs with them; set `maxmemory-policy noeviction`")
    return found
