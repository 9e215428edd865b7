"""HTTP in, prompt rendering, routing, SSE out."""
