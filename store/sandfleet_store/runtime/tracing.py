"""The spans of a server or a worker. Unless `exporting` has found a collector, each call here does nothing.

The tracer is private, and so is the current span. Were they OpenTelemetry's global ones, libraries would add
spans of their own, with the hosts, paths and queries in which links have their secrets. For the same reason
a span gets only the class of an error, and never its text.
"""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

from sandfleet.models.http.trace_context import TraceContext

from .otlp import open_provider

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer

Attributes = Mapping[str, str | int | None]

_FLUSH_WITHIN = 2.0
_NOTHING = nullcontext()
_tracer: "Tracer | None" = None
_current: ContextVar["Span | None"] = ContextVar("span", default=None)


@contextmanager
def exporting(role: Literal["server", "worker"]) -> Iterator[None]:
    """Around the life of a process."""
    global _tracer
    if not (provider := open_provider(role)):
        yield
        return
    _tracer = provider.get_tracer("sandfleet")
    try:
        yield
    finally:
        _tracer = None
        # The SDK would wait half a minute for a collector that does not answer.
        (flushing := threading.Thread(target=provider.shutdown, name="flush-spans", daemon=True)).start()
        flushing.join(_FLUSH_WITHIN)


def is_on() -> bool:
    return _tracer is not None


def span(name: str) -> AbstractContextManager[None]:
    """A part of the current span, if there is one."""
    return _active(name, _context_of(parent), {}) if (parent := _current.get()) else _NOTHING


def span_under(
    parent: TraceContext | None, name: str, attributes: Attributes, *, serves: bool = False
) -> AbstractContextManager[None]:
    """Go on with a trace from elsewhere, or without one begin a new one. `serves` is for a request."""
    return _active(name, _remote(parent), attributes, serves) if _tracer else _NOTHING


def past_span(parent: TraceContext | None, name: str, seconds: float, attributes: Attributes) -> None:
    """For what has taken `seconds`, and ends now."""
    if _tracer and parent:
        began = time.time_ns() - round(seconds * 1e9)
        _tracer.start_span(name, _remote(parent), attributes=_given(attributes), start_time=began).end()


def annotate(attributes: Attributes, *, name: str | None = None, error: str | None = None) -> None:
    """Add to the current span. An `error` is a short word for its kind, and marks the span as failed."""
    if (current := _current.get()) and current.is_recording():
        from opentelemetry.trace import StatusCode

        current.set_attributes(_given({**attributes, "error.type": error}))
        if name:
            current.update_name(name)
        if error:
            current.set_status(StatusCode.ERROR)


def end_span() -> None:
    """End the current span before its block does. What this task does later is in no trace."""
    if (current := _current.get()) and current.is_recording():
        current.end()
    _current.set(None)


def drop_span() -> None:
    """The current span is never exported. Only for the task that began it."""
    _current.set(None)


def current() -> TraceContext | None:
    """For other processes to go on from, also with a trace that is not sampled."""
    if not (found := _current.get()):
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers, _context_of(found))
    return TraceContext.from_headers(headers)


def current_text() -> str | None:
    return context.text if (context := current()) else None


@contextmanager
def _active(name: str, parent: "Context", attributes: Attributes, serves: bool = False) -> Iterator[None]:
    from opentelemetry.trace import SpanKind

    kind = SpanKind.SERVER if serves else SpanKind.INTERNAL
    token = _current.set(_tracer.start_span(name, parent, kind, _given(attributes)) if _tracer else None)
    try:
        yield
    except Exception as error:
        annotate({}, error=type(error).__name__)
        raise
    finally:
        end_span()
        _current.reset(token)


def _context_of(parent: "Span") -> "Context":
    from opentelemetry.context import Context
    from opentelemetry.trace import set_span_in_context

    return set_span_in_context(parent, Context())


def _remote(parent: TraceContext | None) -> "Context":
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract(parent.headers if parent else {})


def _given(attributes: Attributes) -> dict[str, str | int]:
    return {name: value for name, value in attributes.items() if value is not None}
