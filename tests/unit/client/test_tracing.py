"""Which trace the SDK's requests belong to."""

import subprocess
import sys

import httpx
import pytest
from opentelemetry import trace

from sandfleet import AsyncClient
from sandfleet.models.http.trace_context import TraceContext

NAMED, GIVEN, CURRENT = (f"00-{digit * 32}-{digit * 16}-01" for digit in "123")
SPAN = trace.NonRecordingSpan(
    trace.SpanContext(
        int("3" * 32, 16), int("3" * 16, 16), False, trace.TraceFlags(1), trace.TraceState([("own", "1")])
    )
)
HEADERS = ("traceparent", "tracestate", "sandfleet-job-traceparent")


@pytest.mark.parametrize(
    ("variable", "span", "given", "sent"),
    [
        ("", trace.INVALID_SPAN, None, (None, None, None)),
        ("é\n", trace.INVALID_SPAN, "nonsense", (None, None, None)),
        (NAMED, trace.INVALID_SPAN, None, (NAMED, "ci=1", None)),
        ("", SPAN, None, (CURRENT, "own=1", "none")),
        (NAMED, SPAN, None, (CURRENT, "own=1", NAMED)),
        (NAMED, SPAN, GIVEN, (GIVEN, None, None)),
    ],
    ids=["none", "malformed", "variable", "span", "span and variable", "argument"],
)
async def test_the_argument_goes_before_the_span_and_that_before_the_variable(
    monkeypatch, variable, span, given, sent
):
    monkeypatch.setenv("TRACEPARENT", variable)
    monkeypatch.setenv("TRACESTATE", "ci=1")
    requests = []

    def answer(request):
        requests.append(request)
        return httpx.Response(201, json={"id": "job_1"})

    async with AsyncClient("http://fleet.test", token="-", transport=httpx.MockTransport(answer)) as fleet:
        with trace.use_span(span):
            await fleet.submit("true", traceparent=given)
    assert tuple(map(requests[-1].headers.get, HEADERS)) == sent


@pytest.mark.parametrize(
    ("state", "kept"),
    [("a=" + "b" * 510, True), ("a=" + "b" * 511, False), ("a=\r\n", False)],
    ids=["longest", "too long", "lines"],
)
def test_a_tracestate_is_bounded(state, kept):
    context = TraceContext.parse(NAMED, state)
    assert TraceContext.from_text(context.text) == context == (NAMED, state if kept else "")


def test_the_sdk_does_not_load_opentelemetry():
    program = (
        "import sys, sandfleet; sandfleet.Client('http://fleet.test', token='-');"
        "from sandfleet.transport import tracing; tracing.trace_headers(); tracing.submit_headers();"
        "assert not [name for name in sys.modules if 'opentelemetry' in name]"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
