"""What a released fleet stored can be verified, backed up and restored before its upgrade."""

import pytest

from sandfleet_store.backends import open_backends
from sandfleet_store.backup.create import back_up
from sandfleet_store.verify.fleet import Verifier
from tests.compatibility.samples import RELEASES, SETTINGS, filled_store, load_ledger, read
from tests.support.backups import database, restored, settings_for
from tests.support.ledger import HOUR


async def faults(backends):
    await (verifier := Verifier(backends, quick=False)).run()
    return {(fault.state, fault.object) for problem in verifier.problems for fault in problem.faults}


@pytest.mark.parametrize("release", RELEASES)
async def test_only_the_large_parts_that_its_sample_leaves_out_are_missing(server, redis, tmp_path, release):
    load_ledger(redis, read(release, "ledger.json"))
    folder, objects = tmp_path / "objects", read(release, "objects.json")
    await (await filled_store(release, folder)).close()
    recorded = {redis.hget(name, "object").decode() for name in redis.keys("sf:part:*")}
    left_out = {("missing", key) for key in recorded - objects.keys()}
    async with open_backends(settings_for(server.url, folder, **SETTINGS)) as old:
        await back_up(old, tmp_path / "backup", HOUR)
        assert set() < (found := await faults(old)) <= left_out
    async with restored(tmp_path / "backup", settings_for(database(server, 1), folder, **SETTINGS)) as back:
        assert await faults(back) == found
