"""Many streams at once, and what they leave in the metrics and logs."""

import asyncio
import json

from prometheus_client.parser import text_string_to_metric_families

from tailrace_schemas.records.metrics import RequestMetrics
from tests.harness import get, wait_for
from tests.harness.calls import CHAT, call, chat, chunks, content, session

TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Cork"}}\n</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


async def streamed(client, body, **options):
    async with client.post(CHAT, json=body, **options) as response:
        return await response.read()


async def test_256_streams_get_their_own_text_and_share_frames(stack):
    texts = [f"Stream {number} says 潮 🌊. " * 5 for number in range(256)]
    async with session(stack.url) as client:
        answers = await asyncio.gather(
            *(streamed(client, chat(text=text, step_ms=20, stream=True)) for text in texts)
        )
    assert [content(answer) for answer in answers] == texts

    ids = {chunks(answer)[0]["id"] for answer in answers}
    steps = [
        entry for frame in stack.values("tokens") for entry in frame["entries"] if entry["type"] == "step"
    ]
    sizes = [size for step in steps if (size := sum(row[0] in ids for row in step["rows"]))]
    assert sum(sizes) / len(sizes) > 20


async def test_metrics_go_to_their_topic_and_count_jailed_tokens(stack):
    body = chat(
        text=CALL, step_ms=2, tools=TOOLS, stream=True, stream_options={"include_usage": True}, user="ada"
    )
    headers = {"traceparent": TRACEPARENT, "X-Request-Id": 'odd "id" %s'}
    async with session(stack.url) as client:
        sse = await streamed(client, body, headers=headers)
        tokens = (await call(client, "POST", "/tokenize", {"model": "m", "prompt": CALL}))[1]["count"]
    usage, request_id = chunks(sse)[-1]["usage"], chunks(sse)[0]["id"]

    record = RequestMetrics(**stack.metrics_record(request_id))
    assert record.completion_tokens == usage["completion_tokens"] == tokens + 1
    assert (record.status, record.finish_reason, record.tool_calls) == ("completed", "tool_calls", 1)
    assert (record.user, record.traceparent, record.x_request_id) == ("ada", *headers.values())
    assert record.jailed_ms > 0
    assert not any(word in sse for word in (b"_ms", b"jail", b"<tool_call>", b"engine"))
    wait_for(lambda: request_id in stack.gateways[0].log)
    line = next(line for line in stack.gateways[0].log.splitlines() if request_id in line)
    assert json.loads(line[line.index("{") :])["traceparent"] == TRACEPARENT


async def test_a_refusal_by_the_engine_is_an_http_error_and_is_counted(stack):
    async with session(stack.url) as client:
        body, headers = chat(step_ms=-1, stream=True), {"X-Request-Id": "refused-by-engine"}
        status, answer = await call(client, "POST", CHAT, body, headers=headers)
    assert (status, answer["error"]["param"]) == (400, "engine_options.step_ms")
    assert stack.metrics_record(x_request_id="refused-by-engine")["status"] == "failed"


async def test_every_service_exposes_prometheus_metrics(stack):
    async with session(stack.url) as client:
        await streamed(client, chat(text="One two three", step_ms=1))
    wanted = {
        stack.gateways[0]: [
            "gateway_start_seconds_count",
            "gateway_request_seconds_count",
            "http_responses_total",
        ],
        stack.engines[0]: ["engine_tokens_total", "engine_steps_total"],
        stack.pipelines[0]: [
            *(f"{span}_seconds_count" for span in ("first_token", "inter_token", "request", "queue", "jail")),
            *("tokens_total", "requests_total"),
        ],
    }

    def samples(service):
        families = text_string_to_metric_families(get(f"{service.url}/metrics")[1])
        return [sample for family in families for sample in family.samples]

    for service, names in wanted.items():
        expected = {f"tailrace_{name}" for name in names}
        wait_for(lambda: expected <= {sample.name for sample in samples(service) if sample.value})  # noqa: B023
        assert "tailrace_lag_records" in {sample.name for sample in samples(service)}
    assert min(float(sample.labels.get("le", 1)) for sample in samples(stack.pipelines[0])) < 0.001
