"""The gateway, which takes HTTP requests, renders prompts, routes them and streams the answers as SSE."""
