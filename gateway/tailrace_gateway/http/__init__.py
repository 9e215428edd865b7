"""The HTTP layer: the server, routes, request bodies, SSE and the OpenAPI document."""
