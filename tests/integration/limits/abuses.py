"""What a caller can do to harm the others. The tests check the outcomes, and `benchmarks.abuse` the cost.

Each abuse takes an `Abuser`, and returns the statuses that it got. What it opens stays open until the abuser
is closed.
"""

import asyncio
import contextlib
import io
import json
import socket
from collections import Counter

from tests.harness.calls import CHAT, chat, endless, first_chunk, session

KEYS = """
polite = "sk-polite"
unlimited = "sk-unlimited"

[narrow]
key = "sk-narrow"
max_concurrent_requests = 2

[thrifty]
key = "sk-thrifty"
tokens_per_minute = 1000
"""
SLOTS = 256
MEGABYTES_30 = 30_000_000
RESUMABLE = {"Tailrace-Resumable": "true"}


def add_services(stack, model):
    """With few enough slots for one caller to fill them."""
    (keys := stack.folder / "keys.toml").write_text(KEYS)
    stack.add_script_engine(model, "--max-queue", SLOTS)
    stack.add_pipeline()
    return stack.add_gateway("--api-keys-file", keys, "--max-concurrent-requests", SLOTS)


class Abuser(contextlib.AsyncExitStack):
    def __init__(self, gateway):
        super().__init__()
        self.gateway = gateway
        # The last JSON answer that `post` got.
        self.answer = None

    async def client(self, name):
        return await self.enter_async_context(session(self.gateway.url, f"sk-{name}"))

    async def post(self, name, body, path=CHAT):
        data = io.BytesIO(body if isinstance(body, bytes) else json.dumps(body).encode())
        async with (await self.client(name)).post(path, data=data) as response:
            self.answer = await response.json()
            return [response.status]

    async def open(self, name, request_line, headers=b"", sent=b""):
        """A connection with little room for an answer, of which only `status` reads a few bytes."""
        connection = self.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.setblocking(False)
        loop, head = asyncio.get_running_loop(), b"%b HTTP/1.1\r\nHost: x\r\nx-api-key: sk-%b\r\n%b\r\n"
        await loop.sock_connect(connection, ("127.0.0.1", self.gateway.port))
        with contextlib.suppress(ConnectionError):
            await loop.sock_sendall(connection, head % (request_line.encode(), name.encode(), headers))
            await loop.sock_sendall(connection, sent)
        return connection

    async def status(self, connection, wait_s=60):
        """None if there is none in time."""
        with contextlib.suppress(TimeoutError, ConnectionError):
            line = await asyncio.wait_for(asyncio.get_running_loop().sock_recv(connection, 12), wait_s)
            return int(line[-3:])
        return None

    async def readers(self, name, path, count):
        connections = [await self.open(name, f"GET {path}") for _ in range(count)]
        return await asyncio.gather(*map(self.status, connections))


def with_field(name, raw, body=None):
    return json.dumps(body or chat())[:-1].encode() + b', "%b": %b}' % (name.encode(), raw)


def wide(max_tokens=2500, step_ms=20, **fields):
    """At a GPU's pace. With none, the script engine would fill the lane for seconds ahead."""
    return chat(
        text=None, step_ms=step_ms, n=128, max_tokens=max_tokens, logprobs=True, top_logprobs=20, **fields
    )


async def slow_regex(abuser):
    return await abuser.post("unlimited", chat(guided_regex="(?i)" + r"[\w\W]" * 2700))


async def slow_pattern_in_a_schema(abuser):
    return await abuser.post("unlimited", chat(guided_json={"pattern": "(?i)" + r"[\w\W]" * 2700}))


async def huge_regex(abuser):
    return await abuser.post("unlimited", chat(guided_regex=r"\w" * 130_000))


async def millions_of_lists(abuser):
    return await abuser.post("unlimited", with_field("ignored", b"[%b[]]" % (b"[[]]," * (MEGABYTES_30 // 5))))


async def millions_of_lists_in_arguments(abuser):
    function = {"name": "f", "arguments": '{"a": [%s[]]}' % ("[[]]," * 20_000)}
    earlier = [{"role": "assistant", "tool_calls": [{"id": "a", "function": function}] * 290}]
    return await abuser.post("unlimited", chat([*earlier, {"role": "user", "content": "Go on."}]))


async def huge_logit_bias(abuser):
    return await abuser.post("unlimited", chat(logit_bias=dict.fromkeys(map(str, range(500_000)), 1000)))


async def most_messages(abuser):
    messages = [{"role": role, "content": "a"} for role in ("user", "assistant")] * 32_768
    return await abuser.post("unlimited", chat(messages))


async def most_token_ids(abuser):
    body = {"model": "m", "prompt": [[1000] * 125_000] * 16, "max_tokens": 1}
    return await abuser.post("unlimited", body, "/v1/completions")


async def wide_answer(abuser, **options):
    return await abuser.post("unlimited", wide(**options))


async def wide_stream_that_is_not_read(abuser):
    body = json.dumps(wide(stream=True)).encode()
    connection = await abuser.open("unlimited", f"POST {CHAT}", b"Content-Length: %d\r\n" % len(body), body)
    return [await abuser.status(connection)]


async def readers_of_a_finished_stream(abuser, tokens=30_000):
    body = chat(text=None, max_tokens=tokens, logprobs=True, top_logprobs=20)
    body["engine_options"] |= {"step_ms": 2, "tokens_per_step": 20}
    async with (await abuser.client("unlimited")).post(CHAT, json=body, headers=RESUMABLE) as response:
        await response.read()
    return await abuser.readers("unlimited", f"/v1/streams/{response.headers['X-Request-Id']}", 30)


async def two_wide_requests(abuser):
    client = await abuser.client("narrow")
    return [(await client.post(CHAT, json=endless(n=128))).status for _ in range(2)]


async def unfinished_uploads(abuser, sent_bytes=1 << 20):
    length = b"Content-Length: %d\r\n" % MEGABYTES_30
    connections = [await abuser.open("narrow", f"POST {CHAT}", length, b" " * sent_bytes) for _ in range(260)]
    return await asyncio.gather(*(abuser.status(connection, 3) for connection in connections))


async def nearly_finished_uploads(abuser):
    length = b"Content-Length: %d\r\n" % MEGABYTES_30
    body = b" " * (MEGABYTES_30 - 1)
    connections = [await abuser.open("narrow", f"POST {CHAT}", length, body) for _ in range(20)]
    return await asyncio.gather(*(abuser.status(connection, 3) for connection in connections))


async def readers_of_a_running_stream(abuser, name="narrow"):
    client = await abuser.client(name)
    path = (
        f"/v1/streams/{(await first_chunk(await client.post(CHAT, json=endless(), headers=RESUMABLE)))['id']}"
    )
    abuser.push_async_callback(client.delete, path)
    return await abuser.readers(name, path, 260)


async def ballast_in_engine_options(abuser, name="thrifty"):
    return await abuser.post(
        name, chat() | {"engine_options": {"text": "Fine.", "ballast": "x" * MEGABYTES_30}}
    )


async def ballast_in_a_hidden_tool(abuser, name="thrifty"):
    tools = [{"type": "function", "name": "f", "description": "x" * MEGABYTES_30}]
    body = {"model": "m", "input": "Hello.", "tools": tools, "tool_choice": "none", "max_output_tokens": 4}
    return await abuser.post(name, body, "/v1/responses")


def tally(statuses):
    return dict(Counter(statuses))
