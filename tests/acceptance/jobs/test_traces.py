"""Whole traces, from a caller through real VMs to a collector."""

import json
import os
import signal

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider

from tests.support.cluster import SMALL, SMALL_FLAGS, Cluster, Embedded, wait_for_output
from tests.support.otlp import Collector, new_traceparent, samples
from tests.support.processes import free_port, scaled, wait_until
from tests.support.s3 import S3Server
from tests.support.visitors import start_app, visitor, websocket

pytestmark = pytest.mark.full

TRACER = TracerProvider().get_tracer("caller")
OF_A_JOB = [
    "authorize",
    "template",
    "restore",
    "configure",
    "inputs",
    "command",
    "artifacts",
    "upload",
    "commit",
]
# Its value says how many of the exporter's variables it has inherited.
MINTER = ["sh", "-c", "echo minted-$(env | grep -c OTEL_EXPORTER)-hidden"]


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, collector):
    settings = {"preview_url": "https://*.previews.test", "minters": json.dumps({"count": MINTER})}
    with (
        S3Server(tmp_path_factory.mktemp("s3")) as s3,
        Cluster(tmp_path_factory.mktemp("traces"), s3=s3, **settings) as cluster,
    ):
        s3.wait_until_warm()
        cluster.env |= collector.env | {"OTEL_EXPORTER_OTLP_HEADERS": "x-key=hidden-key"}
        cluster.add_server()
        cluster.add_worker(cpus=4, memory="2G", worker_listen=f"127.0.0.1:{free_port()}")
        yield cluster
        assert b"hidden" not in b"".join(collector.bodies)
        assert not [
            event
            for part in (*cluster.servers, *cluster.workers)
            for event in part.events()
            if event["level"] == "error" or "span" in event["event"]
        ]


@pytest.fixture(scope="module")
def fleet(cluster):
    with cluster.client() as fleet:
        yield fleet


def traced(call, *arguments, **options):
    """The call's result, and the id of its trace."""
    with TRACER.start_as_current_span("caller") as span:
        return call(*arguments, **options), f"{span.get_span_context().trace_id:032x}"


def names(spans):
    return [span.name for span in spans]


def worker_metrics(cluster):
    url = f"http://{cluster.workers[0].settings['worker_listen']}/metrics"
    return samples(httpx.get(url, trust_env=False, timeout=scaled(60)).text)


def test_one_trace_runs_from_the_caller_through_a_retry_to_the_grader(cluster, fleet, collector, tmp_path):
    (source := tmp_path / "hidden-input").write_text("hidden-content")
    fleet.set_secret("MINTED", minter="count")
    result, trace = traced(
        fleet.run,
        "cp hidden-input hidden-artifact; env; test $MINTED = minted-0-hidden -a $SANDFLEET_ATTEMPT = 2",
        inputs=[str(source)],
        artifacts=["hidden-artifact"],
        env={"OWN": "hidden-value"},
        labels={"own": "hidden-label"},
        secrets=["MINTED"],
        retries=1,
        grade={"command": "env; grep -q hidden-content hidden-artifact"},
        **SMALL,
    )
    assert (result.state, result.score) == ("succeeded", 1), result
    for output in (result.stdout.decode(), result.grade.stdout):
        assert "SANDFLEET_JOB_ID" in str(output)
        assert not [word for word in (trace, "TRACE", "OTEL") if word in str(output)]

    [submit], [grade] = collector.named("POST /v1/jobs", trace), collector.named("grade", trace)
    attempts = collector.named("attempt", trace, 2)
    assert collector.named("PUT /v1/uploads/{sha256}", trace)[0].parent == submit.parent
    steps = collector.children(submit)
    assert names(steps) == ["queue", "attempt", "queue", "attempt", "queue", "grade"]
    assert (
        attempts[0].start < steps[2].start < attempts[1].start < steps[4].start
    )  # each wait is only its own
    for attempt in attempts:
        parts = collector.children(attempt)
        assert names(parts) == OF_A_JOB
        times = [attempt.start, *(time for part in parts for time in (part.start, part.end)), attempt.end]
        assert times == sorted(times)
    told = [
        [each.attributes[f"sandfleet.{name}"] for name in ("id", "attempt", "outcome", "exit_code")]
        for each in attempts
    ]
    assert told == [[result.id, 1, "failed", 1], [result.id, 2, "succeeded", 0]]
    assert (grade.attributes["sandfleet.grades"], grade.attributes["sandfleet.worker"]) == (
        result.id,
        "worker-1",
    )
    assert "command" in names(collector.children(grade))
    whole = [span for span in collector.spans if span.trace == trace]
    assert {span.parent for span in whole} - {span.id for span in whole} == {submit.parent}
    assert {span.resource["service.name"] for span in whole} == {"sandfleet-server", "sandfleet-worker"}
    assert not [span for span in whole if span.failed]
    assert {headers["x-key"] for headers in collector.headers} == {"hidden-key"}
    assert trace in {event.get("trace_id") for event in cluster.workers[0].events()}


def test_a_fault_is_an_error_and_the_next_attempt_is_in_the_same_trace(cluster, fleet, collector):
    job, trace = traced(fleet.submit, "echo up; test $SANDFLEET_ATTEMPT = 2 || sleep 600", **SMALL)
    wait_for_output(job, b"up")
    [vm] = cluster.workers[0].vms()
    os.kill(vm, signal.SIGKILL)
    assert job.wait().state == "succeeded"
    attempts = collector.named("attempt", trace, 2)
    assert [(each.failed, each.attributes["sandfleet.outcome"]) for each in attempts] == [
        (True, "fault"),
        (False, "succeeded"),
    ]


def test_each_call_to_a_sandbox_is_in_its_callers_trace_with_the_wake_that_it_causes(fleet, collector):
    box, creating = traced(fleet.sandbox, idle_timeout=0, **SMALL)
    with box:
        [first] = collector.named("start sandbox", creating)  # while it still runs
        assert first.parent == collector.named("POST /v1/sandboxes", creating)[0].id
        _, freezing = traced(box.freeze)
        [freeze] = collector.named("freeze sandbox", freezing)
        assert names(collector.children(freeze)) == ["capture", "upload snapshot"]
        result, waking = traced(box.exec, "env; echo hidden-word")
        assert b"TRACE" not in result.stdout
        [request] = collector.named("POST /v1/sandboxes/{sandbox_id}/exec", waking)
        [wake] = collector.named("start sandbox", waking)
        wait_until(lambda: len(collector.children(request)) >= 3, "the worker's side of the call")
        assert names(collector.children(request))[-3:] == ["queue", "start sandbox", "sandbox execute"]
        assert names(collector.children(wake)) == ["authorize", "fetch snapshot", "restore", "configure"]
        assert (wake.attributes["sandfleet.id"], request.attributes["sandfleet.id"]) == (box.id, box.id)
    assert not [span for span in collector.spans if span.trace == creating and span.start > freeze.start]


def test_an_idle_freeze_is_a_trace_of_its_own(fleet, collector):
    box, _ = traced(fleet.sandbox, idle_timeout=1, **SMALL)
    with box:

        def freezes():
            return [
                each
                for each in collector.spans
                if (each.name, each.attributes.get("sandfleet.id")) == ("freeze sandbox", box.id)
            ]

        assert wait_until(freezes, "an idle freeze", 60)[0].parent == ""


def test_a_preview_is_counted_but_neither_traced_nor_told_of_a_trace(cluster, fleet, collector):
    port, parent = cluster.servers[0].port, new_traceparent()
    with fleet.sandbox(template="code", idle_timeout=0) as box, visitor(port) as http:
        start_app(box, 8000)
        url = box.url(8000)
        seen = http.get(
            url, headers={"traceparent": parent, "tracestate": "a=1", "baggage": "b=2", "x-own": "1"}
        )
        assert {"traceparent", "tracestate", "baggage", "x-own"} & seen.json()["headers"].keys() == {"x-own"}
        with websocket(url, port) as (_, status):
            assert status == 101
        _, later = traced(box.exec, "true")
        collector.named("sandbox execute", later)
    assert not [span for span in collector.spans if span.trace in parent or span.name == "sandbox connect"]
    assert httpx.URL(url).host.split(".")[0].encode() not in b"".join(collector.bodies)
    with cluster.servers[0].http() as http:
        found = samples(http.get("/metrics").text)
    assert [found[f"http_requests_total preview GET * {status}"] for status in ("1xx", "2xx")] == [1, 1]


def test_volumes_show_in_the_trace_and_the_metrics(cluster, fleet, collector):
    fields = {**SMALL, "volumes": [{"name": "data", "path": "/data"}]}
    result, trace = traced(fleet.run, "head -c 3000000 /dev/urandom > /data/f", **fields)
    assert (result.state, len(collector.named("save volumes", trace))) == ("succeeded", 1)
    before = worker_metrics(cluster)
    deep = "d=$(printf %0200d 0); mkdir t; for i in $(seq 21); do mkdir -p x/$d; mv t x/$d; mv x t; done"
    assert "was not saved" in fleet.run(f"cd /data; md5sum f; {deep}", **fields).reason
    after = worker_metrics(cluster)
    assert after["chunk_cache_hits_total"] > before["chunk_cache_hits_total"]
    assert [after[f"volume_save_failures_total {cause} exclusive"] for cause in ("guest", "fleet")] == [1, 0]
    with cluster.servers[0].http() as http:
        found = samples(http.get("/metrics").text)
    assert [found[name] for name in ("volumes", "volume_bytes", "volume_saves_total exclusive")] == [
        1,
        3000000,
        1,
    ]


def test_the_embedded_fleet_exports_the_command_lines_trace_over_grpc(tmp_path):
    with Collector("grpc") as collector, Embedded(tmp_path / "home", share_bases=True, pool_size=0) as fleet:
        fleet.env |= collector.env | {"TRACEPARENT": (step := new_traceparent()), "TRACESTATE": "ci=1"}
        done = fleet.cli("run", *SMALL_FLAGS, "--", "sh", "-c", "printf $TRACEPARENT$TRACESTATE", check=True)
        assert done.stdout.decode() == step
        _, trace, parent, _ = step.split("-")
        [submit], [attempt] = collector.named("POST /v1/jobs", trace), collector.named("attempt", trace)
        assert (submit.parent, attempt.parent, attempt.state) == (parent, submit.id, "ci=1")
        assert names(collector.children(attempt)) == [name for name in OF_A_JOB if name != "artifacts"]
        collector.answering.clear()
        fleet.cli("run", *SMALL_FLAGS, "--", "true", check=True)
        fleet.cli("down", check=True)


def test_the_embedded_fleet_says_why_it_exports_nothing(tmp_path):
    with Collector() as collector, Embedded(tmp_path / "home", share_bases=True, pool_size=0) as fleet:
        fleet.env |= collector.env | {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}
        done = fleet.cli("run", *SMALL_FLAGS, "--", "true", check=True)
        assert b"exports no traces: OTEL_EXPORTER_OTLP_PROTOCOL must be" in done.stderr
        fleet.cli("down", check=True)
        assert collector.headers == []
