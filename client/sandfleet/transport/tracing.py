"""The headers that put a request into its caller's trace. The SDK makes no spans, and exports nothing."""

import os
import sys

from ..models.http.trace_context import TraceContext


def trace_headers() -> dict[str, str]:
    """For the caller's current span, or else for the one that `TRACEPARENT` names."""
    context = _current_span() or _from_environment()
    return context.headers if context else {}


def submit_headers(traceparent: str | None = None) -> dict[str, str]:
    """Besides those. A job's command sees a `traceparent` only if the caller has named one."""
    if traceparent and (given := TraceContext.parse(traceparent)):
        return given.headers
    if _current_span():
        named = _from_environment()
        return {"sandfleet-job-traceparent": named.traceparent if named else "none"}
    return {}


def _from_environment() -> TraceContext | None:
    return TraceContext.parse(os.environ.get("TRACEPARENT"), os.environ.get("TRACESTATE"))


def _current_span() -> TraceContext | None:
    # A program that has a span has imported OpenTelemetry, and no other should pay for that.
    get_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if not (get_span and (span := get_span().get_span_context()).is_valid):
        return None
    traceparent = f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return TraceContext.parse(traceparent, span.trace_state.to_header())
