"""Serves `/openapi.json`, and Swagger UI at `/docs`. The page loads nothing from other hosts."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.resources import files

from aiohttp import web

from tailrace_gateway.api.common.operations import Operation
from tailrace_gateway.http.openapi import openapi_document
from tailrace_gateway.offload import in_thread
from tailrace_runtime.encoding.records import encode

# The links are relative, so that the page also works under a proxy's path prefix.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tailrace API</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="viewer"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script src="docs/start.js"></script>
</html>
"""
# By default the viewer sends the document's address to a public validator.
_START = 'SwaggerUIBundle({url: "openapi.json", dom_id: "#viewer", validatorUrl: null, deepLinking: true});'
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_VIEWER_FILES = ("swagger-ui.css", "swagger-ui-bundle.js")


def reference_routes(operations: Sequence[Operation], *, needs_key: Callable[[], bool]) -> list[web.RouteDef]:
    """`needs_key` is asked for each request, since a cluster begins to need keys with its first team."""

    @cache
    def document(with_keys: bool) -> bytes:
        return encode(openapi_document(operations, needs_key=with_keys))

    async def openapi(request: web.Request) -> web.Response:
        # Building the document takes too long for the event loop.
        body = await in_thread(partial(document, needs_key()))
        return web.Response(body=body, content_type="application/json")

    async def page(request: web.Request) -> web.Response:
        return web.Response(
            text=_PAGE, content_type="text/html", headers={"Content-Security-Policy": _POLICY}
        )

    async def file(request: web.Request) -> web.StreamResponse:
        name = request.match_info["file"]
        if name == "start.js":
            return web.Response(text=_START, content_type="text/javascript")
        if name not in _VIEWER_FILES:
            raise web.HTTPNotFound
        return web.FileResponse(str(files("swagger_ui") / "static" / name))

    return [web.get("/openapi.json", openapi), web.get("/docs", page), web.get("/docs/{file}", file)]
