"""A server's relay against a worker's endpoint, over real sockets and with no VM."""

import asyncio
import errno
import os
import ssl
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest
from starlette.responses import JSONResponse

from sandfleet import Conflict, InvalidRequest
from sandfleet_scheduler.relay import worker_client
from sandfleet_scheduler.relay.worker_client import SandboxNotOnWorker, WorkerClient
from sandfleet_store.ledger.jobs.record import SandboxLocation
from sandfleet_store.runtime import peer_auth
from sandfleet_store.runtime.http_server import listen, serving
from sandfleet_store.runtime.settings import Settings
from sandfleet_store.secrets.keys import Keyring
from sandfleet_templates.agent.server import CallRefused
from sandfleet_templates.agent.system.users import find_user
from sandfleet_workers.guest import GuestError
from sandfleet_workers.host.health import health_app
from sandfleet_workers.host.lease_gate import LeaseGate
from sandfleet_workers.listener import serving_worker
from sandfleet_workers.sandbox.endpoint import sandbox_app
from sandfleet_workers.sandbox.session.actions import ACTIONS
from sandfleet_workers.sandbox.session.session import CommandDefaults, SandboxSession
from tests.support.processes import free_port
from tests.support.stand_in import eventually
from tests.support.tls import make_certificates


class Keys:
    def __init__(self, *generations):
        self.keyring = Keyring(generations or (b"ours",))

    async def load(self):
        return self.keyring


class Hosted:
    def __init__(self):
        guest = SimpleNamespace(channel=SimpleNamespace(failure=None))
        self.session = SandboxSession(guest, CommandDefaults({}, "/", "root", 10), gate=LeaseGate())
        self.lookups = 0

    def find(self, sandbox, token):
        self.lookups += 1
        return self if (sandbox, token) == ("box", "token") else None

    def note_call(self, action):
        pass

    async def control(self, action, body):
        if action == "fail":
            raise Conflict("no room")
        return {action: body}


@asynccontextmanager
async def worker(hosted, tls=None, keys=None):
    settings = Settings.load(**({"tls_cert": tls.cert, "tls_key": tls.key} if tls else {}))
    apps = health_app(lambda: None, lambda: None, {}), sandbox_app(hosted.find)
    with listen("127.0.0.1:0") as listener:
        address = f"{'https' if tls else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        async with serving_worker(listener, "worker-1", keys or Keys(), settings, *apps):
            yield SandboxLocation("box", "token", "worker-1", address)


def caller(place, context, scheme="https"):
    """A client that knows the attempt's token, and trusts any worker."""
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    url = f"{scheme}://{place.address.partition('://')[2]}"
    headers = {peer_auth.TOKEN_HEADER: place.token}
    return httpx.AsyncClient(base_url=url, verify=context, headers=headers, trust_env=False, timeout=60)


def as_server(keys):
    return peer_auth.server_context(peer_auth.authority_seed(keys.keyring))


@pytest.fixture
def hosted():
    return Hosted()


@pytest.fixture
async def place(hosted):
    async with worker(hosted) as place:
        yield place


async def control(place, action="freeze", keys=None):
    relay = WorkerClient(keys or Keys())
    try:
        return await relay.control(place, action, {"a": 1})
    finally:
        await relay.close()


async def test_answers_and_errors_come_through(place):
    assert await control(place) == {"freeze": {"a": 1}}
    with pytest.raises(Conflict, match="no room"):
        await control(place, "fail")


def no_such_user():
    with pytest.raises(CallRefused) as refused:
        find_user("nobody-such")
    return str(refused.value)


@pytest.mark.parametrize(
    ("cause", "subcode"),
    [
        (no_such_user, "no_user"),
        (lambda: os.strerror(errno.ENOSPC), "disk_full"),
        (lambda: "the image has no user: Is a directory", None),
    ],
)
async def test_a_refusal_of_the_guest_comes_with_its_subcode(place, hosted, cause, subcode):
    async def refuse(*_):
        raise GuestError(f"cannot do it: {cause()}")

    hosted.session.guest.stat, relay = refuse, WorkerClient(Keys())
    with pytest.raises(InvalidRequest, match="cannot do it") as raised:
        await anext(relay.stream(place, "stat", {"path": "/a"}))
    await relay.close()
    assert raised.value.subcode == subcode


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_caller_with_no_certificate_gets_the_probes_and_nothing_else(place, hosted, scheme):
    async with caller(place, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), scheme) as http:
        for action in [*ACTIONS, "control/freeze"]:
            assert (await http.post(f"/sandboxes/box/{action}")).status_code == 404
        for probe in ("/healthz", "/readyz", "/metrics"):
            assert (await http.get(probe)).status_code == 200
    assert hosted.lookups == 0


async def test_a_server_of_another_fleet_is_not_served(place, hosted):
    async with caller(place, as_server(Keys(b"theirs"))) as http:
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            await http.post("/sandboxes/box/control/freeze")
    assert hosted.lookups == 0


async def test_a_server_sends_nothing_to_a_worker_of_another_fleet_or_name(place, hosted):
    with pytest.raises(SandboxNotOnWorker, match="did not prove that it is worker worker-1"):
        await control(place, keys=Keys(b"theirs"))
    relay = WorkerClient(Keys())
    await relay.control(place, "freeze", {})
    with pytest.raises(SandboxNotOnWorker, match="did not prove that it is worker worker-2"):
        await relay.control(place._replace(worker="worker-2"), "freeze", {})
    await relay.close()
    assert hosted.lookups == 1


async def test_a_slow_host_may_give_its_workers_longer_to_answer(place, monkeypatch):
    monkeypatch.setattr(worker_client, "_CONNECT_WITHIN", 1e-6)
    strict, lenient = WorkerClient(Keys()), WorkerClient(Keys(), deadline_scale=1e8)
    with pytest.raises(SandboxNotOnWorker, match="cannot reach"):
        await strict.control(place, "freeze", {})
    assert await lenient.control(place, "freeze", {}) == {"freeze": {}}
    await strict.close()
    await lenient.close()


async def test_an_endpoint_without_tls_is_not_believed():
    address = f"127.0.0.1:{free_port()}"
    async with serving(JSONResponse({"snapshot": "forged"}), address, Settings.load()):
        with pytest.raises(SandboxNotOnWorker, match=r"did not prove.*upgraded"):
            await control(SandboxLocation("box", "token", "worker-1", f"http://{address}"))


async def test_a_rotation_shuts_the_old_key_out_with_no_restart(hosted, monkeypatch):
    monkeypatch.setattr(peer_auth, "REFRESH_EVERY", 0.01)
    keys, path = Keys(), "/sandboxes/box/control/freeze"
    relay = WorkerClient(keys)
    async with worker(hosted, keys=keys) as place, caller(place, as_server(keys)) as old:
        assert (await old.post(path)).is_success
        await relay.control(place, "freeze", {})
        keys.keyring = Keyring((b"ours", b"new"))

        async def refused():
            return (await old.post(path)).status_code == 421

        await eventually(refused)
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            await old.post(path)
        monkeypatch.setattr(peer_auth, "REFRESH_EVERY", 0)
        assert await relay.control(place, "freeze", {}) == {"freeze": {}}
        await relay.close()


async def test_another_attempt_and_a_stopped_worker_are_not_here(hosted):
    async with worker(hosted) as place:
        with pytest.raises(SandboxNotOnWorker):
            await control(SandboxLocation("box", "an earlier token", place.worker, place.address))
    with pytest.raises(SandboxNotOnWorker, match="cannot reach worker worker-1"):
        await control(place)


async def test_shutting_ends_open_requests_and_refuses_new_ones_until_it_reopens(place, hosted):
    relay = WorkerClient(Keys())
    stay = relay.stream(place, "stay", {})
    await anext(stay)
    assert hosted.session.idle_for() == 0
    hosted.session.shut()
    assert [chunk async for chunk in stay] == []
    with pytest.raises(SandboxNotOnWorker):
        await anext(relay.stream(place, "processes", {}))
    hosted.session.reopen()
    assert [chunk async for chunk in relay.stream(place, "processes", {})] == [b'{"processes":[]}']
    await relay.close()


async def test_a_request_whose_server_left_no_longer_counts_as_activity(place, hosted):
    stay = WorkerClient(Keys()).stream(place, "stay", {})
    await anext(stay)
    assert hosted.session.idle_for() == 0
    await stay.aclose()
    async with asyncio.timeout(60):
        while not hosted.session.idle_for():
            await asyncio.sleep(0.01)


async def test_an_operators_certificate_serves_the_probes_and_servers_need_not_trust_it(hosted, tmp_path):
    tls = make_certificates(tmp_path)
    async with worker(hosted, tls) as place:
        assert await control(place) == {"freeze": {"a": 1}}
        trust = ssl.create_default_context(cafile=tls.ca)
        async with httpx.AsyncClient(base_url=place.address, verify=trust, trust_env=False) as http:
            assert (await http.get("/healthz")).text == "ok\n"
            assert (await http.post("/sandboxes/box/control/freeze")).status_code == 404
            with pytest.raises(httpx.TransportError):
                await http.get(place.address.replace("https", "http") + "/healthz")
