"""Two versions under one name, with spans. The tests that kill engines come last."""

import json
import secrets
import signal
from functools import partial

import openai
import pytest

from tests.harness import Stack, run, wait_for
from tests.harness.ports import free_port
from tests.integration.fleet.collector import Collector
from tests.system.faults.audit import gauge
from tests.system.stack.support import client

PARENT = "00f067aa0ba902b7"
SECRET = "Rumpelstiltskin"
PHASES = ("queue", "prefill", "decode")


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def rollout(broker, script_model, collector, tmp_path_factory):
    flags = ("--engine-wait", 1, "--drain-timeout", 0)
    with Stack(broker, tmp_path_factory.mktemp("rollout"), *flags, env=collector.env) as stack:
        for version in ("old", "old", "new"):
            own = ("--served-model-name", version, "--script-cache-tokens", 100_000)
            stack.add_script_engine(script_model, "--model-version", version, *own)
        stack.add_pipeline()
        gateway = stack.add_gateway()
        stack.wait_ready()
        wait_for(lambda: gauge(gateway, "tailrace_live_members") == 5, "all to be heard")
        with client(stack.url) as stack.sdk:
            yield stack


def ask(sdk, trace_id=None, *, model="m", flags="01", options=None, **fields):
    return sdk.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": f"My name is {SECRET}."}],
        user=SECRET,
        extra_headers={"traceparent": f"00-{trace_id}-{PARENT}-{flags}"} if trace_id else {},
        extra_body={"engine_options": {"text": f"Hello, {SECRET}."} if options is None else options},
        **fields,
    )


def test_metrics_tell_the_versions_apart(rollout):
    ids = [ask(rollout.sdk, model=name).id for name in ("old", "old", "new") * 2]
    with pytest.raises(openai.BadRequestError):
        ask(rollout.sdk, model="new", options={"step_ms": -1})
    assert sorted(rollout.metrics_record(one)["model_version"] for one in ids) == ["new"] * 2 + ["old"] * 4
    rollout.metrics_record(status="failed")
    report = run("metrics", *rollout.kafka_flags, "--by", "version", "--format", "jsonl")
    rows = [json.loads(line) for line in report.stdout.splitlines()]
    assert [(row["version"], row["requests"], row["failed"]) for row in rows] == [
        ("new", 3, 1),
        ("old", 4, 0),
    ]


def test_conversations_that_share_a_prefix_are_split_between_versions_and_stay_with_theirs(rollout):
    system = {"role": "system", "content": "Mind the weir and the sluice. " * 250}

    def version_for(*messages):
        answer = rollout.sdk.chat.completions.create(model="m", messages=[system, *messages], max_tokens=1)
        return answer.system_fingerprint

    openings = [{"role": "user", "content": f"Question {number}"} for number in range(60)]
    versions = [version_for(opening) for opening in openings]
    assert 10 <= versions.count("new") <= 30 and versions.count("old") == 60 - versions.count("new")
    later = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    assert [version_for(opening, *later) for opening in openings[:20]] == versions[:20]


def test_a_chain_of_responses_stays_with_its_version(rollout):
    for number in range(8):
        create = partial(rollout.sdk.responses.with_raw_response.create, model="m", max_output_tokens=16)
        first = create(input=f"Question {number}", instructions="Be brief.")
        second = create(input="Why?", previous_response_id=first.parse().id)
        assert first.headers["Tailrace-Model-Version"] == second.headers["Tailrace-Model-Version"]


def test_every_chunk_and_completion_names_its_version(rollout):
    chunks = ask(rollout.sdk, model="new", stream=True, stream_options={"include_usage": True})
    assert {chunk.system_fingerprint for chunk in chunks} == {"new"}
    assert rollout.sdk.completions.create(model="old", prompt="a", max_tokens=2).system_fingerprint == "old"


def test_a_request_gives_spans_in_its_callers_trace(rollout, collector):
    answer = ask(rollout.sdk, trace_id := secrets.token_hex(16), model="new", max_tokens=50)
    spans = collector.trace(trace_id, "chat new", *PHASES)
    whole, (queue, prefill, decode) = spans["chat new"], (spans[name] for name in PHASES)
    assert (whole.parent, whole.service, decode.service) == (PARENT, "tailrace-gateway", "tailrace-pipeline")
    assert {queue.parent, prefill.parent, decode.parent} == {whole.id} and len(spans) == 4
    assert (
        whole.start <= queue.start <= queue.end == prefill.start <= prefill.end == decode.start <= whole.end
    )
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "new",
        "gen_ai.request.max_tokens": 50,
        "gen_ai.response.id": answer.id,
        "gen_ai.usage.input_tokens": answer.usage.prompt_tokens,
        "gen_ai.usage.output_tokens": answer.usage.completion_tokens,
    }
    assert expected.items() <= whole.attributes.items()
    assert decode.attributes["tailrace.model_version"] == "new"
    assert not any(span.failed for span in spans.values())


def test_errors_are_marked_and_no_span_holds_text(rollout, collector):
    unsampled, unknown, broken = (secrets.token_hex(16) for _ in range(3))
    ask(rollout.sdk, unsampled, flags="00")
    with pytest.raises(openai.NotFoundError):
        ask(rollout.sdk, unknown, model=SECRET)
    with pytest.raises(openai.InternalServerError):
        ask(rollout.sdk, broken, options={"text": f"{SECRET} " * 9, "fail_after": 5})
    (refused,) = collector.trace(unknown, "POST /v1/chat/completions").values()
    assert (refused.failed, refused.attributes["error.type"]) == (True, "404")
    spans = collector.trace(broken, "chat m", "decode")
    assert spans["chat m"].failed and spans["decode"].attributes["error.type"] == "engine_error"
    assert not any(span.trace_id == unsampled for span in collector.spans)
    assert not any(SECRET.encode() in body for body in collector.bodies)


def test_a_collector_that_is_down_harms_nothing(rollout):
    gateway = rollout.add_gateway(env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    with client(gateway.wait_ready().url) as sdk:
        assert {ask(sdk).choices[0].message.content for _ in range(20)} == {f"Hello, {SECRET}."}
    assert gateway.terminate() == 0


def test_an_unknown_protocol_is_named():
    ended = run("pipeline", env={"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "smoke"})
    assert ended.returncode == 2 and "OTEL_EXPORTER_OTLP_PROTOCOL is 'smoke'" in ended.stderr


def test_a_stream_moves_within_its_version_and_to_no_other(rollout, collector):
    old = rollout.engines[:2]
    running = lambda: [one for one in old if not one.stopped and gauge(one, "tailrace_engine_choices")]  # noqa: E731
    trace_id = secrets.token_hex(16)
    while True:
        fields = {"max_tokens": 5000, "stream": True, "prompt_cache_key": trace_id}
        stream = ask(rollout.sdk, trace_id, options={"step_ms": 50}, **fields)
        first = next(stream)
        if running():
            break
        stream.close()
        trace_id = secrets.token_hex(16)

    running()[0].signal(signal.SIGTERM)
    wait_for(running, "the stream to move")[0].signal(signal.SIGTERM)
    with pytest.raises(openai.APIError, match="no other of the version 'old'"):
        list(stream)
    record = rollout.metrics_record(first.id)
    assert (record["error_code"], record["attempts"], record["model_version"]) == ("no_engine", 2, "old")
    spans = collector.trace(trace_id, "chat m", "move")
    assert spans["move"].parent == spans["chat m"].id and spans["move"].start < spans["move"].end
    assert spans["move"].attributes["tailrace.engine"] == record["engine"]
