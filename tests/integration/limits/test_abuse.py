"""Each abuse gets its answer, and meanwhile another key is served. `benchmarks.abuse` has the times."""

import asyncio
import json
import random

import psutil
import pytest

from tailrace_runtime.kafka.topics import Topic
from tests.harness import Stack, get, wait_for
from tests.harness.calls import CHAT, call, chat, content, endless, session
from tests.integration.limits import abuses
from tests.integration.limits.abuses import Abuser, tally
from tests.system.faults.audit import gauge


@pytest.fixture(scope="module")
def crowded(broker, script_model, tmp_path_factory):
    with Stack(broker, tmp_path_factory.mktemp("abuse")) as stack:
        abuses.add_services(stack, script_model)
        yield stack.wait_ready()


@pytest.fixture
async def abuser(crowded):
    async with Abuser(crowded.gateways[0]) as abuser:
        yield abuser
    await asyncio.sleep(0.1)
    wait_for(lambda: not gauge(crowded.gateways[0], "tailrace_gateway_streams"))
    wait_for(lambda: not gauge(crowded.engines[0], "tailrace_engine_choices"))


async def assert_others_are_served(stack, streams=64):
    async def stream(client):
        async with client.post(CHAT, json=chat(text="One two three.", step_ms=100, stream=True)) as response:
            return response.status, content(await response.read())

    async with session(stack.url, "sk-polite") as client:
        outcomes = await asyncio.gather(*(stream(client) for _ in range(streams)))
    assert set(outcomes) == {(200, "One two three.")}


@pytest.mark.parametrize(
    ("abuse", "status", "param", "cause"),
    [
        (abuses.slow_regex, 400, "guided_regex", "too complex"),
        (abuses.slow_pattern_in_a_schema, 400, "guided_json", "too complex"),
        (abuses.huge_regex, 400, "guided_regex", "too complex"),
        (abuses.millions_of_lists, 413, None, "more than 524288 JSON"),
        (abuses.millions_of_lists_in_arguments, 400, "messages", "more than 524288 JSON"),
        (abuses.huge_logit_bias, 400, "logit_bias", "at most 1024 entries"),
        (abuses.most_messages, 400, "messages", "context length"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_a_costly_request_is_refused_with_its_cause(crowded, abuser, abuse, status, param, cause):
    statuses, _ = await asyncio.gather(abuse(abuser), assert_others_are_served(crowded))
    error = abuser.answer["error"]
    assert (statuses, error["param"]) == ([status], param) and cause in error["message"]


async def test_ordinary_patterns_are_checked_after_a_checker_was_killed(abuser):
    await abuses.slow_regex(abuser)
    assert await abuser.post("polite", chat(guided_regex=r"\p{L}+(?:, \d{4})?")) == [200]
    assert await abuser.post("polite", chat(guided_regex="(a")) == [400]
    assert "not a valid regular expression" in abuser.answer["error"]["message"]


async def test_a_wide_answer_comes_whole(abuser):
    assert await abuses.wide_answer(abuser, max_tokens=200, step_ms=0) == [200]
    choices = abuser.answer["choices"]
    assert [choice["index"] for choice in choices] == list(range(128))
    for choice in choices:
        assert (
            "".join(entry["token"] for entry in choice["logprobs"]["content"]) == choice["message"]["content"]
        )
    assert abuser.answer["usage"]["completion_tokens"] == 128 * 200


async def test_a_wide_answer_cannot_be_made_resumable(crowded):
    async with session(crowded.url, "sk-unlimited") as client:
        status, answer = await call(client, "POST", CHAT, abuses.wide(), headers=abuses.RESUMABLE)
    assert (status, answer["error"]["param"]) == (400, "max_tokens")


async def test_readers_who_read_nothing_do_not_keep_others_from_the_same_stream(crowded, abuser):
    assert tally(await abuses.readers_of_a_finished_stream(abuser, tokens=10_000)) == {200: 30}
    await assert_others_are_served(crowded)
    stream_id = crowded.metrics_record(completion_tokens=10_000)["request_id"]
    async with (await abuser.client("unlimited")).get(f"/v1/streams/{stream_id}") as response:
        assert (await response.read()).count(b'"top_logprobs"') == 10_000


@pytest.mark.parametrize(
    ("abuse", "statuses"),
    [
        (abuses.two_wide_requests, {200: 1, 429: 1}),
        (abuses.unfinished_uploads, {None: 36, 429: 224}),
        (abuses.nearly_finished_uploads, {None: 6, 429: 14}),
        (abuses.readers_of_a_running_stream, {200: 35, 429: 225}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_a_limited_key_cannot_take_the_shared_slots(crowded, abuser, abuse, statuses):
    assert tally(await abuse(abuser)) == statuses
    await assert_others_are_served(crowded)


async def test_a_key_without_limits_leaves_an_eighth_of_the_slots(crowded, abuser):
    assert tally(await abuses.readers_of_a_running_stream(abuser, "unlimited")) == {200: 223, 429: 37}
    await assert_others_are_served(crowded, streams=32)


async def test_no_key_gets_all_of_the_engines_for_one_request(crowded, abuser):
    """That the engines are in use is no reason to ask for a retry."""
    body = {"model": "m", "prompt": ["a", "b"], "n": 128, "max_tokens": 1}
    async with session(crowded.url, "sk-polite") as client, client.post(CHAT, json=endless()):
        assert await abuser.post("unlimited", body, "/v1/completions") == [400]
    assert "for all API keys" in abuser.answer["error"]["message"]


@pytest.mark.parametrize("abuse", [abuses.ballast_in_engine_options, abuses.ballast_in_a_hidden_tool])
async def test_ballast_that_a_key_cannot_pay_for_never_reaches_kafka(crowded, abuser, abuse):
    assert await abuse(abuser) == [413]
    assert "1000 tokens per minute" in abuser.answer["error"]["message"]
    assert not any(b"x" * 1000 in one.value for one in crowded.records(Topic.REQUESTS))
    assert not any(b"x" * 1000 in start for (start,) in crowded.sql("SELECT start FROM streams"))


async def test_less_ballast_is_charged_and_the_refusal_is_logged_and_counted(crowded, abuser):
    body = chat() | {"engine_options": {"text": "Fine.", "ballast": "y" * 70_000}}
    assert [await abuser.post("thrifty", body) for _ in range(3)] == [[200], [200], [429]]
    gateway = crowded.gateways[0]
    counted = 'tailrace_refusals_total{code="rate_limit_exceeded",status="429"}'
    assert counted in get(f"{gateway.url}/metrics")[1]
    line = [line for line in gateway.log.splitlines() if "Request refused" in line][-1]
    fields = json.loads(line[line.index("{") :])
    assert (fields["key_name"], fields["route"]) == ("thrifty", CHAT) and "per minute" in fields["reason"]


async def test_a_huge_body_is_refused_under_a_memory_cap(new_stack, script_model):
    gateway = abuses.add_services(new_stack, script_model)
    new_stack.wait_ready()
    await assert_others_are_served(new_stack, streams=1)
    process = psutil.Process(gateway.pid)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + (150 << 20),) * 2)
    async with Abuser(gateway) as abuser:
        assert await abuses.millions_of_lists(abuser) == [413]
    await assert_others_are_served(new_stack, streams=1)


async def test_an_answer_that_outgrows_the_gateways_memory_ends_alone(new_stack, script_model):
    new_stack.add_script_engine(script_model)
    new_stack.add_pipeline()
    new_stack.add_gateway("--max-held-bytes", 1 << 20)
    async with session(new_stack.wait_ready().url) as client, client.post(CHAT, json=endless()) as other:
        # Random tokens compress badly, so that few of them fill the memory.
        said = {"token_ids": random.Random(0).choices(range(100, 49_000), k=3000), "step_ms": 10}
        status, answer = await call(client, "POST", CHAT, abuses.wide(3000, engine_options=said))
        assert status == 429 and "in memory" in answer["error"]["message"]
        assert new_stack.metrics_record(choices=128)["status"] == "failed"
        assert other.status == 200 and b"error" not in await other.content.readany()
        # All that it held is free again.
        assert (await call(client, "POST", CHAT, chat(ignored="x" * 900_000)))[0] == 200
