import hashlib
import random
import secrets
from dataclasses import replace

import pytest

from sandfleet_store.chunks.cutting import BLOCK
from sandfleet_store.ledger.scheduling.backlog import Choice
from tests.support.backups import settings_for
from tests.support.ledger import submit
from tests.support.ledger_fixtures import bench, ledger, real_server, redis  # noqa: F401
from tests.support.stand_in import Attempt
from tests.support.storage_fleet import StorageFleet, use_small_chunks


class Fleet(StorageFleet):
    """With jobs' output and uploads too."""

    def content(self, blocks=12):
        return self.rng.randbytes(blocks * BLOCK)

    def files(self, *folders):
        root = self.folder / "store"
        found = (path for folder in folders or ["."] for path in (root / folder).rglob("*") if path.is_file())
        return {str(path.relative_to(root)) for path in found}

    async def begin(self, job=None):
        job = job or await submit(self.ledger, "a")
        [assigned] = await self.ledger.backlog.assign([Choice(job, "first")], 3600)
        claim = await self.ledger.attempts.claim(
            job, assigned.attempt, self.leases["first"], secrets.token_hex(8)
        )
        return Attempt(self.backends, claim)

    async def job(self, job=None, output=b"output"):
        await (attempt := await self.begin(job)).write(output)
        await attempt.end(artifacts={"out": b"artifact of " + output})
        return attempt.claim.job

    async def upload(self, data):
        sha256 = hashlib.sha256(data).hexdigest()
        await self.store.put_bytes(name := await self.ledger.uploads.begin("a", sha256, len(data)), data)
        await self.ledger.uploads.complete("a", sha256, name, len(data))
        return sha256


@pytest.fixture
async def fleet(server, redis, tmp_path, monkeypatch):  # noqa: F811
    use_small_chunks(monkeypatch)
    async with Fleet(tmp_path, server.url) as fleet:
        fleet.backends = replace(fleet.backends, settings=settings_for(server.url, tmp_path / "store"))
        fleet.rng = random.Random(0)
        await fleet.backends.keys.load()
        yield fleet
