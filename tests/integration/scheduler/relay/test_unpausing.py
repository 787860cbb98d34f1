"""The end of the pause of a sandbox that still runs."""

from sandfleet.errors import HostError
from sandfleet_scheduler.relay.control import SandboxControl
from sandfleet_scheduler.scheduling.fleet_view import FleetView


class CannotFreeze:
    asked = 0

    async def control(self, *_):
        self.asked += 1
        raise HostError("it could not be frozen, and runs on")


async def once(*_):
    yield


async def running(api, worker):
    id, fleet = (await api.json("POST", "/v1/sandboxes", json={}))["id"], worker.fleet
    assert await fleet.ledger.sandboxes.go_live(id, (await worker.claim(id)).claim.token, "boot")
    return SandboxControl(fleet, FleetView(fleet.ledger), CannotFreeze(), once, "acme", id)


async def test_one_that_cannot_be_frozen_can_be_used_again(api, worker):
    sandbox = await running(api, worker)
    await worker.fleet.ledger.sandboxes.pause(sandbox.id, 3600, "test")
    await sandbox.unpause("test", None)
    assert not (await sandbox.record()).paused


async def test_one_that_another_request_has_resumed_is_not_frozen(api, worker):
    sandbox = await running(api, worker)
    await sandbox.unpause("test", None)
    assert not sandbox.workers.asked
