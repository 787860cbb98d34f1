"""A worker's side of the ledger without VMs, for tests of the API in which a VM would add nothing."""

import asyncio
import hashlib
import json
import secrets
from contextlib import asynccontextmanager
from dataclasses import replace

from sandfleet.models.spec.job import JobSpec
from sandfleet_scheduler.scheduling.retention import Retention
from sandfleet_store.backends import open_backends
from sandfleet_store.histograms import observe
from sandfleet_store.ledger.accounts.amounts import JobUsage
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import AttemptReport, Outcome
from sandfleet_store.ledger.leases.workers import WorkerRegistration
from sandfleet_store.ledger.scheduling.view import ResourceVector
from sandfleet_store.log_format import SEGMENT, STDERR, STDOUT, frames, segment_key
from sandfleet_store.records import artifact_key
from sandfleet_store.runtime.settings import Settings
from tests.support.processes import scaled

SUCCESS = Outcome("succeeded", exit_code=0)


async def eventually(read, timeout=60):
    """Return the first true value of the coroutine function `read`."""
    async with asyncio.timeout(scaled(timeout)):
        while not (value := await read()):
            await asyncio.sleep(0.01)
    return value


@asynccontextmanager
async def fleet_of(cluster):
    """The cluster's ledger and store, opened in this process."""
    names = ("redis_url", "store_url", "fleet_key")
    given = {name: cluster.env[f"SANDFLEET_{name.upper()}"] for name in names}
    async with open_backends(Settings.load(**given)) as fleet:
        yield fleet


def retention(fleet, **settings):
    return Retention(replace(fleet, settings=fleet.settings.model_copy(update=settings)))


async def queue_many(fleet, tenant, count, **fields):
    """Straight into the ledger, where they wait for an hour."""
    submission = Submission(JobSpec(command="true", delay=3600, **fields), "base@1")
    await fleet.ledger.jobs.submit_all(tenant, [submission] * count, SubmitSettings())


class StandIn:
    """It reads no queue, so its servers need a long `claim_within`."""

    def __init__(self, fleet, name="stand-in", slots=8):
        self.fleet, self.name, self._lease = fleet, name, secrets.token_hex(8)
        self._capacity = ResourceVector(slots, 8, 8192, 65536)

    async def join(self, warm=None, **offered):
        offer = WorkerRegistration(
            self.name, "home", "process", self._capacity, "qemu", "0", "tcg", 3600, 0, 1, **offered
        )
        assert await self.fleet.ledger.workers.register(offer, self._lease)
        await self.fleet.ledger.workers.renew(self.name, self._lease, warm=warm)
        return self

    async def begin_to_stop(self):
        await self.fleet.ledger.workers.renew(self.name, self._lease, draining=True)

    async def leave(self):
        await self.fleet.ledger.workers.resign(self.name, self._lease)

    async def claim(self, job_id):
        """Wait until a server has assigned the job here, and start its next attempt."""
        number = (await self.fleet.ledger.jobs.read(None, [job_id]))[job_id].attempts + 1
        return await eventually(lambda: self.try_claim(job_id, number))

    async def try_claim(self, job_id, number):
        claim = await self.fleet.ledger.attempts.claim(job_id, number, self._lease, secrets.token_hex(8))
        return claim and Attempt(self.fleet, claim)

    async def run(self, job_id, stdout=b"", **ending):
        attempt = await self.claim(job_id)
        await attempt.write(stdout)
        await attempt.end(**ending)

    async def build(self, api, name, details=None):
        """A new version, with no image behind it."""
        recipe = {"recipe": {"dockerfile": "FROM scratch"}}
        await self.end_build(
            (await api.json("POST", f"/v1/templates/{name}/builds", json=recipe))["id"], name, details
        )

    async def end_build(self, job, name, details=None):
        ledger, claim = self.fleet.ledger, (await self.claim(job)).claim
        await ledger.snapshots.publish(job, token := claim.token, ledger.snapshots.new_id(), "0" * 64, [])
        version = {"name": name, "document": "{}", "details": json.dumps(details or {})}
        version |= {"tags": claim.spec.tags, "current": claim.spec.current}
        assert await ledger.attempts.commit(job, token, SUCCESS, AttemptReport({}, version=version))


class Attempt:
    def __init__(self, fleet, claim):
        self._ledger, self._store, self.claim = fleet.ledger, fleet.store, claim
        self._output, self._log, self._stored = {STDOUT: b"", STDERR: b""}, b"", 0

    async def write(self, data, stream=STDOUT):
        self._output[stream] += data
        self._log += b"".join(frames(stream, data))
        while len(self._log) - self._stored >= SEGMENT:
            await self._store_segment()
        job, token = self.claim.job, self.claim.token
        await self._ledger.attempts.append_log(job, token, self._stored, 0, self._log[self._stored :])

    async def end(self, outcome=SUCCESS, artifacts=(), score=None):
        await self._ledger.meters.report(self.claim.job, self.claim.token, JobUsage(), last=True)
        await self._store_segment()
        size = sum(map(len, set(dict(artifacts).values())))
        await self._ledger.accounts.count_artifacts(self.claim.job, self.claim.token, size)
        result = {"artifacts": [await self._store_file(*item) for item in dict(artifacts).items()]}
        for name, data in zip(("stdout", "stderr"), self._output.values(), strict=True):
            result |= {name: data[-4096:].decode(errors="replace"), f"{name}_size": len(data)}
        counts = {"starts|pool": 1, **observe("phase", "run", 0.2)}
        report = AttemptReport(result, self._stored, counts, score=score)
        assert await self._ledger.attempts.commit(self.claim.job, self.claim.token, outcome, report)

    async def _store_segment(self):
        if data := self._log[self._stored : self._stored + SEGMENT]:
            await self._store.put_bytes(segment_key(self.claim.prefix, self._stored), data)
            self._stored += len(data)

    async def _store_file(self, path, data):
        sha256 = hashlib.sha256(data).hexdigest()
        await self._store.put_bytes(artifact_key(self.claim.prefix, sha256), data)
        return {"path": path, "size": len(data), "sha256": sha256}
