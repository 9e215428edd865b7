"""Reads a caller's request id, trace context and timeout from the headers."""

import re

from aiohttp import web
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

MAX_REQUEST_ID = 256
_SECONDS = re.compile(r"[0-9]{1,9}(\.[0-9]{1,20})?")
_TRACE_CONTEXT = TraceContextTextMapPropagator()


def client_request_id(request: web.Request) -> str | None:
    value = request.headers.get("X-Request-Id", "")[:MAX_REQUEST_ID]
    return "".join(char if char.isprintable() else "?" for char in value) or None


def traceparent(request: web.Request) -> str | None:
    """Return the W3C `traceparent` header, or None if it is missing or invalid."""
    if not (sent := request.headers.get("traceparent")):
        return None
    checked: dict[str, str] = {}
    _TRACE_CONTEXT.inject(checked, _TRACE_CONTEXT.extract({"traceparent": sent.lower()}))
    return checked.get("traceparent")


def read_timeout(request: web.Request) -> float | None:
    """Return the timeout in seconds that OpenAI's or Anthropic's SDK reports in its headers."""
    for name in ("X-Stainless-Read-Timeout", "X-Stainless-Timeout"):
        if _SECONDS.fullmatch(sent := request.headers.get(name, "")):
            return float(sent) or None
    return None
