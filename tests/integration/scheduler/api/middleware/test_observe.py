"""A server's metrics of its own requests, and its spans."""

import asyncio
import signal

import pytest
from opentelemetry.sdk.trace import TracerProvider

from sandfleet import AsyncClient, Client
from sandfleet.models.batches import Item
from sandfleet.models.http.trace_context import TraceContext
from tests.support.otlp import Collector, new_traceparent, samples
from tests.support.stand_in import eventually
from tests.support.visitors import visitor


async def counted(api):
    found = samples((await api.get("/metrics")).text)
    return {
        name.partition(" ")[2]: count for name, count in found.items() if name.startswith("http_requests")
    }


async def test_requests_are_counted_by_template_whatever_their_address(api, worker):
    await worker.run(job := await api.submit(artifacts=["*"]), artifacts={"a": b"1"})
    link = (await api.json("POST", f"/v1/jobs/{job}/links", json={"path": "a"}))["url"]
    before = await counted(api)
    for number in range(3):
        await api.get(f"/v1/jobs/job_{number}")
        await api.get(f"/v1/nothing/{number}")
    await api.job(job)
    await api.request("PURGE", "/v1/jobs")
    await api.put("/v1/jobs")
    await api.get("/v1/jobs", headers={"authorization": "Bearer wrong"})
    await api.get("/sandboxes", headers={"x-api-key": "wrong"})
    with visitor() as http:
        assert (http.get(link).status_code, http.get(link.replace("/links/1", "/links/9")).status_code) == (
            200,
            404,
        )
    after = await counted(api)
    assert {
        name: count - before.get(name, 0) for name, count in after.items() if count != before.get(name)
    } == {
        "api GET /metrics 200": 1,
        "api GET /v1/jobs/{job_id} 200": 1,
        "not_found api GET /v1/jobs/{job_id} 404": 3,
        "api GET unmatched 404": 3,
        "api OTHER unmatched 405": 1,
        "api PUT unmatched 405": 1,
        "unauthorized api GET unmatched 401": 1,
        "forbidden e2b GET unmatched 403": 1,
        "link GET * 2xx": 1,
        "link GET * 4xx": 1,
    }
    text = (await api.get("/metrics")).text
    assert not [word for word in ("acme", job, "_created") if word in text]


async def test_a_wait_is_open_until_its_client_leaves(api):
    job, name = await api.submit(), "api GET /v1/jobs/{job_id} 499"
    before = (await counted(api)).get(name, 0)
    waiting = asyncio.create_task(api.get(f"/v1/jobs/{job}", params={"wait": 25}))

    async def is_open():
        return samples((await api.get("/metrics")).text)["http_open_requests api"] == 2

    async def has_left():
        return (await counted(api)).get(name) == before + 1

    await eventually(is_open)
    waiting.cancel()
    await eventually(has_left)
    assert not await is_open()


@pytest.mark.parametrize("own", ["none", f"00-{'3' * 32}-{'4' * 16}-01"])
async def test_a_job_can_be_given_another_traceparent_than_its_request_or_none(api, own):
    headers = {"traceparent": new_traceparent(), "sandfleet-job-traceparent": own}
    job = await api.json("POST", "/v1/jobs", json={"command": "true"}, headers=headers)
    assert job["traceparent"] == (None if own == "none" else own)


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def traced_server(cluster, collector):
    plain = cluster.env
    cluster.env = (
        plain | collector.env | {"OTEL_SERVICE_NAME": "front-door", "TRACEPARENT": new_traceparent()}
    )
    try:
        server = cluster.add_server(e2b=True)
    finally:
        cluster.env = plain
    yield server
    server.stop()


@pytest.fixture
async def traced(api, traced_server):
    api.base_url = traced_server.url
    return api


@pytest.mark.full
class TestWithACollector:
    async def test_both_clients_put_their_calls_under_the_current_span(self, traced, collector, worker):
        tracer, address = TracerProvider().get_tracer("caller"), (str(traced.base_url),)
        with Client(*address, token=traced.token.token) as blocking:
            async with AsyncClient(*address, token=traced.token.token) as fleet:

                async def submit(block):
                    with tracer.start_as_current_span("caller") as span:
                        job = blocking.submit("true") if block else await fleet.submit("true")
                    return job.id, span.get_span_context()

                submitted = await asyncio.gather(*map(submit, (False, False, True)))
        for job, caller in submitted:
            [span] = collector.named("POST /v1/jobs", f"{caller.trace_id:032x}")
            assert (span.parent, span.resource["service.name"]) == (f"{caller.span_id:016x}", "front-door")
            assert span.attributes == {
                "http.request.method": "POST",
                "http.route": "/v1/jobs",
                "http.response.status_code": 201,
                "sandfleet.front": "api",
                "sandfleet.tenant": "acme",
                "sandfleet.id": job,
            }
            claim = (await worker.claim(job)).claim
            assert TraceContext.from_text(claim.trace).traceparent.split("-")[1:3] == [span.trace, span.id]
            assert claim.traceparent is None

    async def test_a_trace_changes_neither_a_keyed_job_nor_a_batchs_item(self, traced):
        async def post(path, body):
            headers = {"traceparent": new_traceparent(), "tracestate": "a=" + new_traceparent()}
            return await traced.json("POST", path, json=body, headers=headers)

        keyed, item = (
            {"command": "true", "idempotency_key": "once"},
            Item(job={"command": "true"}, occurrence=0),
        )
        assert (await post("/v1/jobs", keyed))["id"] == (await post("/v1/jobs", keyed))["id"]
        ids = []
        for _ in range(2):
            batch = await post("/v1/batches", {"name": "nightly"})
            items = {"items": [item.model_dump(mode="json", exclude_unset=True)]}
            ids += (await post(f"/v1/batches/{batch['id']}/jobs", items))["ids"]
        assert ids == [ids[0]] * 2

    async def test_strangers_make_no_spans_and_no_span_has_an_address(self, traced, collector, worker):
        await worker.run(job := await traced.submit(artifacts=["*"]), artifacts={"hidden-name": b"1"})
        link = (await traced.json("POST", f"/v1/jobs/{job}/links", json={"path": "hidden-name"}))["url"]
        stranger, member = ({"traceparent": new_traceparent()} for _ in range(2))
        with visitor() as http:
            assert http.get(link, headers=stranger).is_success
        for path in ("/healthz", "/metrics", "/v1/jobs", "/sandboxes"):
            await traced.get(path, headers={**stranger, "authorization": "Bearer wrong"})
        await traced.get("/v1/jobs/hidden-id", params={"hidden-query": 1}, headers=member)
        await traced.get(f"/v1/jobs/{job}/artifacts/hidden-name", headers=member)
        await traced.get("/v2/sandboxes", headers={**member, "x-api-key": traced.token.token})
        [last] = collector.named("GET /v2/sandboxes", member["traceparent"].split("-")[1])
        # The front's own call of the API is no second request.
        assert [
            span.attributes["sandfleet.front"] for span in collector.spans if span.trace == last.trace
        ] == ["api", "api", "e2b"]
        assert not [span for span in collector.spans if span.trace in stranger["traceparent"]]
        exported = b"".join(collector.bodies).decode("latin-1")
        assert not [word for word in ("hidden-", traced.token.token, link.split("/")[5]) if word in exported]

    @pytest.mark.parametrize("state", ["a=" + "b" * 4000, "=,=,="], ids=["long", "malformed"])
    async def test_a_bad_tracestate_is_dropped_and_the_trace_goes_on(self, traced, worker, state):
        headers = {"traceparent": (parent := new_traceparent()), "tracestate": state}
        job = await traced.json("POST", "/v1/jobs", json={"command": "true"}, headers=headers)
        stored = (await worker.claim(job["id"])).claim.trace
        assert (len(stored), stored[:35]) == (55, parent[:35])

    async def test_a_malformed_traceparent_begins_a_new_trace(self, traced, collector):
        await traced.json("GET", "/v1/limits", headers={"traceparent": "00-" + "f" * 4000})
        assert collector.named("GET /v1/limits")[-1].parent == ""

    async def test_a_server_works_and_stops_while_its_collector_hangs(self, traced, traced_server, collector):
        collector.answering.clear()
        held, exported = len(collector.headers), len(collector.spans)

        async def is_held():
            await traced.submit()
            return len(collector.headers) > held

        await eventually(is_held)
        await traced.submit()
        traced_server.signal(signal.SIGTERM)
        assert (traced_server.wait(), len(collector.spans)) == (0, exported)
