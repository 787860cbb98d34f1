"""Polls of a watcher that fail after the sandbox has handed out its events."""

from types import SimpleNamespace

import httpx
import pytest
from starlette.requests import ClientDisconnect

from sandfleet import AsyncClient, Conflict, SandfleetError
from sandfleet_scheduler.api.middleware.calls import current
from sandfleet_scheduler.e2b.inside import watching
from sandfleet_scheduler.e2b.inside.target import Target
from tests.support.ledger_fake import fake_server  # noqa: F401
from tests.support.ledger_fixtures import ledger, redis  # noqa: F401


class Watcher:
    """As in a guest, a repeat of the last key gets the same events."""

    def __init__(self):
        self.waiting, self.fails, self._key, self._taken = [], False, None, []

    def note(self, *names):
        self.waiting += [{"kind": "created" if name else "missed", "path": f"/w/{name}"} for name in names]

    def answer(self, request):
        if request.content != self._key:
            self._key, self._taken, self.waiting = request.content, self.waiting, []
        if self.fails:
            self.fails = False
            return httpx.Response(409, json={"code": "conflict", "detail": "the guest got no further"})
        return httpx.Response(200, json={"id": "w", "path": "/w", "events": self._taken})

    async def handle(self):
        fleet = AsyncClient("http://api.test", token="-", transport=httpx.MockTransport(self.answer))
        return await fleet.get_sandbox("sbx_1", check=False)


@pytest.fixture
def watcher():
    return Watcher()


@pytest.fixture
def poll(watcher, ledger):  # noqa: F811
    session = SimpleNamespace(front=SimpleNamespace(services=SimpleNamespace(ledger=ledger)))

    async def names(*, hangs_up=False):
        token = current.set(SimpleNamespace(gone=hangs_up))
        try:
            target = Target(session, await watcher.handle(), None, None)
            reply = await watching.get_watcher_events(target, SimpleNamespace(watcher_id="w"))
        finally:
            current.reset(token)
        return [each["name"] for each in reply["events"]]

    return names


async def test_the_events_of_a_poll_that_failed_come_with_the_next(watcher, poll):
    watcher.note("a")
    watcher.fails = True
    with pytest.raises(Conflict):
        await poll()
    watcher.note("b")
    with pytest.raises(ClientDisconnect):
        await poll(hangs_up=True)
    assert [await poll(), await poll(), await poll()] == [["a"], ["b"], []]


async def test_a_gap_is_raised_once_and_the_events_around_it_follow(watcher, poll):
    for _ in range(2):
        watcher.note("a", "", "b")
        with pytest.raises(SandfleetError, match="were missed"):
            await poll()
        assert [await poll(), await poll()] == [["a", "b"], []]


async def test_a_native_handle_loses_no_events_either(watcher):
    box, watcher.fails = await watcher.handle(), True
    watcher.note("a")
    with pytest.raises(Conflict):
        await box.take_events("w")
    assert [[each.path for each in (await box.take_events("w")).events] for _ in range(2)] == [["/w/a"], []]


async def test_events_that_a_key_has_fetched_do_not_come_again(watcher):
    box, watcher.fails = await watcher.handle(), True
    watcher.note("a")
    with pytest.raises(Conflict):
        await box.take_events("w", key="0123456789abcdef")
    assert len((await box.take_events("w", key="0123456789abcdef")).events) == 1
    assert (await box.take_events("w")).events == []
