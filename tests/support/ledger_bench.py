"""A worker's side of snapshots and sandboxes, played against the ledger."""

import hashlib
import json
import secrets

from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.connection import new_id
from sandfleet_store.ledger.jobs.submission import StartSource, Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import AttemptReport, Outcome
from sandfleet_store.ledger.scheduling.backlog import Choice
from sandfleet_store.ledger.storage.parts import NewPart
from sandfleet_store.ledger.storage.volumes import NewVersion
from tests.support.ledger import HOUR, record, start


class Bench:
    """Plays the worker `w`."""

    def __init__(self, ledger, lease):
        self.ledger, self.lease = ledger, lease

    async def start(self, job):
        return await start(self.ledger, job, "w", self.lease)

    async def sandbox(self, **fields):
        made = await self.ledger.jobs.enter(
            "default", Submission(SandboxSpec(**fields), "base@1"), SubmitSettings(0)
        )
        return made.id, await self.live(made.id)

    async def live(self, sandbox):
        token = await self.start(sandbox)
        assert await self.ledger.sandboxes.go_live(sandbox, token, "restore")
        return token

    async def claim(self, job):
        [assignment] = await self.ledger.backlog.assign([Choice(job, "w")], HOUR)
        return await self.ledger.attempts.claim(job, assignment.attempt, self.lease, secrets.token_hex(8))

    async def end(self, job, state):
        """Run it to that state, or cancel it."""
        if state == "cancelled":
            await self.ledger.jobs.cancel("default", job)
            return
        assert await self.ledger.attempts.commit(
            job, await self.start(job), Outcome(state), AttemptReport({})
        )

    async def ready(self, *jobs):
        """Which of them a scheduler could place."""
        heads = {head.id for lane in (await self.ledger.backlog.view(32)).lanes for head in lane.heads}
        return [job for job in jobs if job in heads]

    async def store(self, *parts):
        hashes = [hashlib.sha256(part.encode()).hexdigest() for part in parts]
        for sha256 in hashes:
            if not await self.ledger.parts.find(sha256):
                await self.ledger.parts.complete(
                    NewPart(sha256, "default"), await self.ledger.parts.begin(sha256), 100
                )
        return hashes

    async def stage(self, job, token, **contents):
        versions = {
            name: NewVersion(new_id("ver"), json.dumps({"content": content}), await self.store(content))
            for name, content in contents.items()
        }
        return await self.ledger.volumes.stage(job, token, versions)

    @staticmethod
    def content(document):
        return json.loads(document)["content"]

    async def publish(self, job, token, *parts):
        hashes = await self.store(*parts)
        name = self.ledger.snapshots.new_id()
        assert await self.ledger.snapshots.publish(job, token, name, hashes[-1], hashes) == "published"
        return name

    async def stored(self, *parts):
        """Which of the parts outlast a collection."""
        await self.ledger.snapshots.collect(0, 0)
        return [
            part for part in parts if await self.ledger.parts.find(hashlib.sha256(part.encode()).hexdigest())
        ]

    async def after(self, parent, **fields):
        submission = Submission(JobSpec(command="x", **fields), "base@1", StartSource(parent=parent))
        return (await self.ledger.jobs.enter("default", submission, SubmitSettings())).id

    async def get(self, job):
        return await record(self.ledger, job)

    async def tenant(self):
        return await self.ledger.tenants.get("default")
