"""A proxy that tells the `script` engine what to say, since these clients cannot send `engine_options`."""

import json
import uuid
from contextlib import asynccontextmanager

from aiohttp import ClientSession, web

from tailrace.local.ports import free_port

PASSED_ON = ("authorization", "x-api-key", "anthropic-version", "anthropic-beta", "user-agent")


class Prompter:
    """Gives each request that offers tools the next of `lines`, and changes nothing else in its body."""

    def __init__(self, gateway_url, lines):
        self._gateway_url, self._lines = gateway_url, list(lines)
        self.turns, self.failures = [], []

    @asynccontextmanager
    async def serve(self):
        app, port = web.Application(client_max_size=2**25), free_port()
        app.router.add_route("*", "/{path:.*}", self._forward)
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        async with ClientSession(self._gateway_url) as self._gateway:
            try:
                yield f"http://127.0.0.1:{port}"
            finally:
                await runner.cleanup()

    async def _forward(self, request):
        body = await request.json() if request.can_read_body else None
        is_turn = bool(body and body.get("tools") and self._lines and "count_tokens" not in request.path)
        if body:
            body["engine_options"] = {"text": self._lines.pop(0) if is_turn else "Fine."}
        headers = {name: request.headers[name] for name in PASSED_ON if name in request.headers}
        headers["X-Request-Id"] = uuid.uuid4().hex
        async with self._gateway.request(
            request.method, request.path_qs, json=body, headers=headers
        ) as answer:
            if is_turn:
                self.turns.append((headers["X-Request-Id"], json.dumps(body)))
            if body and answer.status != 200:
                self.failures.append(f"{request.path}: {answer.status} {await answer.text()}")
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            await response.prepare(request)
            async for data in answer.content.iter_any():
                await response.write(data)
            return response
