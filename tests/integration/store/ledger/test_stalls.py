"""The unit tests again, on a real Redis."""

import asyncio
import signal

import pytest

from tests.support.cluster import Cluster
from tests.support.ledger import join
from tests.support.stand_in import eventually, fleet_of
from tests.unit.store.ledger.test_stalls import *  # noqa: F403


@pytest.mark.full
async def test_a_real_server_that_is_stopped_now_and_then_ends_a_dead_workers_lease(tmp_path):
    with Cluster(tmp_path) as cluster:
        server = cluster.add_server()
        async with fleet_of(cluster) as fleet:
            await join(fleet.ledger, "dead", lease_time=4)

            async def ended_after_another_stall():
                server.signal(signal.SIGSTOP)
                try:
                    await asyncio.sleep(1.5)
                finally:
                    server.signal(signal.SIGCONT)
                await asyncio.sleep(1)
                return any(event["event"] == "lease expired" for event in server.events())

            await eventually(ended_after_another_stall)
