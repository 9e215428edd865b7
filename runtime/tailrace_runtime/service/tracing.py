"""OpenTelemetry, turned on by its usual variables. Spans hold names, counts and codes, and never text."""

import asyncio
import os
import threading
from collections.abc import Mapping
from importlib.metadata import entry_points, version
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tailrace_runtime.errors import UserError
from tailrace_runtime.service.lifecycle import Service

LAST_EXPORT_S = 1
_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_OPERATIONS = {"responses": "chat", "messages": "chat", "completions": "text_completion"}
_W3C = TraceContextTextMapPropagator()
# This tracer is not set as OpenTelemetry's global one, or libraries would make a span for every record.
_tracer: trace.Tracer | None = None


def is_on() -> bool:
    return _tracer is not None


def tracer() -> trace.Tracer:
    return _tracer or trace.NoOpTracer()


def start(service: Service, role: str) -> None:
    """Start tracing if it is configured. A thread exports spans, and drops them when its queue is full."""
    global _tracer
    if not (exporters := _exporters(os.environ)):
        return
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": f"tailrace-{role}"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter()))
    _tracer = provider.get_tracer("tailrace", version("tailrace"))

    async def flush_spans() -> None:
        sending = threading.Thread(target=provider.shutdown, daemon=True)
        sending.start()
        await asyncio.to_thread(sending.join, LAST_EXPORT_S)

    service.on_exit(flush_spans)


def _exporters(environ: Mapping[str, str]) -> list[Any]:
    has_endpoint = environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or environ.get(
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
    )
    names = environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if names.strip() == "none" or environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    protocol = environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    exporters = []
    for name in (name.strip() for name in names.split(",")):
        if name == "otlp" and not (name := _EXPORTERS.get(protocol or "http/protobuf", "")):
            raise UserError(
                f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}, and must be http/protobuf or grpc."
            )
        if not (found := entry_points(group="opentelemetry_traces_exporter", name=name)):
            raise UserError(f"OTEL_TRACES_EXPORTER names {name!r}, which is not installed.")
        exporters.append(found[name].load())
    return exporters


def context_of(traceparent: str | None, tracestate: str | None = None) -> Context:
    return _W3C.extract({"traceparent": traceparent or "", "tracestate": tracestate or ""}, Context())


def present_traceparent() -> str | None:
    """Return the `traceparent` of this task's current span, or None."""
    headers: dict[str, str] = {}
    if _tracer:
        _W3C.inject(headers)
    return headers.get("traceparent")


def name_request(span: trace.Span, api: str, model: str) -> None:
    operation = _OPERATIONS.get(api, api)
    span.update_name(f"{operation} {model}")
    span.set_attributes(
        {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "tailrace",
            "gen_ai.request.model": model,
        }
    )


def note_answer(span: trace.Span, stream_id: str, model: str, usage: Mapping[str, Any] | None) -> None:
    span.set_attributes({"gen_ai.response.id": stream_id, "gen_ai.response.model": model})
    if usage:
        span.set_attributes(
            {
                "gen_ai.usage.input_tokens": usage["prompt_tokens"],
                "gen_ai.usage.output_tokens": usage["completion_tokens"],
                "gen_ai.usage.cache_read.input_tokens": usage["cached_tokens"],
                "gen_ai.usage.reasoning.output_tokens": usage["reasoning_tokens"],
            }
        )


def note_error(span: trace.Span, code: str) -> None:
    """Mark a span as failed. The error's message is left out, because it may quote the request."""
    span.set_attribute("error.type", code)
    span.set_status(trace.StatusCode.ERROR)
