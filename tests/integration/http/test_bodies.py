"""What a client may send, and what it may not."""

import asyncio
import gzip
import io
import json

import pytest

from tailrace_gateway.http.bodies import parse_body
from tests.harness.calls import CHAT, call, chat, content, session


def with_raw(field):
    return json.dumps(chat())[:-1].encode() + b", " + field + b"}"


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (b"", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (with_raw(b'"temperature": NaN'), "not valid JSON"),
        (with_raw(b'"user": "\\ud800", "top_p": Infinity'), "not a finite number"),
        (with_raw(b'"temperature": 1e999'), "not valid JSON"),
        (with_raw(b'"seed": ' + b"9" * 5000), "not valid JSON"),
        (with_raw(b'"seed": ' + b"9" * 30), "seed"),
        (with_raw(b'"x": ' + b"[" * 64 + b"]" * 64), "nested more than 64"),
        (with_raw(b'"x": ' + b"[" * 100_000), "not valid JSON"),
        (with_raw(b'"user": "\\ud800", "x": ' + b"[" * 100_000), "not valid JSON"),
    ],
    ids=range(11),
)
async def test_a_bad_body_is_a_400_that_names_the_cause(stack, body, complaint):
    async with session(stack.url) as client:
        status, answer = await call(client, "POST", CHAT, data=body)
    assert status == 400 and complaint in answer["error"]["message"]


async def test_a_byte_order_mark_and_half_a_surrogate_pair_are_tolerated(stack):
    body = b"\xef\xbb\xbf" + json.dumps(chat("cut \ud83d", text="a\udc00 🌊")).encode()
    async with session(stack.url) as client:
        _, answer = await call(client, "POST", CHAT, data=body)
    assert answer["choices"][0]["message"]["content"] == "a\ufffd 🌊"


async def test_huge_integers_pass_through_kafka(stack):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 10**30}}}
    tools = [{"type": "function", "function": {"name": "count", "parameters": schema, "strict": True}}]
    async with session(stack.url) as client:
        assert (await call(client, "POST", CHAT, chat(tools=tools)))[0] == 200
    assert parse_body(b'{"n": [%d, 0.5]}' % (10**30 + 1)) == {"n": [10**30 + 1, 0.5]}


async def test_a_body_over_the_limit_is_refused_before_it_is_sent_or_unpacked(stack):
    host, port = stack.url.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, port)
    writer.write(b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: 40000000\r\n\r\n" % CHAT.encode())
    assert b" 413 " in await reader.readline()
    writer.close()
    async with session(stack.url) as client:
        packed = io.BytesIO(gzip.compress(b" " * 40_000_000, 1))
        assert (await call(client, "POST", CHAT, data=packed, headers={"Content-Encoding": "gzip"}))[0] == 413


async def test_a_million_token_prompt_fits(new_stack, script_model):
    new_stack.add_script_engine(script_model, "--max-model-len", "1100000")
    new_stack.add_pipeline()
    new_stack.add_gateway()
    async with session(new_stack.wait_ready().url) as client:
        _, answer = await call(
            client, "POST", CHAT, data=io.BytesIO(json.dumps(chat(" river" * 1_000_000)).encode())
        )
    assert answer["choices"][0]["message"]["content"] == "Fine."
    assert 1_000_000 < new_stack.metrics_record(answer["id"])["prompt_tokens"] < 1_000_100


async def test_an_http_1_0_client_gets_a_plain_stream(stack):
    reader, writer = await asyncio.open_connection(*stack.url.removeprefix("http://").split(":"))
    body = json.dumps(chat(stream=True)).encode()
    writer.write(b"POST %s HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (CHAT.encode(), len(body), body))
    sse = (await reader.read()).split(b"\r\n\r\n", 1)[1]
    writer.close()
    assert sse.startswith(b"data: {") and sse.endswith(b"data: [DONE]\n\n") and content(sse) == "Fine."
