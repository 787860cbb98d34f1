"""A stand-in worker that takes whatever it is assigned, and ends each job as its command says."""

import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager

from sandfleet_store.ledger.leases.attempts import FAULT, Outcome
from sandfleet_store.runtime.aio import background
from tests.support.stand_in import SUCCESS, eventually

_OUTCOMES = {
    "fail": Outcome("failed", exit_code=3),
    "slow": Outcome("timed_out", "it ran out of time"),
    "fault": Outcome(FAULT, "the VMM crashed"),
}


class Puppet:
    """By a command's first word: `fail`, `slow`, `fault`, `hang` (until cancelled), or else success.

    Once `healed`, `fault` and `hang` succeed too. The command is also the job's output.
    `score A B ...` gives A at its first start, B at the next, and so on. `flaky` fails only its first start.
    """

    def __init__(self, worker):
        self._worker, self._ledger = worker, worker.fleet.ledger
        self.started = Counter()  # by command
        self.hanging = {}
        self.healed = False

    async def until_hanging(self, count):
        async def enough():
            return len(self.hanging) == count

        await eventually(enough)

    async def _run(self):
        while True:
            with self._ledger.connection.redis() as redis:
                assigned = [job.decode() for job in await redis.smembers(f"sf:assigned:{self._worker.name}")]
            for job, record in sorted((await self._ledger.jobs.read(None, assigned)).items()):
                if not record.token:
                    await self._start(job, record)
                elif job in self.hanging and record.cancel:
                    await self.hanging.pop(job).end(Outcome("cancelled", record.cancel))
                elif job in self.hanging and self.healed:
                    await self.hanging.pop(job).end()
            await asyncio.sleep(0.005)

    async def _start(self, job, record):
        if not (attempt := await self._worker.try_claim(job, record.attempts + 1)):
            return  # cancelled meanwhile
        command = attempt.claim.spec.command
        self.started[command] += 1
        word = command.split()[0]
        await attempt.write(command.encode())
        if self.healed and word in ("fault", "hang"):
            await attempt.end()
        elif word == "hang":
            self.hanging[job] = attempt
        elif word == "score":
            await attempt.end(score=json.loads(command.split()[self.started[command]]))
        elif word == "flaky":
            await attempt.end(_OUTCOMES["fail"] if self.started[command] == 1 else SUCCESS)
        else:
            await attempt.end(_OUTCOMES.get(word, SUCCESS))


@asynccontextmanager
async def puppet_of(worker):
    puppet = Puppet(worker)
    async with background(puppet._run()):
        yield puppet
