"""All that speaks HTTP: routes, bodies, SSE, the OpenAPI document and the console."""
