"""A proxy that tells the `script` engine what to say, since these clients cannot send `engine_options`."""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager

from aiohttp import ClientSession, web

from tests.harness.ports import free_port

PASSED_ON = ("authorization", "x-api-key", "anthropic-version", "anthropic-beta", "user-agent")
SUMMARY = "The work is under way."


class Prompter:
    """Gives each request that offers tools the next of `lines`, and one for a summary `SUMMARY`.

    It changes nothing else in a body. `request_ids` and `bodies` are those of these two kinds of request.
    """

    def __init__(self, gateway_url, lines):
        self._gateway_url, self._lines = gateway_url, list(lines)
        self.request_ids, self.bodies, self.failures = set(), [], []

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

    def _add_line(self, body, path, request_id):
        items = body.get("input") if isinstance(body.get("input"), list) else []
        if any(item.get("type") == "compaction_trigger" for item in items):
            line = SUMMARY
        # Codex warms a socket up with `generate: false`, which has no answer.
        elif body.get("tools") and self._lines and "count_tokens" not in path and body.get("generate", True):
            line = self._lines.pop(0)
        else:
            return body | {"engine_options": {"text": "Fine."}}
        self.request_ids.add(request_id)
        self.bodies.append(json.dumps(body))
        return body | {"engine_options": {"text": line}}

    async def _forward(self, request):
        headers = {name: request.headers[name] for name in PASSED_ON if name in request.headers}
        headers["X-Request-Id"] = uuid.uuid4().hex
        if (socket := web.WebSocketResponse()).can_prepare(request):
            return await self._forward_socket(request, headers, socket)
        body = await request.json() if request.can_read_body else None
        body = body and self._add_line(body, request.path, headers["X-Request-Id"])
        async with self._gateway.request(
            request.method, request.path_qs, json=body, headers=headers
        ) as answer:
            if body and answer.status != 200:
                self.failures.append(f"{request.path}: {answer.status} {await answer.text()}")
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            await response.prepare(request)
            async for data in answer.content.iter_any():
                await response.write(data)
            return response

    async def _forward_socket(self, request, headers, client):
        async def pass_events(gateway):
            async for message in gateway:
                if message.json()["type"] in ("error", "response.failed"):
                    self.failures.append(f"{request.path}: {message.data}")
                await client.send_str(message.data)
            await client.close()

        async with self._gateway.ws_connect(request.path_qs, headers=headers) as gateway:
            await client.prepare(request)
            events = asyncio.create_task(pass_events(gateway))
            async for message in client:
                await gateway.send_json(self._add_line(message.json(), request.path, headers["X-Request-Id"]))
            events.cancel()
        return client
