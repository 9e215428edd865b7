"""Wraps every request to check its key, count its resources, format its errors and add headers."""

import logging
import math
import time
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler

from tailrace_gateway import instruments
from tailrace_gateway.api import error_body
from tailrace_gateway.errors import ApiError, gateway_failed
from tailrace_gateway.http.access import Access
from tailrace_gateway.http.answers import json_response
from tailrace_gateway.http.callers import client_request_id, traceparent
from tailrace_gateway.limits.allowance import Allowance
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.limits.pools import Hold
from tailrace_gateway.offload import set_current_key
from tailrace_gateway.streams.readiness import Readiness
from tailrace_gateway.teams.audit import ReadLog
from tailrace_gateway.teams.refusals import Refusals
from tailrace_gateway.types import Caller
from tailrace_runtime.database.digests import users_named

log = logging.getLogger("tailrace.gateway")
CALLER = web.RequestKey("caller", Caller)
MEMORY = web.RequestKey("memory", Hold)
STREAM_ID = web.RequestKey("stream_id", str)
# The model and the user that a request's body names.
_LABELS = web.RequestKey("labels", tuple[str | None, str | None])
MODEL_VERSION = web.RequestKey("model_version", str)
IS_REPEAT = web.RequestKey("is_repeat", bool)
_BEGUN = web.RequestKey("begun", bool)
_PAGES = ("/", "/docs", "/docs/{file}", "/openapi.json")
_STATUS = ("/health", "/ready", "/available", "/metrics", "/ping", "/version", "/load")
# These routes expose no user data, and need no key.
PUBLIC = frozenset(_PAGES + _STATUS)
CLIENT_CLOSED = 499
# Both SDKs retry a 429 and a 5xx. Requests with these errors would fail again, some after much engine time.
_NOT_WORTH_REPEATING = (
    "too_many_attempts",
    "deadline_exceeded",
    "insufficient_quota",
    "idempotency_key_reused",
)
# Errors with these statuses name a limit. Others may quote a user's text, which must stay out of the log.
_OVER_A_LIMIT = (413, 429, 503)


class RequestMiddleware:
    def __init__(
        self,
        keyring: Keyring,
        access: Access,
        readiness: Readiness,
        refusals: Refusals,
        read_log: ReadLog,
        allowed_origins: list[str],
    ) -> None:
        self._keyring, self._access, self._readiness = keyring, access, readiness
        self._refusals, self._read_log, self._allowed_origins = refusals, read_log, set(allowed_origins)
        self.open_requests = 0
        self.closing = False

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self.open_requests += 1
        try:
            # A browser sends no key with a preflight.
            if _route(request) in PUBLIC or request.method == "OPTIONS":
                return await handler(request)
            return await self._admit(request, handler)
        except ApiError as error:
            return self._refuse(request, error)
        except web.HTTPError as error:
            message = f"{error.reason}: {request.method} {request.raw_path[:200]!a}."
            response = self._refuse(request, ApiError(error.status, message))
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
            return response
        except ConnectionError:
            return web.Response(status=CLIENT_CLOSED)
        except Exception:
            if request.get(_BEGUN):
                raise
            log.exception("Could not answer", extra={"fields": {"path": request.path}})
            return self._refuse(request, gateway_failed())
        finally:
            self.open_requests -= 1

    async def on_prepare(self, request: web.Request, response: web.StreamResponse) -> None:
        if request_id := client_request_id(request) or request.get(STREAM_ID):
            # OpenAI's SDK reads the first, and Anthropic's the second.
            response.headers["X-Request-Id"] = response.headers["request-id"] = request_id
        if STREAM_ID in request:
            response.headers["Tailrace-Stream-Id"] = request[STREAM_ID]
        if MODEL_VERSION in request:
            response.headers["Tailrace-Model-Version"] = quote(request[MODEL_VERSION], safe="/@+:=,")
        if IS_REPEAT in request:
            response.headers["Idempotent-Replayed"] = "true"
        if CALLER in request:
            response.headers.update(_rate_limit_headers(self._keyring.allowance(request[CALLER].key_name)))
        if self.closing:
            response.force_close()
            response.headers["Connection"] = "close"
        if not request.get(_BEGUN):
            request[_BEGUN] = True
            instruments.RESPONSES.labels(_route(request), response.status).inc()

    async def check_caller(self, request: web.Request) -> Caller:
        """Check the key and the origin of a request, or of a WebSocket's next message."""
        caller = await self._access.identify(request.headers)
        allowance = self._keyring.allowance(caller.key_name)
        request[MEMORY] = memory = Hold(allowance.memory)
        request[CALLER] = caller = replace(
            caller,
            request_id=client_request_id(request),
            traceparent=traceparent(request),
            hold_memory=memory.grow,
            allowed_models=allowance.allowed_models,
        )
        self._access.check_route(
            caller, _route(request) if request.match_info.route.resource else request.path
        )
        if self._keyring.open_to_all and (request.method == "POST" or "Upgrade" in request.headers):
            self._check_origin(request)
        if reason := self._readiness.why_no_requests():
            raise ApiError(503, f"The gateway is not ready: {reason}.", code="unavailable")
        return caller

    def note_refusal(self, request: web.Request, error: ApiError) -> None:
        """Log and count a refusal. One of a request for work is stored too."""
        _log_refusal(request, error)
        caller = request.get(CALLER) or Caller(request_id=client_request_id(request))
        if (request.method == "POST" or "Upgrade" in request.headers) and not caller.is_operator:
            self._refusals.add(error, caller, _route(request), *request.get(_LABELS, (None, None)))

    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Admit before reading the body, so that refusals are cheap and uploads count from their start."""
        caller = await self.check_caller(request)
        allowance, memory = self._keyring.allowance(caller.key_name), request[MEMORY]
        # The view of the cluster has nothing of a team's, and is needed most when the database is down.
        if caller.is_operator and request.method in ("GET", "HEAD") and request.path != "/console/cluster":
            await self._read_log.note(request.path, request.query)
        set_current_key(allowance.name)
        cancels = request.method == "DELETE" or _route(request).endswith("/cancel")
        with Hold(allowance.cancellations if cancels else allowance.connections, 1), memory:
            return await handler(request)

    def _refuse(self, request: web.Request, error: ApiError) -> web.Response:
        response = _error_response(request, error)
        self.note_refusal(request, error)
        return response

    def _check_origin(self, request: web.Request) -> None:
        """Reject foreign origins. Without a key, any page can POST text or a form with no preflight."""
        is_foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        if "Upgrade" in request.headers and (origin := request.headers.get("Origin")):
            # A browser opens a WebSocket to any site, and may not say how that relates to the page.
            is_foreign |= origin.partition("://")[2].lower() != request.host.lower()
        if is_foreign and not self._allowed_origins & {"*", request.headers.get("Origin")}:
            message = "This page's origin is not among the gateway's --allowed-origins."
            raise ApiError(403, message, code="origin_not_allowed")


def note_labels(request: web.Request, fields: dict[str, Any]) -> None:
    model = fields.get("model")
    request[_LABELS] = model if isinstance(model, str) else None, next(iter(users_named(fields)), None)


def _route(request: web.Request) -> str:
    resource = request.match_info.route.resource
    return resource.canonical if resource else "unknown"


def _error_response(request: web.Request, error: ApiError) -> web.Response:
    if error.stream_id:
        request[STREAM_ID] = error.stream_id
    error.stream_id = request.get(STREAM_ID)
    if request.get(_BEGUN) and request.transport:
        # The headers are already sent, so only an aborted connection shows that the answer is incomplete.
        request.transport.abort()
    response = json_response(error_body(request.path, error, error.stream_id), error.status)
    if error.retry_after:
        response.headers["Retry-After"] = str(error.retry_after)
    if error.code in _NOT_WORTH_REPEATING:
        response.headers["x-should-retry"] = "false"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _log_refusal(request: web.Request, error: ApiError) -> None:
    """Log and count a refused request, so that an operator sees who is refused, and why."""
    instruments.REFUSALS.labels(error.status, error.code or "").inc()
    fields = {
        "key_name": request[CALLER].key_name if CALLER in request else None,
        "status": error.status,
        "code": error.code,
        "param": error.param,
        "reason": error.message if error.status in _OVER_A_LIMIT else None,
        "request_id": error.stream_id,
        "route": _route(request),
        "x_request_id": client_request_id(request),
    }
    log.info("Request refused", extra={"fields": fields})


def _rate_limit_headers(allowance: Allowance) -> dict[str, str]:
    """Report a key's limits. The reset time is when the bucket will hold a full minute's allowance again."""
    headers: dict[str, str] = {}
    for unit, bucket in (("requests", allowance.requests), ("tokens", allowance.tokens)):
        if not (limit := bucket.per_minute):
            continue
        left, reset_s = str(max(int(bucket.balance), 0)), bucket.seconds_until(limit)
        reset_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(math.ceil(time.time() + reset_s)))
        headers |= {
            f"x-ratelimit-limit-{unit}": str(limit),
            f"x-ratelimit-remaining-{unit}": left,
            f"x-ratelimit-reset-{unit}": f"{reset_s:.3f}s",
            f"anthropic-ratelimit-{unit}-limit": str(limit),
            f"anthropic-ratelimit-{unit}-remaining": left,
            f"anthropic-ratelimit-{unit}-reset": reset_at,
        }
    return headers
