"""Round every request: the key, the limit on requests, errors in the API's shape, and headers."""

import logging
import re
from collections.abc import Awaitable, Callable

from aiohttp import web

from tailrace_gateway import instruments
from tailrace_gateway.api import error_body
from tailrace_gateway.errors import ApiError
from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.types import Caller
from tailrace_gateway.web.bodies import Bodies
from tailrace_runtime.codec import encode

log = logging.getLogger("tailrace.gateway")
CALLER = web.RequestKey("caller", Caller)
STREAM_ID = web.RequestKey("stream_id", str)
_BEGUN = web.RequestKey("begun", bool)
# They hold no user's data, and need no key.
PUBLIC = frozenset({"/", "/docs", "/openapi.json", "/health", "/ready", "/metrics"})
MAX_REQUEST_ID = 256
CLIENT_CLOSED = 499
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def client_request_id(request: web.Request) -> str | None:
    value = request.headers.get("X-Request-Id", "")[:MAX_REQUEST_ID]
    return "".join(char if char.isprintable() else "?" for char in value) or None


class Door:
    def __init__(self, hub: Hub, bodies: Bodies) -> None:
        self._hub, self._settings, self._bodies = hub, hub.settings, bodies
        self.open_requests = 0
        self.closing = False

    @web.middleware
    async def middleware(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        self.open_requests += 1
        try:
            if request.method == "OPTIONS" and self._origin(request):
                return _preflight(request)
            if request.path not in PUBLIC:
                self._admit(request)
            return await handler(request)
        except ApiError as error:
            if error.stream_id:
                request[STREAM_ID] = error.stream_id
            return _error(request, error)
        except web.HTTPError as error:
            message = f"{error.reason}: {request.method} {request.raw_path[:200]!a}."
            response = _error(request, ApiError(error.status, message))
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
            return response
        except ConnectionError:
            return web.Response(status=CLIENT_CLOSED)
        except Exception:
            if request.get(_BEGUN):
                raise
            log.exception("Could not answer", extra={"fields": {"path": request.path}})
            return _error(request, ApiError(500, "The gateway failed; its log has the cause."))
        finally:
            self.open_requests -= 1
            self._bodies.release(request)

    async def on_prepare(self, request: web.Request, response: web.StreamResponse) -> None:
        headers = response.headers
        if request_id := client_request_id(request) or request.get(STREAM_ID):
            headers["X-Request-Id"] = request_id
        if origin := self._origin(request):
            headers.update({"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*"})
            headers["Vary"] = "Origin"
        if self.closing:
            response.force_close()
            headers["Connection"] = "close"
        if not request.get(_BEGUN):
            request[_BEGUN] = True
            resource = request.match_info.route.resource
            instruments.RESPONSES.labels(resource.canonical if resource else "unknown", response.status).inc()

    def _admit(self, request: web.Request) -> None:
        """Before the body is read, so that a refusal costs little. Cancelling must work on a full gateway."""
        traceparent = request.headers.get("traceparent", "").strip().lower()
        request[CALLER] = Caller(
            key_name=self._hub.keyring.identify(request.headers).name,
            request_id=client_request_id(request),
            traceparent=traceparent if _TRACEPARENT.fullmatch(traceparent) else None,
        )
        if not self._hub.has_joined:
            raise ApiError(503, "The gateway is still waiting for Kafka.", code="unavailable")
        cancels = request.method == "DELETE" or request.path.endswith("/cancel")
        if self.open_requests > self._settings.max_concurrent_requests * (2 if cancels else 1):
            raise ApiError(429, "The gateway is full; try again shortly.", code="overloaded")

    def _origin(self, request: web.Request) -> str | None:
        if (allowed := self._settings.allowed_origins) and (origin := request.headers.get("Origin")):
            return "*" if "*" in allowed else origin if origin in allowed else None
        return None


def _preflight(request: web.Request) -> web.Response:
    wanted = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": wanted if wanted.isascii() else "",
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)


def _error(request: web.Request, error: ApiError) -> web.Response:
    body = encode(error_body(request.path, error))
    response = web.Response(status=error.status, body=body, content_type="application/json")
    if error.retry_after:
        response.headers["Retry-After"] = str(error.retry_after)
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
