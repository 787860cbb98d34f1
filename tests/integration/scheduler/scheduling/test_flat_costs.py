"""A request costs Redis the same whatever the size of the fleet and its queue. On a real Redis."""

import itertools
import secrets
import time
from types import SimpleNamespace

import pytest

from sandfleet import InvalidRequest
from sandfleet.models.spec.job import JobSpec
from sandfleet_scheduler.admission.pipeline import Admitter
from sandfleet_scheduler.api.auth import Caller
from sandfleet_scheduler.api.routes.jobs.lifecycle import get_job
from sandfleet_scheduler.api.routes.workers import get_status
from sandfleet_scheduler.api.services import Services
from sandfleet_scheduler.scheduling.scheduler import Scheduler
from sandfleet_store.backends import open_backends
from sandfleet_store.ledger import connection
from sandfleet_store.ledger.scheduling import mirror
from sandfleet_store.ledger.scheduling.view import ResourceVector
from sandfleet_store.runtime.settings import Settings
from tests.support.ledger import join, start, submit
from tests.support.redis import RedisServer

CALLER = Caller("default", frozenset({"submit"}))


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path / "redis", appendonly=False) as server:
        yield server


@pytest.fixture
async def fleet(redis, tmp_path, monkeypatch):
    # The clocks stand still: reading everything, and counting the replicas, go by time and not by requests.
    for module in (mirror, connection):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: 1.0, time=time.time))
    given = {
        "redis_url": redis.url,
        "store_url": (tmp_path / "store").as_uri(),
        "fleet_key": secrets.token_hex(32),
    }
    async with open_backends(Settings.load(allow_lossy_redis=True, **given)) as fleet:
        yield fleet


async def test_a_submit_its_placement_and_its_status_take_the_same_commands_at_any_size(fleet, redis):
    ledger, numbers = fleet.ledger, itertools.count()
    services, scheduler = Services(fleet, ledger.job_events()), Scheduler(fleet)

    async def grow(hosts, shapes):
        for _ in range(hosts):
            lease = await join(
                ledger, name := f"host-{next(numbers)}", capacity=ResourceVector(3, 4, 4096, 65536)
            )
            await start(ledger, job := await submit(ledger, memory=4000, priority=100), name, lease)
        for _ in range(shapes):
            await submit(ledger, disk=1000 + next(numbers))
        return job

    async def one_of_each():
        admitter = Admitter(fleet, services.view, await ledger.tenants.get("default"), CALLER.name)
        job, _ = await admitter.submit(
            JobSpec(command="true", template="base", disk=1000 + next(numbers)), None
        )
        assert await scheduler.place() is None
        assert (
            await get_job(job.id, CALLER, services)
        ).waiting == "waiting for a worker with 512M of memory free"
        await get_status(CALLER, services)
        with pytest.raises(InvalidRequest, match="too large"):
            await admitter.submit(JobSpec(command="true", template="base", cpus=5), None)

    async def commands():
        with redis.client() as client:
            client.zadd("sf:preemptible", {job: 100})  # so that placement looks for jobs to freeze
            await one_of_each()
            client.config_resetstat()
            await one_of_each()
            found = {name: each["calls"] for name, each in client.info("commandstats").items()}
        assert "cmdstat_smembers" not in found
        return found

    job = await grow(2, 20)
    small = await commands()
    await grow(40, 400)
    assert await commands() == small
