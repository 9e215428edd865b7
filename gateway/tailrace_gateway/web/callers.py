"""What a request's headers say about its caller."""

from aiohttp import web
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

MAX_REQUEST_ID = 256
_TRACE_CONTEXT = TraceContextTextMapPropagator()


def client_request_id(request: web.Request) -> str | None:
    value = request.headers.get("X-Request-Id", "")[:MAX_REQUEST_ID]
    return "".join(char if char.isprintable() else "?" for char in value) or None


def traceparent(request: web.Request) -> str | None:
    """None unless it is valid."""
    if not (sent := request.headers.get("traceparent")):
        return None
    checked: dict[str, str] = {}
    _TRACE_CONTEXT.inject(checked, _TRACE_CONTEXT.extract({"traceparent": sent.lower()}))
    return checked.get("traceparent")
