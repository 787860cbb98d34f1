"""What one server reports of its requests: Prometheus metrics, and spans.

Both know a request by its route's template. Its address can hold a secret, and has no bound.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandfleet.errors import Pending
from sandfleet.models.http.trace_context import TraceContext
from sandfleet_store.runtime import tracing

FrontName = Literal["api", "e2b", "preview", "link"]

_FRONTS = ("api", "e2b", "preview", "link")
_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"))
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30)
_UNANSWERED = 499  # as nginx has it
_NO_ROUTE = "unmatched"
_ID = re.compile(r"(job|sbx)_?([0-9a-f]{25})")  # E2B's form has no underscore
# Its calls last for as long as their job runs, and would bury that in its trace.
_UNTRACED = "/v1/jobs/{job_id}/tether"
# FastAPI's own spans hold whole addresses. It would make them if anything set a global tracer up.
NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False}


class HttpMetrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        labels = ["front", "route", "method"]
        self.requests = Counter(
            "sandfleet_http_requests",
            "Requests to this server",
            [*labels, "status", "code"],
            registry=registry,
        )
        about = "Time until this server began its response"
        self.seconds = Histogram("sandfleet_http_seconds", about, labels, registry=registry, buckets=_BUCKETS)
        about = "Requests, waits and streams that are open at this server"
        gauge = Gauge("sandfleet_http_open_requests", about, ["front"], registry=registry)
        self._open = {front: gauge.labels(front) for front in _FRONTS}

    @contextmanager
    def measure(self, front: FrontName, scope: Scope) -> Iterator["ObservedRequest"]:
        request = ObservedRequest(self, front, scope)
        self._open[front].inc()
        try:
            yield request
        except Exception:
            request.answered(500)
            raise
        finally:
            self._open[front].dec()
            request.answered(_UNANSWERED)


class ObservedRequest:
    def __init__(self, metrics: HttpMetrics, front: FrontName, scope: Scope) -> None:
        self._metrics, self._front, self._scope, self._began = metrics, front, scope, time.monotonic()
        self.method = scope["method"] if scope["method"] in _METHODS else "OTHER"
        self.route, self.status, self.code = _NO_ROUTE, 0, ""

    def answered(self, status: int) -> None:
        """At the response's head, since a stream may not end for days. Only the first call counts."""
        if self.status:
            return
        self.status, self.code, shown = status, self._scope.get("error_code", ""), str(status)
        if self._front in ("preview", "link"):
            self.route, shown = "*", f"{status // 100}xx"  # a guest may answer with any number
        elif (route := self._scope.get("route")) and status != 405 and self.method != "OTHER":
            self.route = route.path_format
            if self._scope["path"].startswith("/v1/") and not self.route.startswith("/v1/"):
                self.route = (
                    "/v1" + self.route
                )  # FastAPI leaves out the prefix that a router is included with
        labels = self._front, self.route, self.method
        self._metrics.requests.labels(*labels, shown, self.code).inc()
        self._metrics.seconds.labels(*labels).observe(time.monotonic() - self._began)


class ObserveRequests:
    """Around the API or the E2B front. Visitors are strangers, so they are counted but never traced."""

    def __init__(self, app: ASGIApp, metrics: HttpMetrics, front: FrontName) -> None:
        self._app, self._metrics, self._front = app, metrics, front

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch(message: Message) -> None:
            if status := message.get("status"):
                request.answered(status)
            await send(message)

        parent = TraceContext.from_headers(Headers(scope=scope)) if tracing.is_on() else None
        with tracing.span_under(parent, "request", {}, serves=True):
            try:
                with self._metrics.measure(self._front, scope) as request:
                    await self._app(scope, receive, watch)
            finally:
                if tracing.is_on():
                    self._describe(scope, request)

    def _describe(self, scope: Scope, request: ObservedRequest) -> None:
        # Without a valid token, nobody can fill the collector, or add to another's trace.
        if "caller" not in scope or request.route == _UNTRACED:
            return tracing.drop_span()
        failed = request.status >= 500 and request.code != Pending.code
        in_path = scope.get("path_params", {})
        named = scope.get("sandbox") or in_path.get("sandbox_id") or in_path.get("job_id") or ""
        attributes = {
            "http.request.method": request.method,
            "http.route": request.route,
            "http.response.status_code": request.status,
            "sandfleet.front": self._front,
            "sandfleet.tenant": scope["caller"].tenant,
            "sandfleet.id": "_".join(found.groups()) if (found := _ID.fullmatch(named)) else None,
        }
        error = request.code or str(request.status) if failed else None
        return tracing.annotate(attributes, name=f"{request.method} {request.route}", error=error)
