"""A real MCP server in a thread, with paths beside it that misbehave."""

import asyncio
import gzip
import json
import socket
import threading
from collections import Counter

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations
from starlette.responses import RedirectResponse, Response, StreamingResponse

from tests.harness.waiting import wait_for

READ_ONLY = ToolAnnotations(read_only_hint=True)


def tool_call(name, /, **arguments):
    """What a model writes to call a tool, in the hermes format."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class McpServer:
    """`calls` counts each tool and key. A call whose key is in `held` waits until it is taken out."""

    def __init__(self, call_s=0):
        self.calls, self.held, self.paths, self._call_s = Counter(), set(), Counter(), call_s
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.base = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = f"{self.base}/mcp"
        self._app = self._tools().streamable_http_app(stateless_http=True)
        config = uvicorn.Config(self._route, interface="asgi3", log_config=None, timeout_graceful_shutdown=1)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],), daemon=True)

    def __enter__(self):
        self._thread.start()
        wait_for(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join(10)

    def _tools(self):
        server = MCPServer("mill", log_level="CRITICAL")

        async def note(tool, key):
            self.calls[tool, key] += 1
            count = self.calls[tool, key]
            await asyncio.sleep(self._call_s)
            while key in self.held:
                await asyncio.sleep(0.02)
            return f"{tool} {key} number {count}"

        @server.tool(description="Reads a gauge.", annotations=READ_ONLY, structured_output=False)
        async def read(key: str) -> str:
            return await note("read", key)

        @server.tool(description="Opens a gate.", structured_output=False)
        async def write(key: str) -> str:
            return await note("write", key)

        @server.tool(description="Repeats a text.", annotations=READ_ONLY, structured_output=False)
        async def repeat(text: str, times: int = 1, backwards: bool = False) -> str:
            self.calls["repeat", text] += 1
            return (text[::-1] if backwards else text) * times

        @server.tool(description="Always fails.", structured_output=False)
        async def fail() -> str:
            raise ToolError("The gate is stuck.")

        @server.tool(description="Tells a header of the call.", structured_output=False)
        async def header(name: str, context: Context) -> str:
            value = context.request_context.request.headers.get(name, "none")
            self.calls["header", value] += 1
            return value

        return server

    async def _route(self, scope, receive, send):
        path = scope.get("path")
        self.paths[path] += 1

        async def endless():
            while True:
                yield b"data: " + b"x" * 65536
                await asyncio.sleep(0)

        async def silent():
            await asyncio.sleep(3600)
            yield b""

        events, as_json = "text/event-stream", "application/json"
        misbehaving = {
            "/redirect": RedirectResponse("/elsewhere", 307),
            "/broken": Response(b"<html>", media_type=as_json),
            "/error": Response(b"no", 500),
            "/endless": StreamingResponse(endless(), media_type=events),
            "/silent": StreamingResponse(silent(), media_type=events),
            "/packed": Response(
                gzip.compress(b"{}"), headers={"Content-Encoding": "gzip"}, media_type=as_json
            ),
        }
        await misbehaving.get(path, self._app)(scope, receive, send)
