"""A server's relay against a worker's endpoint, over real sockets and with no VM."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse

from sandfleet import Conflict, HostError, Unavailable
from sandfleet_scheduler.api.relay import NotHere, Relay
from sandfleet_store import proof
from sandfleet_store.endpoint import serving
from sandfleet_store.keys import Keys
from sandfleet_store.ledger.sandboxes import Place
from sandfleet_workers.gate import Gate
from sandfleet_workers.session import Defaults, Session
from sandfleet_workers.session.actions import ACTIONS
from sandfleet_workers.session.endpoint import sandbox_routes
from tests.support.processes import free_port
from tests.support.tls import make_certificates


def fleet(key=b"ours", ca=None):
    settings = SimpleNamespace(worker_ca_file=ca)
    return SimpleNamespace(keys=Keys(None, key.decode()), settings=settings)


class Hosted:
    def __init__(self):
        guest = SimpleNamespace(channel=SimpleNamespace(failure=None))
        self.session = Session(guest, Defaults({}, "/", "root", 10), gate=Gate())
        self.lookups = 0

    def find(self, sandbox, token):
        self.lookups += 1
        return self if (sandbox, token) == ("box", "token") else None

    async def control(self, action, body):
        if action == "fail":
            raise Conflict("no room")
        return {action: body}


@asynccontextmanager
async def worker(app, tls=None):
    address = f"127.0.0.1:{free_port()}"
    settings = SimpleNamespace(tls_cert=tls and tls.cert, tls_key=tls and tls.key)
    async with serving(app, address, settings):
        yield Place("box", "token", "worker-1", f"{'https' if tls else 'http'}://{address}")


def endpoint(hosted):
    return Starlette(routes=sandbox_routes(fleet().keys.for_proofs(proof.PURPOSE), hosted.find))


@pytest.fixture
def hosted():
    return Hosted()


@pytest.fixture
async def place(hosted):
    async with worker(endpoint(hosted)) as place:
        yield place


async def control(place, action="freeze", **options):
    relay = Relay(fleet(**options))
    try:
        return await relay.control(place, action, {"a": 1})
    finally:
        await relay.close()


async def test_answers_and_errors_come_through(place):
    assert await control(place) == {"freeze": {"a": 1}}
    with pytest.raises(Conflict, match="no room"):
        await control(place, "fail")


async def test_the_endpoint_serves_nothing_without_the_proof(place, hosted):
    async with httpx.AsyncClient(base_url=place.address, trust_env=False) as http:
        for action in [*ACTIONS, "control/freeze", "unknown"]:
            response = await http.post(f"/sandboxes/box/{action}", headers={proof.TOKEN_HEADER: "token"})
            assert (response.status_code, proof.HEADER in response.headers) == (401, False)
    with pytest.raises(Unavailable, match="did not prove"):
        await control(place, key=b"another fleet's")
    assert hosted.lookups == 0


async def test_an_answer_without_the_proof_is_not_believed():
    async with worker(JSONResponse({"snapshot": "forged"})) as place:
        with pytest.raises(Unavailable, match="did not prove"):
            await control(place)


async def test_another_attempt_and_a_stopped_worker_are_not_here(hosted):
    async with worker(endpoint(hosted)) as place:
        with pytest.raises(NotHere):
            await control(Place("box", "an earlier token", place.worker, place.address))
    with pytest.raises(NotHere, match="cannot reach worker worker-1"):
        await control(place)


async def test_shutting_ends_open_requests_and_refuses_new_ones_until_it_reopens(place, hosted):
    relay = Relay(fleet())
    stay = relay.stream(place, "stay", {})
    await anext(stay)
    assert hosted.session.idle_for() == 0
    hosted.session.shut()
    assert [chunk async for chunk in stay] == []
    with pytest.raises(NotHere):
        await anext(relay.stream(place, "processes", {}))
    hosted.session.reopen()
    assert [chunk async for chunk in relay.stream(place, "processes", {})] == [b'{"processes":[]}']
    await relay.close()


async def test_a_request_whose_server_left_no_longer_counts_as_activity(place, hosted):
    stay = Relay(fleet()).stream(place, "stay", {})
    await anext(stay)
    assert hosted.session.idle_for() == 0
    await stay.aclose()
    async with asyncio.timeout(60):
        while not hosted.session.idle_for():
            await asyncio.sleep(0.01)


async def test_tls_is_verified_against_the_named_authority(hosted, tmp_path):
    ours, theirs = make_certificates(tmp_path / "ours"), make_certificates(tmp_path / "theirs")
    async with worker(endpoint(hosted), ours) as place:
        assert await control(place, ca=ours.ca) == {"freeze": {"a": 1}}
        with pytest.raises(HostError, match="worker_ca_file"):
            await control(place, ca=theirs.ca)
