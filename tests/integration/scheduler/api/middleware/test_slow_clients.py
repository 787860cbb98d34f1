"""Clients that never send, never finish or never read are let go, and cannot use up the descriptors."""

import asyncio
from contextlib import ExitStack

import pytest

from sandfleet_store.log_format import SEGMENT
from tests.support.processes import scaled
from tests.support.raw_http import Connection, is_dropped, request, stalled_socket
from tests.support.stand_in import eventually


@pytest.fixture
def server_with(cluster):
    with ExitStack() as stack:

        def start(**options):
            stack.callback((server := cluster.add_server(**options)).stop)
            return server

        yield start


async def until_dropped(clients, count=None):
    async def dropped():
        return sum(map(is_dropped, clients)) >= (count or len(clients))

    await eventually(dropped)


async def test_each_kind_of_stalled_client_is_dropped_and_a_waiting_one_is_not(server_with, api, worker):
    job, token = await api.submit(command=["echo", *["x" * 125_000] * 8]), api.token.token
    await worker.run(job, b"x" * SEGMENT, artifacts={"out": bytes(2 * SEGMENT)})
    queued = await api.submit()
    port = server_with(client_timeout=scaled(0.5)).port
    stalled = [
        b"",
        b"GET /v1/jobs HTTP/1.1\r\nhost: fleet",
        request("GET", "/healthz"),
        request("POST", "/v1/jobs", length=100),
        request("POST", "/v1/jobs", token, b"{", length=100),
        request("PUT", "/v1/uploads/" + "0" * 64, token, b"some", length=100),
        *(request("GET", f"/v1/jobs/{job}{tail}", token) for tail in ("", "/logs", "/artifacts/out")),
    ]
    with ExitStack() as stack:
        patient = stack.enter_context(await Connection.open(port))
        waiting = asyncio.create_task(patient.ask(request("GET", f"/v1/jobs/{queued}?wait=300", token)))
        await asyncio.sleep(0)  # it is sent now, or its time could run out behind the others' requests
        await until_dropped([stack.enter_context(stalled_socket(port, sent)) for sent in stalled])

        trickling = stack.enter_context(
            stalled_socket(port, request("POST", "/v1/jobs", token, length=10**6))
        )

        async def given_up():
            return is_dropped(trickling) or not trickling.send(b" ")

        await eventually(given_up)
        await worker.run(queued)
        assert (await waiting)[0] == 200


async def test_connections_without_a_token_leave_descriptors_for_tenants(server_with, api):
    port, whoami = (
        server_with(prefix=["prlimit", "--nofile=200"]).port,
        request("GET", "/v1/whoami", api.token.token),
    )
    with ExitStack() as stack:
        earlier = stack.enter_context(await Connection.open(port))
        assert (await earlier.ask(whoami))[0] == 200
        await until_dropped([stack.enter_context(stalled_socket(port, b"")) for _ in range(400)], 350)
        later = stack.enter_context(await Connection.open(port))
        assert [(await each.ask(whoami))[0] for each in (earlier, later)] == [200, 200]


async def test_a_tenant_keeps_only_so_many_answers_unread(api, worker):
    await worker.run(job := await api.submit(), artifacts={"out": bytes(SEGMENT)})
    download = request("GET", f"/v1/jobs/{job}/artifacts/out", api.token.token)
    with ExitStack() as stack:
        clients = [stack.enter_context(stalled_socket(api.base_url.port, download)) for _ in range(140)]
        await until_dropped(clients, 12)
        assert sum(map(is_dropped, clients)) == 12


@pytest.mark.parametrize(
    "sent",
    [
        pytest.param(b"GET /healthz HTTP/1.1\r\nx: " + b"x" * 200_000, id="long head"),
        pytest.param(b"GET /healthz HTTP/1.1\r\n" + b"x: y\r\n" * 101 + b"\r\n", id="many headers"),
        pytest.param(request("GET", "/healthz") * 20, id="pipelined"),
    ],
)
async def test_a_request_that_would_fill_memory_before_its_token_is_read_gets_400(api, sent):
    with await Connection.open(api.base_url.port) as connection:
        assert (await connection.ask(sent))[0] == 400
