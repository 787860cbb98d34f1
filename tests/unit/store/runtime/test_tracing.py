"""What the OpenTelemetry variables lead to, and what a process then exports."""

import os
import subprocess
import sys
import threading
from unittest.mock import patch

import pytest
from structlog.testing import capture_logs

from sandfleet.models.http.trace_context import TraceContext
from sandfleet_store.runtime import otlp, tracing
from tests.support.otlp import Collector, new_traceparent
from tests.support.processes import scaled, wait_until

URL = "http://collector.test:4318"


def variables(**given):
    own = ("SDK_DISABLED", "TRACES_EXPORTER")
    return {f"OTEL_{'' if name in own else 'EXPORTER_OTLP_'}{name}": value for name, value in given.items()}


@pytest.fixture(autouse=True)
def environ():
    others = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    with patch.dict(os.environ, others, clear=True):
        yield os.environ


@pytest.fixture
def collector(request, environ, monkeypatch):
    monkeypatch.setattr(tracing, "_FLUSH_WITHIN", scaled(60))  # however busy this machine is
    with Collector(getattr(request, "param", "http/protobuf")) as collector:
        environ.update(collector.env)
        yield collector


@pytest.mark.parametrize(
    ("given", "protocol"),
    [
        (variables(), None),
        (variables(ENDPOINT=" ", PROTOCOL="http/json", HEADERS="a=b"), None),
        (variables(METRICS_ENDPOINT=URL), None),
        (variables(ENDPOINT=URL, SDK_DISABLED="TRUE", PROTOCOL="nonsense"), None),
        (variables(ENDPOINT=URL, TRACES_EXPORTER="none"), None),
        (variables(ENDPOINT=URL, SDK_DISABLED="false"), "http/protobuf"),
        (variables(TRACES_ENDPOINT=URL), "http/protobuf"),
        (variables(TRACES_EXPORTER="console, otlp"), "http/protobuf"),
        (variables(ENDPOINT="collector.test:4317", PROTOCOL="http/json", TRACES_PROTOCOL="grpc"), "grpc"),
    ],
)
def test_only_a_named_collector_turns_tracing_on(given, protocol):
    assert otlp.chosen_protocol(given) == protocol


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (variables(PROTOCOL="http/json"), "OTEL_EXPORTER_OTLP_PROTOCOL must be `http/protobuf` or `grpc`"),
        (variables(TRACES_EXPORTER="zipkin"), "OTEL_TRACES_EXPORTER must be"),
        (variables(TRACES_ENDPOINT="collector.test:4318"), "TRACES_ENDPOINT must be a URL"),
        (variables(ENDPOINT="http://collector.test:port"), "OTLP_ENDPOINT must be a URL"),
        (variables(CERTIFICATE="/none.test/ca.pem"), "names /none.test/ca.pem, which cannot be read"),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, "max_queue_size"),
    ],
)
def test_a_mistake_is_logged_and_stops_only_tracing(collector, environ, given, cause):
    environ.update(given)
    with capture_logs() as events, tracing.exporting("server"), tracing.span_under(None, "work", {}):
        assert tracing.current() is None
    [event] = events
    assert (event["event"], event["log_level"]) == ("traces are not exported", "error")
    assert cause in event["cause"]


@pytest.mark.parametrize("collector", ["http/protobuf", "grpc"], indirect=True)
def test_spans_reach_the_collector_before_the_process_ends(collector, environ):
    environ.update(
        OTEL_EXPORTER_OTLP_HEADERS="x-key=abc",
        OTEL_RESOURCE_ATTRIBUTES="site=north",
        OTEL_BSP_SCHEDULE_DELAY="600000",
    )
    caller = TraceContext(new_traceparent(), "vendor=1")
    with tracing.exporting("worker"), tracing.span_under(caller, "whole", {"size": 3, "none": None}):
        with pytest.raises(KeyError), tracing.span("part"):
            raise KeyError("the text of an error")
        passed_on = tracing.current()
    [part], [whole] = collector.named("part"), collector.named("whole")
    assert [whole.trace, whole.parent, whole.state] == [*caller.traceparent.split("-")[1:3], "vendor=1"]
    assert passed_on == (f"00-{whole.trace}-{whole.id}-01", "vendor=1")
    assert (whole.attributes, whole.failed) == ({"size": 3}, False)
    assert (part.parent, part.attributes, part.failed) == (whole.id, {"error.type": "KeyError"}, True)
    assert b"the text" not in b"".join(collector.bodies)
    assert (whole.resource["service.name"], whole.resource["site"]) == ("sandfleet-worker", "north")
    assert collector.headers[0]["x-key"] == "abc"


@pytest.mark.parametrize(
    ("sampler", "kept"), [("", ["01", "root"]), ("always_on", ["00", "01", "root"]), ("traceidratio", [])]
)
def test_the_sampler_decides_and_its_decision_is_passed_on(collector, environ, sampler, kept):
    environ.update({"OTEL_TRACES_SAMPLER": sampler} if sampler else {}, OTEL_TRACES_SAMPLER_ARG="0")
    with tracing.exporting("server"):
        for name in ("00", "01", "root"):
            with tracing.span_under(TraceContext.parse(new_traceparent(name)), name, {}):
                assert int(tracing.current().traceparent[-2:], 16) & 1 == (name in kept)
    assert [span.name for span in collector.spans] == kept


def test_a_collector_that_never_answers_holds_up_neither_work_nor_the_end(collector, environ, monkeypatch):
    monkeypatch.setattr(tracing, "_FLUSH_WITHIN", 0.05)
    environ.update(
        OTEL_EXPORTER_OTLP_TIMEOUT="3600", OTEL_BSP_MAX_QUEUE_SIZE="8", OTEL_BSP_MAX_EXPORT_BATCH_SIZE="4"
    )
    collector.answering.clear()
    with tracing.exporting("server"):
        for number in range(100):
            with tracing.span_under(None, "work", {}):
                if number == 10:
                    wait_until(lambda: collector.headers, "the first export")
    [flushing] = [thread for thread in threading.enumerate() if thread.name == "flush-spans"]
    assert (flushing.daemon, collector.spans) == (True, [])
    collector.answering.set()
    flushing.join()
    assert 8 < len(collector.spans) <= 12


def test_the_collectors_credentials_reach_no_child_and_no_log(collector, environ, caplog):
    environ.update(OTEL_EXPORTER_OTLP_HEADERS="Bearer hunter2", TRACEPARENT=new_traceparent())
    with tracing.exporting("worker"):
        assert not [name for name in environ if name.startswith(("OTEL_EXPORTER", "TRACEPARENT"))]
    assert "an OTLP header is left out" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("state", ["no equals sign", "a=1,a=2", ",".join(f"k{n}=1" for n in range(40))])
def test_a_malformed_tracestate_is_dropped_without_a_log_line(collector, caplog, state):
    caller = TraceContext.parse(new_traceparent(), state)
    with tracing.exporting("server"), tracing.span_under(caller, "work", {}):
        assert tracing.current().tracestate == ""
    assert collector.named("work")[0].trace in caller.traceparent
    assert not caplog.text


def test_without_a_collector_nothing_of_opentelemetry_is_loaded():
    program = """
import sys, threading
from sandfleet_store.runtime import tracing
with tracing.exporting("worker"), tracing.span_under(None, "whole", {}), tracing.span("part"):
    tracing.annotate({"a": 1}), tracing.current_text(), tracing.end_span()
    assert threading.active_count() == 1
assert not [name for name in sys.modules if "opentelemetry" in name]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
