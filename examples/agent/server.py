"""An MCP server with one tool, which is slow enough that there is time to kill a process while it runs."""

import asyncio

from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations

server = MCPServer("weather", log_level="WARNING")


# A call that a crash interrupts is made again only if its tool is read-only or idempotent.
@server.tool(annotations=ToolAnnotations(read_only_hint=True), structured_output=False)
async def get_weather(city: str) -> str:
    """The weather in a city."""
    print(f"get_weather({city!r}) has begun, and takes 15 s.", flush=True)
    await asyncio.sleep(15)
    return f"It is sunny in {city}, and 23 degrees."


print("Serving on http://127.0.0.1:8765/mcp", flush=True)
server.run("streamable-http", host="127.0.0.1", port=8765)
