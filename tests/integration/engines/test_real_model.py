"""A real model through the whole stack, with the official SDK checking every answer."""

import json
import random
import signal

import jsonschema
import openai
import psutil
import pytest
from mcp.server.mcpserver import MCPServer

from tailrace_agents.model_files.versions import model_version
from tailrace_runtime.service.settings import EngineSettings
from tests.harness import Stack, get, wait_for
from tests.harness.mcp_server import McpServer
from tests.harness.models import SMALL_MODEL
from tests.harness.programs import needs
from tests.harness.waiting import TIMEOUT, wait_gone
from tests.integration.engines import cpu_vllm
from tests.system.faults.audit import gauge

pytestmark = pytest.mark.timeout(cpu_vllm.START_SECONDS)
needs("torch", "transformers")

SLOTS = 4
# Of 128 tokens each.
CACHE_BLOCKS = 10
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"name": "get_weather", "description": "The weather in a city.", "parameters": WEATHER, "strict": True}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def user(text):
    return [{"role": "user", "content": text}]


class WeatherServer(McpServer):
    def _tools(self):
        server = MCPServer("weather", log_level="CRITICAL")

        @server.tool(description=TOOL["description"], structured_output=False)
        def get_weather(city: str) -> str:
            self.calls[city] += 1
            return "Sunny, 23 degrees."

        return server


@pytest.fixture(scope="module")
def mcp():
    with WeatherServer() as server:
        yield server


@pytest.fixture(scope="module")
def served(broker, mcp, tmp_path_factory):
    with Stack(broker, tmp_path_factory.mktemp("real-model")) as stack:
        (stack.folder / "servers.toml").write_text(f'[weather]\nurl = "{mcp.url}"')
        stack.add_pipeline()
        stack.add_gateway("--mcp-servers-file", stack.folder / "servers.toml")
        stack.add_dispatcher()
        stack.by_name = {}
        stack.client = openai.OpenAI(
            base_url=f"{stack.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
        )
        yield stack


def start(stack, name):
    """Each engine has a name of its own, and both answer to `either`."""
    if name not in stack.by_name:
        flags = ["--engine", name, "--served-model-name", name, "either", "--max-model-len", 1024]
        flags += ["--model", SMALL_MODEL, "--dtype", cpu_vllm.DTYPE, "--max-num-seqs", SLOTS]
        if name == "vllm":
            needs("vllm")
            flags += ["--num-gpu-blocks-override", CACHE_BLOCKS]
            stack.by_name[name] = stack.add_engine(*flags, *cpu_vllm.FLAGS, env=cpu_vllm.ENVIRONMENT)
        else:
            stack.by_name[name] = stack.add_engine(*flags)
        stack.wait_ready(cpu_vllm.START_SECONDS)
        wait_for(lambda: name in [model.id for model in stack.client.models.list()], "the model to be listed")
    return name


@pytest.fixture(params=["transformers", "vllm"])
def model(request, served):
    return start(served, request.param)


def test_greedy_output_equals_generate(served):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    messages = user("Name three rivers.\n    1.  Rhine")
    request = {
        "model": start(served, "transformers"),
        "messages": messages,
        "max_tokens": 16,
        "temperature": 0,
    }
    answer = served.client.chat.completions.create(**request)

    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=cpu_vllm.DTYPE).generate(
        **prompt, max_new_tokens=16, do_sample=False
    )
    expected = output[0, prompt["input_ids"].shape[1] :]
    assert answer.choices[0].message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        prompt["input_ids"].shape[1],
        len(expected),
    )


def test_chat_streamed_and_whole(served, model):
    request = {
        "model": model,
        "messages": user("What is the capital of France?"),
        "temperature": 0,
        "max_tokens": 20,
    }
    whole = served.client.chat.completions.create(**request, logprobs=True, top_logprobs=2).choices[0]
    assert "Paris" in whole.message.content
    assert whole.finish_reason == "stop"
    assert "".join(entry.token for entry in whole.logprobs.content).startswith(whole.message.content)
    assert {len(entry.top_logprobs) for entry in whole.logprobs.content} == {2}

    *chunks, last = served.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.message.content
    assert served.metrics_record(last.id)["completion_tokens"] == last.usage.completion_tokens


def test_the_version_covers_the_data_type(served):
    answer = served.client.completions.create(model=start(served, "transformers"), prompt="Hi", max_tokens=1)
    settings = EngineSettings(model=SMALL_MODEL, engine="transformers")
    assert answer.system_fingerprint == model_version(settings, {"dtype": cpu_vllm.DTYPE})


def test_completions_with_several_choices_and_a_stop_string(served, model):
    answer = served.client.completions.create(model=model, prompt="1, 2, 3,", n=2, stop="5", temperature=0)
    assert [(choice.text, choice.finish_reason) for choice in answer.choices] == [(" 4, ", "stop")] * 2


def test_a_tool_round_trip(served, model):
    messages = user("What is the weather in Paris?")
    request = {"model": model, "tools": [{"type": "function", "function": TOOL}], "temperature": 0}
    first = served.client.chat.completions.create(
        **request, messages=messages, tool_choice="required", max_tokens=80
    )
    (call,) = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})

    messages += [
        first.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 23 degrees."},
    ]
    second = served.client.chat.completions.create(**request, messages=messages, max_tokens=30)
    assert "sunny" in second.choices[0].message.content.lower()


def test_the_model_calls_an_mcp_tool_and_reads_its_result(served, mcp):
    response = served.client.responses.create(
        model=start(served, "transformers"),
        input="What is the weather in Paris?",
        tools=[{"type": "mcp", "server_label": "weather", "require_approval": "never"}],
        tool_choice="required",
        temperature=0,
        max_output_tokens=80,
    )
    assert [item.type for item in response.output] == ["mcp_list_tools", "mcp_call", "message"]
    assert mcp.calls == {"Paris": 1}
    assert "23 degrees" in response.output_text


def test_a_json_schema_answer_validates_and_a_bad_schema_is_a_400(served, model):
    def ask(schema, **options):
        wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema, "strict": True}}
        return served.client.chat.completions.create(
            model=model,
            messages=user("Ada is 36. Give her name and age as JSON."),
            response_format=wanted,
            **options,
        )

    jsonschema.validate(
        json.loads(ask(PERSON, temperature=0, max_tokens=60).choices[0].message.content), PERSON
    )
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as refused:
        ask({"type": "array", "uniqueItems": True}, stream=True)
    assert refused.value.param == "response_format"


def test_a_paused_stream_says_what_an_undisturbed_one_does(served, model):
    request = {"model": model, "input": "Describe a mill.", "temperature": 0, "max_output_tokens": 24}
    # It is paused inside a constrained answer, which is too long to end before the limit.
    schema = {"type": "array", "items": PERSON, "minItems": 5}
    request["text"] = {"format": {"type": "json_schema", "name": "millers", "schema": schema}}
    undisturbed = served.client.responses.create(**request).output_text
    metrics = f"{served.by_name[model].url}/metrics"
    with served.client.responses.create(**request, background=True, stream=True) as events:
        next(event for event in events if event.type == "response.output_text.delta")
        with served.client.chat.completions.create(
            model=model, messages=user("Count."), n=SLOTS, stream=True, extra_body={"min_tokens": 500}
        ):
            wait_for(lambda: "tailrace_engine_held_choices 1.0" in get(metrics)[1], "the pause")
        *_, last = events
    assert last.response.output_text == undisturbed
    assert served.metrics_record(last.response.id)["attempts"] == 1


def test_the_gateway_knows_what_vllm_has_cached(served):
    """Also after vLLM has had to drop some of it."""
    model, rng = start(served, "vllm"), random.Random(1)
    story, other = (rng.choices(range(100, 40_000), k=400) for _ in range(2))
    counter = "tailrace_gateway_expected_cached_tokens_total"

    def believed_and_reported(prompt, **extra):
        before = gauge(served.gateways[0], counter)
        answer = served.client.completions.create(model=model, prompt=prompt, max_tokens=2, extra_body=extra)
        return gauge(served.gateways[0], counter) - before, served.metrics_record(answer.id)["cached_tokens"]

    assert believed_and_reported(story) == (0, 0)
    assert believed_and_reported(story) == (384, 384)
    assert believed_and_reported(story[:200] + other[:20]) == (128, 128)
    assert believed_and_reported(story[:140], cache_salt="pepper") == (0, 0)
    assert believed_and_reported(story[:140], cache_salt="pepper") == (128, 128)
    assert believed_and_reported(story[:140], cache_salt="thyme") == (0, 0)
    for _ in range(CACHE_BLOCKS // 3):
        believed_and_reported(rng.choices(range(100, 40_000), k=400))
    believed, reported = believed_and_reported(story)
    assert believed == reported < 384


def test_a_team_is_served_from_its_own_cache_and_never_from_anothers(served):
    model, prompt = start(served, "vllm"), random.Random(2).choices(range(100, 40_000), k=140)
    gateway = served.add_gateway("--api-key", "red=sk-red", "blue=sk-blue")
    gateway.wait_ready()
    counter = "tailrace_gateway_expected_cached_tokens_total"

    def believed_and_reported(key, **extra):
        client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0)
        wait_for(lambda: model in [listed.id for listed in client.models.list()], "the model to be listed")
        before = gauge(gateway, counter)
        usage = client.completions.create(model=model, prompt=prompt, max_tokens=2, extra_body=extra).usage
        return gauge(gateway, counter) - before, usage.prompt_tokens_details.cached_tokens

    assert believed_and_reported("sk-red") == (0, 0)
    assert believed_and_reported("sk-red") == (128, 128)
    assert believed_and_reported("sk-blue") == (0, 0)
    # A client's own salt is no way into another team's cache, and may hold any character.
    assert believed_and_reported("sk-red", cache_salt="a/b") == (0, 0)
    assert believed_and_reported("sk-blue", cache_salt="a/b") == (0, 0)
    assert believed_and_reported("sk-blue", cache_salt="a/b") == (128, 128)
    gateway.kill()


def test_a_stream_goes_on_after_its_engine_is_killed(served):
    """On the other kind of engine, whichever had it first. Last, since it ends them."""
    engines = [served.by_name[start(served, name)] for name in ("transformers", "vllm")]
    # The shell is the harness's own watcher, which stays until the stack is closed.
    children = [child for child in psutil.Process(engines[1].pid).children() if child.name() != "sh"]
    request = {"prompt": "1, 2, 3, 4, 5,", "max_tokens": 60, "temperature": 0}
    # The SDK's own type forbids the null `finish_reason` that every streamed completion has.
    lenient = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0)
    stream = lenient.completions.create(model="either", stream=True, **request)
    chunks = [next(stream) for _ in range(3)]
    (first,) = [
        engine for engine in engines if "tailrace_engine_choices 1" in get(f"{engine.url}/metrics")[1]
    ]
    first.signal(signal.SIGKILL)
    chunks += stream

    text = "".join(chunk.choices[0].text for chunk in chunks)
    assert "".join(f" {number}," for number in range(6, 40)).startswith(text)
    record = served.metrics_record(chunks[0].id)
    assert (record["status"], record["attempts"], record["completion_tokens"]) == ("completed", 2, 60)

    engines[1].signal(signal.SIGKILL)
    assert children
    wait_gone(children, TIMEOUT)  # vLLM's engine core follows its parent.
