"""Wraps each API request in a tracing span. `streams/spans.py` adds the stream's attributes."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler
from opentelemetry.trace import SpanKind

from tailrace_gateway.http.callers import traceparent
from tailrace_gateway.http.middleware import PUBLIC
from tailrace_runtime.service import tracing


@web.middleware
async def span_middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
    resource = request.match_info.route.resource
    if not resource or resource.canonical in PUBLIC or resource.canonical.startswith("/console"):
        return await handler(request)
    with tracing.tracer().start_as_current_span(
        f"{request.method} {resource.canonical}",
        tracing.context_of(traceparent(request), request.headers.get("tracestate")),
        SpanKind.SERVER,
        {"http.request.method": request.method, "http.route": resource.canonical},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            response = await handler(request)
        except asyncio.CancelledError:
            span.set_attribute("tailrace.client_left", True)
            raise
        span.set_attribute("http.response.status_code", response.status)
        if response.status >= 400:
            tracing.note_error(span, str(response.status))
        return response
