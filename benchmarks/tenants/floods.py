"""The noisy tenant's floods of requests. Each is sent again as soon as it is answered."""

import asyncio
import itertools
import json
from collections import Counter
from contextlib import ExitStack

from sandfleet.models.spec.units import MIB
from tests.support.raw_http import Connection, invalid_bodies, is_dropped, request, stalled_socket

from .work import SHAPES, queued

_WAITERS = 2000
_RULES = ("max_requests", "max_waiting")
_WAVE = 10.0  # seconds for which they stay
_STALLED = 50  # clients of each kind


class Floods:
    def __init__(self, target, jobs):
        self._port, self._token, self._jobs = target.port, target.token, jobs
        self.no_waits, self.over = asyncio.Lock(), False

    def rows(self):
        return self.invalid_bodies, self.listings, self.waits, self.shapes, self.statuses

    def _request(self, method, path, body=b""):
        return request(
            method, f"/v1{path}", self._token, body if isinstance(body, bytes) else json.dumps(body).encode()
        )

    async def _flood(self, requests):
        """The statuses, and the size of the largest answer."""
        statuses, largest, requests = Counter(), 0, itertools.cycle(requests)
        with await Connection.open(self._port) as connection:
            while not self.over:
                status, body = await connection.ask(next(requests))
                statuses[status] += 1
                largest = max(largest, len(body))
        del statuses[429]  # its other floods cause these
        return statuses, largest

    async def invalid_bodies(self):
        """Invalid bodies of 900 KB."""
        bodies = [self._request("POST", path, body) for path, body in invalid_bodies().values()]
        statuses, _ = await self._flood(bodies)
        refused = statuses[400] + statuses[422]
        return len(bodies) <= refused == statuses.total(), f"{refused:,} of {statuses.total():,} were refused"

    async def listings(self):
        """Listing, and waiting for, 40 jobs with commands of 1 MB."""
        page = self._request("GET", f"/jobs?limit=1000&cursor={self._jobs.cursor}")
        statuses, largest = await self._flood(
            [page, self._request("POST", "/jobs/wait", {"ids": self._jobs.large})]
        )
        right = set(statuses) == {200} and MIB < largest < 4 * MIB
        return right, f"{statuses[200]:,} answers, of at most {largest / MIB:.1f} MiB"

    async def shapes(self):
        """Submitting jobs of different shapes."""
        count = 0
        with await Connection.open(self._port) as connection:
            while not self.over:
                status, body = await connection.ask(
                    self._request("POST", "/jobs", queued(1000 + count % 10_000))
                )
                if status == 201:
                    count, cancel = count + 1, self._request("POST", f"/jobs/{json.loads(body)['id']}/cancel")
                    while (await connection.ask(cancel))[0] == 429:
                        pass
        right = len(self._jobs.queued) == SHAPES and count > 0
        return right, f"{len(self._jobs.queued)} stayed queued, and {count:,} more came and went"

    async def statuses(self):
        """Asking for the status of queued jobs."""
        statuses, _ = await self._flood([self._request("GET", f"/jobs/{job}") for job in self._jobs.queued])
        return set(statuses) == {200}, f"{statuses[200]:,} answers"

    async def waits(self):
        """Waves of 2,000 waiting calls, whose callers hang up."""
        job = self._jobs.parent
        kinds = [
            self._request("GET", f"/jobs/{job}?wait=300"),
            self._request("POST", "/jobs/wait", {"ids": [job], "wait": 300}),
            self._request("POST", f"/jobs/{job}/tether?wait=300&grace=3600"),
        ]
        refusals, waves, freed = Counter(), 0, 0

        async def wait(connection, call):
            while b"waiting calls" not in (body := (await connection.ask(call))[1]):
                refusals[next((rule for rule in _RULES if rule.encode() in body), "other")] += 1
                await asyncio.sleep(1)
            refusals["max_waiting"] += 1

        while not self.over:
            async with self.no_waits:
                with ExitStack() as stack:
                    connections = [
                        stack.enter_context(await Connection.open(self._port)) for _ in range(_WAITERS)
                    ]
                    tasks = [
                        asyncio.create_task(wait(*each)) for each in zip(connections, itertools.cycle(kinds))
                    ]
                    await asyncio.sleep(_WAVE)
                    for task in tasks:
                        task.cancel()
                waves, freed = waves + 1, freed + await self._may_wait()
        right = refusals["max_waiting"] > 0 and not refusals["other"]
        saw = "{max_waiting:,} refusals named `max_waiting` and {max_requests:,} `max_requests`".format_map(
            refusals
        )
        return right and freed == waves, f"{saw}; {freed} of {waves} waves were let go"

    async def _may_wait(self):
        with await Connection.open(self._port) as connection:
            for _ in range(5):
                await asyncio.sleep(1)
                if (await connection.ask(self._request("GET", f"/jobs/{self._jobs.parent}?wait=0.1")))[
                    0
                ] == 200:
                    return True
        return False

    async def stalled_clients(self):
        """Clients that never read, never finish a body, or never send a request."""
        kinds = [
            self._request("GET", f"/jobs?cursor={self._jobs.cursor}"),
            self._request("POST", "/jobs", b" " * 100_000)[:-1],
            b"",
        ]
        with ExitStack() as stack:
            left = [stack.enter_context(stalled_socket(self._port, sent)) for sent in kinds * _STALLED]
            while left := [each for each in left if not is_dropped(each)]:
                await asyncio.sleep(1)
        return True, f"all {len(kinds) * _STALLED} were dropped"
