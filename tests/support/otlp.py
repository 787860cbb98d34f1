"""A collector on loopback that takes spans over OTLP, by either protocol."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import wait_until


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    attributes: dict
    resource: dict
    failed: bool
    state: str
    start: int
    end: int


def new_traceparent(flags="01"):
    return f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-{flags}"


def samples(text):
    """Prometheus's text as {"name label-value ...": value}, with the labels in the order of their names."""
    return {
        " ".join(
            [each.name.removeprefix("sandfleet_"), *(v for _, v in sorted(each.labels.items()) if v)]
        ): each.value
        for family in text_string_to_metric_families(text)
        for each in family.samples
    }


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector:
    """While `answering` is clear, it holds every request."""

    def __init__(self, protocol="http/protobuf"):
        self.protocol, self.spans, self.bodies, self.headers = protocol, [], [], []
        self.answering = threading.Event()
        self.answering.set()

    def __enter__(self):
        port, self._stop = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "no_proxy": "127.0.0.1",
        }
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._stop()

    def named(self, name, trace=None, count=1):
        """Wait for that many spans of the name, and return all of them, the earliest first."""

        def found():
            spans = [each for each in self.spans if each.name == name and trace in (None, each.trace)]
            return sorted(spans, key=lambda span: span.start)

        wait_until(lambda: len(found()) >= count, f"{count} spans named {name}")
        return found()

    def children(self, parent):
        return sorted((each for each in self.spans if each.parent == parent.id), key=lambda span: span.start)

    def _take(self, request, headers):
        self.headers.append({name.lower(): value for name, value in headers})
        self.answering.wait()
        self.bodies.append(request.SerializeToString())
        self.spans += [
            Span(
                span.name,
                *(each.hex() for each in (span.trace_id, span.span_id, span.parent_span_id)),
                _values(span.attributes),
                _values(group.resource.attributes),
                span.status.code == span.status.STATUS_CODE_ERROR,
                span.trace_state,
                span.start_time_unix_nano,
                span.end_time_unix_nano,
            )
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]

    def _serve_http(self):
        take = self._take

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.path == "/v1/traces":
                    take(ExportTraceServiceRequest.FromString(body), self.headers.items())
                self.send_response(200 if self.path == "/v1/traces" else 404)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.handle_error = lambda *_: None  # an exporter that has given up
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server.server_port, lambda: (server.shutdown(), server.server_close())

    def _serve_grpc(self):
        import grpc
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

        take = self._take

        class Traces(service.TraceServiceServicer):
            def Export(self, request, context):
                take(request, context.invocation_metadata())
                return ExportTraceServiceResponse()

        server = grpc.server(ThreadPoolExecutor(4))
        service.add_TraceServiceServicer_to_server(Traces(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        return port, lambda: server.stop(0).wait()
