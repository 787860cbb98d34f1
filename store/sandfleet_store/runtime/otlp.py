"""Sets OpenTelemetry's SDK up from its usual variables. It is imported only if they name a collector."""

import logging
import os
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import structlog

from sandfleet import __version__

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

log = structlog.get_logger()

_EXPORTERS = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
}
_FILES = [
    f"OTEL_EXPORTER_OTLP_{signal}{name}"
    for signal in ("TRACES_", "")
    for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
]


def chosen_protocol(variables: Mapping[str, str]) -> str | None:
    """None if they ask for no traces. Raises ValueError if they ask for what cannot be done."""

    def read(*names: str) -> tuple[str, str]:
        found = ((name, variables.get(name, "").strip()) for name in names)
        return next(((name, value) for name, value in found if value), ("", ""))

    def option(name: str) -> tuple[str, str]:
        return read(f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")

    exporters = {each.strip() for each in read("OTEL_TRACES_EXPORTER")[1].lower().split(",")} - {""}
    named_by, endpoint = option("ENDPOINT")
    if read("OTEL_SDK_DISABLED")[1].lower() == "true" or "none" in exporters or not (endpoint or exporters):
        return None
    if exporters and "otlp" not in exporters:
        raise ValueError("OTEL_TRACES_EXPORTER must be `otlp` or `none`")
    chosen_by, protocol = option("PROTOCOL")
    if (protocol := protocol.lower() or "http/protobuf") not in _EXPORTERS:
        raise ValueError(f"{chosen_by} must be `http/protobuf` or `grpc`")
    if endpoint and protocol != "grpc" and not _is_url(endpoint):
        raise ValueError(f"{named_by} must be a URL that starts with http:// or https://")
    for name, path in files_named(variables).items():
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise ValueError(f"{name} names {path}, which cannot be read")
    return protocol


def files_named(variables: Mapping[str, str]) -> dict[str, str]:
    """By variable, the absolute paths of the files for TLS."""
    return {name: os.path.abspath(variables[name]) for name in _FILES if variables.get(name)}


def open_provider(role: str) -> "TracerProvider | None":
    """A mistake in the variables stops tracing and nothing else: they may be meant for another program."""
    try:
        if protocol := chosen_protocol(os.environ):
            provider = _provider(role, protocol)
            log.info("exporting traces", protocol=protocol, sampler=provider.sampler.get_description())
            return provider
    except (ValueError, OSError) as error:
        log.error("traces are not exported", cause=str(error))
    finally:
        _forget_variables()
    return None


def _provider(role: str, protocol: str) -> "TracerProvider":
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it quotes each bad `tracestate`
    logging.getLogger("opentelemetry.util.re").addFilter(_without_the_header)
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # our children only go on to run other programs
    resource = Resource.create({"sandfleet.role": role, "sandfleet.version": __version__})
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": f"sandfleet-{role}"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(import_module(_EXPORTERS[protocol]).OTLPSpanExporter()))
    return provider


def _without_the_header(record: logging.LogRecord) -> bool:
    record.msg, record.args = "an OTLP header is left out, since it is not written as NAME=VALUE", ()
    return True


def _forget_variables() -> None:
    """The collector's credentials are not for the programs that we start, such as minters and package tools.

    Nor is this process part of the trace of whoever happened to start it.
    """
    for name in list(os.environ):
        if name.startswith("OTEL_EXPORTER_") or name in ("TRACEPARENT", "TRACESTATE", "BAGGAGE"):
            del os.environ[name]


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
