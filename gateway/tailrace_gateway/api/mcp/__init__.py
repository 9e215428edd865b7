"""Tools on MCP servers: which servers exist, what a request asks of them, and how they are called."""
