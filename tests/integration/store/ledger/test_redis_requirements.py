"""The kinds of Redis that servers and workers refuse at start."""

import shutil
import subprocess

import pytest
from structlog.testing import capture_logs

from sandfleet.errors import HostError
from sandfleet_store.backends import open_backends
from sandfleet_store.runtime.settings import Settings
from tests.support.cluster import clean_environment, sandfleet
from tests.support.ledger import submit
from tests.support.redis import RedisServer, wait_for_replica

LOSSY = [
    ({"appendonly": "no"}, "appendonly yes"),
    ({"maxmemory": "1gb", "maxmemory-policy": "volatile-lru"}, "maxmemory-policy noeviction"),
]


@pytest.fixture
def server(tmp_path):
    """One for each test, since they change or kill it."""
    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def settings(tmp_path):
    return {"store_url": (tmp_path / "objects").as_uri(), "fleet_key": "k" * 32}


async def warnings_at_start(url, settings, **more):
    with capture_logs() as events:
        async with open_backends(Settings(redis_url=url, **settings, **more)) as fleet:
            await submit(fleet.ledger)
    return [event["event"] for event in events if event["log_level"] == "warning"]


def configure(server, config):
    """And then take CONFIG away, as managed services do."""
    with server.client() as client:
        for name, value in config.items():
            client.config_set(name, value)
        client.execute_command("ACL", "SETUSER", "default", "-config")


@pytest.mark.parametrize("config", [{}, {"maxmemory": "1gb"}, {"maxmemory-policy": "allkeys-lru"}])
async def test_a_redis_that_keeps_its_keys_is_accepted_in_silence(server, settings, config):
    configure(server, config)
    assert await warnings_at_start(server.url, settings) == []


@pytest.mark.parametrize(("config", "advice"), LOSSY)
async def test_a_redis_that_may_lose_jobs_is_refused_unless_allowed(server, settings, config, advice):
    configure(server, config)
    with pytest.raises(HostError, match=f"`{advice}`.*SANDFLEET_ALLOW_LOSSY_REDIS"):
        await warnings_at_start(server.url, settings)
    [warning] = await warnings_at_start(server.url, settings, allow_lossy_redis=True)
    assert advice in warning


async def test_a_replica_stands_in_for_the_append_only_file(server, settings, tmp_path):
    configure(server, {"appendonly": "no"})
    with RedisServer(tmp_path / "replica", replica_of=server):
        wait_for_replica(server)
        assert await warnings_at_start(server.url, settings) == []


async def test_a_redis_that_hides_its_settings_is_still_usable(server, settings):
    with server.client() as client:
        client.execute_command("ACL", "SETUSER", "default", "-info", "-config")
    assert ["cannot tell" in warning for warning in await warnings_at_start(server.url, settings)] == [True]


async def test_cluster_mode_is_refused_with_its_cause(settings, tmp_path):
    with RedisServer(tmp_path / "redis", cluster=True) as server:
        for database in "01":
            with pytest.raises(HostError, match="runs in cluster mode"):
                await warnings_at_start(server.url.removesuffix("0") + database, settings)
        env = clean_environment(redis_url=server.url, home=tmp_path, listen="127.0.0.1:0", **settings)
        done = sandfleet("server", env=env)
    assert done.returncode != 0
    assert (b"runs in cluster mode" in done.stderr, b"Traceback" in done.stderr) == (True, False)


@pytest.mark.full
@pytest.mark.parametrize(
    ("package", "cause"),
    [
        ("redis-server=6.2.6", "6.2.6, which is too old"),
        ("redis-server=7.2.4", "7.2.4, whose scripts turn 100000000 into 1e"),
        ("redis-server=7.2.5", None),
        ("valkey-server", None),  # it gives 7.2.4 as its Redis version
    ],
)
async def test_versions_are_judged_by_how_their_scripts_pass_numbers(settings, tmp_path, package, cause):
    if not shutil.which("micromamba"):
        pytest.skip("other versions of Redis come from conda-forge, and there is no micromamba")
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"]
    subprocess.run([*create, "--prefix", tmp_path / "env", package], check=True)
    program = tmp_path / "env/bin" / package.partition("=")[0]
    with RedisServer(tmp_path / "redis", program=str(program)) as server:
        if cause:
            with pytest.raises(HostError, match=cause):
                await warnings_at_start(server.url, settings)
        else:
            assert await warnings_at_start(server.url, settings) == []
