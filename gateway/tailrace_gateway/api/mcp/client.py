"""Talks to MCP servers, within limits of time and size. Each listing and each call has its own session."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cache
from typing import Any, TypeVar

import httpx2
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp_types import INVALID_PARAMS, CallToolResult, Tool

from tailrace_gateway.api.mcp.failures import McpFailure
from tailrace_gateway.api.mcp.servers import McpServer
from tailrace_runtime.encoding.json_values import dumps

T = TypeVar("T")
MAX_ANSWER_BYTES = 1 << 20


async def list_tools(server: McpServer, authorization: str | None) -> list[dict[str, Any]]:
    """Return the tools as an `mcp_list_tools` item has them. Raise `McpFailure`."""

    async def list_all(client: Client) -> list[dict[str, Any]]:
        pages = [await client.list_tools()]
        while cursor := pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=cursor))
        return [_as_listed(tool) for page in pages for tool in page.tools]

    return await _Session(server, authorization).run(list_all)


async def call_tool(
    server: McpServer, authorization: str | None, name: str, arguments: dict[str, Any]
) -> str:
    """Return the tool's result as text. Raise `McpFailure`."""
    result = await _Session(server, authorization).run(lambda client: client.call_tool(name, arguments))
    if result.is_error:
        raise McpFailure(_as_text(result), "mcp_tool_execution_error")
    return _as_text(result)


def _as_listed(tool: Tool) -> dict[str, Any]:
    listed = tool.model_dump(include={"name", "description", "input_schema"}, exclude_none=True)
    if tool.annotations:
        listed["annotations"] = tool.annotations.model_dump(by_alias=True, exclude_none=True)
    return listed


def _as_text(result: CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return dumps(result.structured_content).decode()
    texts = []
    for part in result.content:
        source = getattr(part, "resource", part)
        text = getattr(source, "text", getattr(source, "uri", None))
        texts.append(f"[A part of the type {part.type} was left out.]" if text is None else str(text))
    return "\n".join(texts)


@cache
def _trusted_certificates() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


class _Session:
    def __init__(self, server: McpServer, authorization: str | None) -> None:
        self._server = server
        self._headers = httpx2.Headers(server.headers)
        # A compressed answer could unpack to any size.
        self._headers["Accept-Encoding"] = "identity"
        if authorization:
            self._headers["Authorization"] = authorization
        self._bytes_left, self._status = MAX_ANSWER_BYTES, 200
        self._failure: McpFailure | None = None
        self._timeout = asyncio.timeout(server.timeout)

    async def run(self, work: Callable[[Client], Awaitable[T]]) -> T:
        http = httpx2.AsyncClient(
            headers=self._headers,
            verify=_trusted_certificates(),
            timeout=None,
            trust_env=False,
            event_hooks={"response": [self._check]},
        )
        transport = streamable_http_client(self._server.url, http_client=http, max_sse_event_size=None)
        results: list[T] = []
        try:
            async with (
                self._timeout,
                http,
                Client(transport, validate_tool_results=False, cache=None) as client,
            ):
                results.append(await work(client))
        except Exception as error:
            # A result counts even if the session then fails to close.
            if not results:
                raise self._failure or self._explain(error) from None
        return results[0]

    async def _check(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._status = response.status_code
        if 300 <= response.status_code < 400:
            self._fail("The MCP server answered with a redirect, which is not followed.")
        if response.headers.get("Content-Encoding", "identity") != "identity":
            self._fail("The MCP server sent a compressed answer, which it was asked not to do.")
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _CountedStream(response.stream, self._count)

    def _count(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            self._fail(f"The MCP server's answer has more than {MAX_ANSWER_BYTES} bytes.")

    def _fail(self, message: str) -> None:
        """End the session at once, since the library would catch an error and try again."""
        if not (self._failure or self._timeout.expired()):
            self._failure = McpFailure(message)
            self._timeout.reschedule(0)
        raise McpFailure(message)

    def _explain(self, error: BaseException) -> McpFailure:
        """Describe an error without the server's address, which only the operator may know."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self._timeout.expired():
            return McpFailure(f"The MCP server did not answer within {self._server.timeout:g} s.")
        # The model can learn from what the server says of its arguments, whatever the status.
        if self._status >= 400 and not (isinstance(error, MCPError) and error.code == INVALID_PARAMS):
            return McpFailure(
                f"The MCP server answered with the status {self._status}.", "http_error", self._status
            )
        if isinstance(error, MCPError):
            return McpFailure(error.message, code=error.code)
        if isinstance(error, httpx2.HTTPError):
            return McpFailure("The connection to the MCP server failed.")
        return McpFailure("The MCP server's answer is not valid.")


class _CountedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, count: Callable[[int], None]) -> None:
        self._stream, self._count = stream, count

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            self._count(len(chunk))
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
