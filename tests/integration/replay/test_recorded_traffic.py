"""Records a thousand real streams, and plays them again."""

import gzip
import io
import json
import time
from collections import Counter

import pytest
from aiokafka import AIOKafkaProducer

from tailrace_schemas.records.ids import StreamAddress, new_stream_id, stream_address
from tests.harness import run, wait_for
from tests.harness.waiting import block_on
from tests.integration.replay.traffic import ABANDONED, CANCELLED, EXAMPLES, INSTRUCTIONS, PROMPT, TOTAL, USER


def streams(traffic):
    return [json.loads(line) for line in gzip.decompress(traffic.file.read_bytes()).splitlines()]


def first(traffic, api, kind, **fields):
    return next(
        told
        for told in traffic.told.values()
        if (told.api, told.kind) == (api, kind) and all(told.body.get(k) == v for k, v in fields.items())
    )


def test_a_thousand_mixed_streams_replay_without_a_difference(traffic):
    recorded = streams(traffic)
    assert {stream["opened"]["id"] for stream in recorded} == set(traffic.told)
    endings = Counter(stream["events"][-1][2].get("code") for stream in recorded)
    assert endings["cancelled"] == CANCELLED + ABANDONED and endings["engine_error"] == 10
    fenced = [s for s in recorded if any(isinstance(e, dict) and e["type"] == "fenced" for e in s["entries"])]
    assert fenced and all(stream["events"][-1][1] == "done" for stream in fenced)
    for flags in ([], ["--sse"]):
        checked = run("replay", traffic.file, "--check", *flags)
        assert (checked.returncode, checked.stdout) == (0, "")
        assert checked.stderr == "Checked 1,000 streams: none changed.\n"


def test_another_parser_changes_just_the_streams_with_calls(traffic, cli):
    checked = cli("replay", traffic.file, "--check", "--json", "--tool-call-parser", "mistral")
    changed = {answer["id"] for answer in map(json.loads, checked.lines) if answer["changed"]}
    calling = {
        told.id
        for told in traffic.told.values()
        if told.kind in ("call", "malformed", "migrating") and told.api != "completions"
    }
    assert checked.code == 1 and changed == calling


def test_replayed_sse_is_what_each_client_got(traffic, cli, tmp_path):
    """With prompts, since Responses echoes its instructions."""
    read = [told for told in traffic.told.values() if told.sse]
    file = tmp_path / "read.jsonl"
    flags = ["--prompts", "--identities", *traffic.stack.kafka_flags]
    assert cli("record", *(told.id for told in read), "-o", file, *flags).code == 0
    order = [json.loads(line)["opened"]["id"] for line in file.read_bytes().splitlines()]
    replayed = io.BytesIO(cli("replay", file, "--sse").out.encode())
    assert len(order) == len(read) > 700
    for stream_id in order:
        live = traffic.told[stream_id].sse
        assert replayed.read(len(live)) == live, traffic.told[stream_id].body
    assert not replayed.read()


def test_prompts_and_identities_are_saved_only_on_request(traffic, cli):
    everything = gzip.decompress(traffic.file.read_bytes()).decode()
    assert "confidential" not in everything and '"key_name"' not in everything
    ids = [first(traffic, "chat", "plain").id, first(traffic, "responses", "plain").id]
    prompts = cli("record", *ids, "--prompts", *traffic.stack.kafka_flags).out
    assert PROMPT in prompts and INSTRUCTIONS in prompts and "confidential user" not in prompts
    identities = cli("record", *ids, "--identities", *traffic.stack.kafka_flags).out
    assert json.dumps(USER) in identities and PROMPT not in identities and INSTRUCTIONS not in identities


def test_a_prompt_that_is_returned_as_ids_is_saved_only_on_request(stack, http, cli):
    """Only a kept stream has it in the log."""
    body = {"prompt": "Hi", "max_tokens": 2, "return_token_ids": True}
    answer = http.post("/v1/completions", json=body, headers={"Tailrace-Resumable": "true"}).json()
    stack.metrics_record(answer["id"])
    for flags in ([], ["--prompts"]):
        (line,) = cli("record", answer["id"], *flags, *stack.kafka_flags).lines
        assert ("prompts" in json.loads(line)["view"]) == bool(flags)


def test_streams_are_chosen_by_outcome_key_and_limit(traffic, cli):
    def chosen(*flags):
        lines = cli("record", *flags, *traffic.stack.kafka_flags).lines
        return [json.loads(line)["opened"]["id"] for line in lines]

    malformed = chosen("--outcome", "malformed", "--key", "mill", "--model", "m")
    assert set(malformed) == {
        told.id
        for told in traffic.told.values()
        if (told.kind, told.key) == ("malformed", "mill") and told.api != "completions"
    }
    assert chosen("--outcome", "malformed", "--key", "mill", "--limit", "3") == malformed[-3:]


def test_what_is_missing_is_named_and_harms_no_file(traffic, cli, tmp_path):
    known = first(traffic, "chat", "plain").id
    unknown = new_stream_id("chatcmpl-", stream_address(known))
    no_lane = new_stream_id("chatcmpl-", StreamAddress(0, 999, 999))
    (file := tmp_path / "kept.jsonl").write_text("before")
    for flags in ([unknown, no_lane], ["--model", "other"], ["not-an-id"], [], [known, "--since", "1h"]):
        assert cli("record", *flags, "-o", file, *traffic.stack.kafka_flags).code == 2
        assert file.read_text() == "before" and list(tmp_path.iterdir()) == [file]
    partly = cli("record", known, unknown, "-o", file, *traffic.stack.kafka_flags)
    assert partly.code == 1 and f"{unknown} is not in the log" in partly.err
    assert json.loads(file.read_text())["opened"]["id"] == known


def test_repeated_and_unreadable_records_change_nothing(traffic, cli, new_stack):
    """A copy of the log in which every record stands twice, as after crashes, with rubbish between."""
    stack, told = traffic.stack, first(traffic, "messages", "migrating")
    assert cli("topics", "--create", "--lanes", "2", *new_stack.kafka_flags).code == 0
    assert cli("adopt", "database", *new_stack.kafka_flags).code == 0
    copy_log(stack, new_stack, told.id)
    recorded = cli("record", told.id, *new_stack.kafka_flags, "-o", file := new_stack.folder / "twice.jsonl")
    assert recorded.code == 0, recorded.err
    assert cli("replay", file, "--sse").out.encode() == told.sse
    assert "ignored: a repeat" in cli("replay", file, "--explain").out


def copy_log(source, target, stream_id):
    async def write(topic, records):
        async with AIOKafkaProducer(bootstrap_servers=target.kafka) as producer:
            for record in records:
                rubbish = [] if topic == "models" else [b"rubbish " + stream_id.encode(), record.value]
                for value in (record.value, *rubbish):
                    await producer.send(
                        target.topic(topic), value, record.key, record.partition, headers=list(record.headers)
                    )

    for topic in ("models", "tokens", "clean"):
        records = source.records(topic)
        block_on(write(topic, [r for r in records if topic == "models" or stream_id.encode() in r.value]))


def test_a_live_pipeline_gives_the_same_answers_and_bills_nobody(traffic, cli):
    stack = traffic.stack
    billed = cli("metrics", "--by", "key", "--format", "jsonl", *stack.kafka_flags).out
    commands = len(stack.records("requests"))
    live = cli("replay", traffic.file, "--check", "--json", "--speed", "0", *stack.kafka_flags)
    ids = {json.loads(line)["id"] for line in live.lines}
    assert live.code == 0 and len(ids) == TOTAL and ids.isdisjoint(traffic.told)

    def replayed():
        records = [record for record in stack.values("metrics") if record["request_id"] in ids]
        return len(records) == TOTAL and records

    assert all(record["replayed"] and record["engine"] is None for record in wait_for(replayed))
    assert len(stack.records("requests")) == commands
    assert cli("metrics", "--by", "key", "--format", "jsonl", *stack.kafka_flags).out == billed


def test_a_live_replay_keeps_the_pace(traffic, cli):
    """Waits can only be longer on a busy machine, so a lower bound is safe."""
    stack, told = traffic.stack, first(traffic, "chat", "migrating")
    recorded_ms = stack.metrics_record(told.id)["duration_ms"]
    speed = recorded_ms / 500
    live = cli("replay", traffic.file, "--id", told.id, "--json", "--speed", speed, *stack.kafka_flags)
    record = stack.metrics_record(json.loads(live.out)["id"])
    assert record["duration_ms"] >= 495 and record["completion_tokens"] == told.usage[1]
    assert abs(record["started_at_ms"] / 1000 - time.time()) < 300


@pytest.mark.parametrize("create", [True, False])
def test_a_live_replay_says_what_is_missing(new_stack, cli, create):
    if create:
        assert cli("topics", "--create", "--lanes", "1", *new_stack.kafka_flags).code == 0
        assert cli("adopt", "database", *new_stack.kafka_flags).code == 0
    live = cli("replay", EXAMPLES, "--speed", "0", "--pipeline-wait", "0.2", *new_stack.kafka_flags)
    assert live.code == 2 and ("No pipeline answered" if create else "check --prefix") in live.err
