"""`tailrace metrics` and the example consumer, on real traffic and on records made for the purpose."""

import csv
import io
import json
import math
import sys
import time
from datetime import UTC, datetime

import pyarrow.parquet
import pytest
from aiokafka import AIOKafkaProducer

from tailrace.analytics.times import parse_time
from tailrace.local.children import TAILRACE
from tailrace_schemas.records.metrics import RequestMetrics
from tests.harness import Process, Stack, run
from tests.harness.waiting import block_on
from tests.integration.replay.traffic import ABANDONED, CANCELLED, KEYS, ROOT, TOTAL

NOON_MS = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp() * 1000
USERS = ["=1+1", "+1", "-1", "@SUM(A1)", " \t=1", "a;=1", 'two\nlines, "quoted"', "\x1b[2Jплавно", None]


def metrics(number, **fields):
    record = dict.fromkeys(RequestMetrics.model_fields) | {"v": 1, "request_id": f"r{number}", "api": "chat"}
    record |= dict.fromkeys(["cached_tokens", "reasoning_tokens", "tool_calls", "malformed_tool_calls"], 0)
    record |= {
        "model": "ab"[number % 2],
        "status": "completed",
        "choices": 1,
        "attempts": 1,
        "replayed": False,
        "service_tier": "default",
        "guard_hits": {},
    }
    record |= {"prompt_tokens": 10, "completion_tokens": number, "user": USERS[number % len(USERS)]}
    record |= {"started_at_ms": NOON_MS + number * 60_000, "duration_ms": number + 0.5, "jailed_ms": 0.0}
    return record | {"ttft_ms": None if number % 2 else float(number)} | fields


def produce(stack, values):
    async def write():
        async with AIOKafkaProducer(bootstrap_servers=stack.kafka) as producer:
            for place, value in enumerate(values):
                data = value if isinstance(value, bytes) else json.dumps(value).encode()
                await producer.send(stack.topic("metrics"), data, partition=place % 2)

    block_on(write())


@pytest.fixture(scope="module")
def log(broker, tmp_path_factory):
    """Requests 0 to 199, a minute apart, with repeats, a replayed one and three unreadable records."""
    stack = Stack(broker, tmp_path_factory.mktemp("log"))
    assert run("topics", "--create", "--lanes", "2", *stack.kafka_flags).returncode == 0
    odd = [b"rubbish", metrics(201, v=2), metrics(202, prompt_tokens=1 << 63), metrics(200, replayed=True)]
    produce(stack, [*odd, *map(metrics, reversed(range(200))), *map(metrics, range(50))])
    return stack


def rows(cli, stack, *flags):
    result = cli("metrics", "--format", "jsonl", *flags, *stack.kafka_flags)
    assert result.code == 0, result.err
    return [json.loads(line) for line in result.lines]


def test_totals_equal_the_usage_that_clients_were_told(traffic, cli):
    stack, told = traffic.stack, traffic.told.values()
    summary = rows(cli, stack, "--by", "key", "--outcome", "completed")
    assert [row["key"] for row in summary] == list(KEYS)
    for row in summary:
        ended_well = (t for t in told if t.kind not in ("abandoned", "cancelled", "failing"))
        usages = [one.usage for one in ended_well if one.key == row["key"]]
        totals = (row["requests"], row["prompt_tokens"], row["completion_tokens"])
        assert totals == (len(usages), *map(sum, zip(*usages, strict=True)))
    (total,) = rows(cli, stack, "--by", "total")
    assert (total["requests"], total["cancelled"], total["failed"]) == (TOTAL, CANCELLED + ABANDONED, 10)
    assert total["migrated"] > 0


def test_a_summary_counts_each_request_once_with_exact_percentiles(log, cli):
    even, odd = rows(cli, log, "--by", "model")
    assert (even["requests"], even["prompt_tokens"]) == (100, 1000)
    assert (even["completion_tokens"], odd["completion_tokens"]) == (9900, 10000)
    assert [even[f"ttft_p{percent}_ms"] for percent in (50, 90, 99)] == [98, 178, 196]
    assert odd["ttft_p50_ms"] is None and odd["duration_p50_ms"] == 99.5
    for row in rows(cli, log, "--by", "user", "hour"):
        hour = int(row["hour"][11:13]) - 12
        own = [n + 0.5 for n in range(200) if n // 60 == hour and USERS[n % len(USERS)] == row["user"]]
        assert (row["requests"], row["duration_p50_ms"]) == (len(own), own[math.ceil(len(own) / 2) - 1])
    assert rows(cli, log, "--by", "total", "--replayed", "include")[0]["requests"] == 201
    assert rows(cli, log, "--by", "total", "--model", "none")[0]["requests"] == 0


def test_records_of_the_first_release_count_as_the_default_tier(cli, new_stack):
    new_stack.create_topic("metrics", 2)
    first_release = metrics(0)
    for later in ("service_tier", "batch_id", "custom_id"):
        del first_release[later]
    produce(new_stack, [first_release, metrics(1, service_tier="batch", batch_id="b")])
    found = [
        (row["tier"], row["batch"], row["requests"]) for row in rows(cli, new_stack, "--by", "tier", "batch")
    ]
    assert found == [("batch", "b", 1), ("default", None, 1)]


def test_the_table_says_what_it_left_out_and_cannot_steer_a_terminal(log, cli):
    table = cli("metrics", "--by", "user", *log.kafka_flags)
    assert table.lines[-1].split()[:2] == ["(all)", "200"] and len(table.lines) == len(USERS) + 2
    assert "\x1b" not in table.out
    assert "replayed ones are left out; 3 unreadable records skipped" in table.err
    assert "100 requests --model a" in cli("metrics", *log.kafka_flags, TAILRACE_MODEL="a").err


def test_a_range_is_of_start_times_and_leaves_its_end_out(log, cli):
    chosen = rows(cli, log, "--since", "2026-03-01T13:10+01:00", "--until", "2026-03-01 12:13Z")
    assert chosen == [metrics(10), metrics(11), metrics(12)]


@pytest.mark.parametrize(("text", "seconds"), [("15m", 900), ("1h 30m", 5400), ("1.5d", 129_600), ("now", 0)])
def test_a_duration_counts_back_from_now(text, seconds):
    before, parsed, after = time.time(), parse_time(text) / 1000 + seconds, time.time()
    assert before - 0.01 <= parsed <= after + 0.01


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--since", "15"], "--since (TAILRACE_SINCE): '15' is neither"),
        (["--since", "1h", "--until", "2h"], "earlier than --until"),
        (["-o", "usage.xlsx"], "give --format"),
        (["-o", "/no/such/folder/usage.csv"], "Cannot write"),
        (["--follow", "--by", "key"], "takes no --by"),
        (["--prefix", "other"], "check --prefix"),
    ],
)
def test_bad_options_are_named(log, cli, flags, cause):
    result = cli("metrics", *log.kafka_flags, *flags)
    assert result.code == 2 and cause in result.err


def test_exports_hold_the_same_records(log, cli, tmp_path):
    for suffix in ("jsonl", "csv", "parquet"):
        assert cli("metrics", "-o", tmp_path / f"usage.{suffix}", *log.kafka_flags).code == 0
    expected = [*map(metrics, range(200)), metrics(200, replayed=True)]
    assert list(map(json.loads, (tmp_path / "usage.jsonl").read_bytes().splitlines())) == expected
    flat = [record | {"guard_hits": "{}"} for record in expected]
    assert pyarrow.parquet.read_table(tmp_path / "usage.parquet").to_pylist() == flat
    table = list(csv.DictReader(io.StringIO((tmp_path / "usage.csv").read_bytes().decode(), newline="")))
    assert [int(row["completion_tokens"]) for row in table] == list(range(201))
    safe = ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "' \t'=1", "a;'=1", *USERS[6:8], ""]
    assert [row["user"] for row in table[: len(USERS)]] == safe
    assert cli("metrics", "--by", "day", "-o", tmp_path / "days.parquet", *log.kafka_flags).code == 0
    assert pyarrow.parquet.read_table(tmp_path / "days.parquet").to_pylist() == rows(cli, log, "--by", "day")


def test_without_pyarrow_the_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "tailrace[parquet]" in cli("metrics", "-o", "usage.parquet").err


def test_following_prints_each_new_request_once(new_stack, cli, tmp_path):
    assert cli("topics", "--create", "--lanes", "2", *new_stack.kafka_flags).code == 0
    produce(new_stack, [metrics(0)])
    with Process(
        [*TAILRACE, "metrics", "--follow", *new_stack.kafka_flags], tmp_path / "follow.log"
    ) as follower:
        follower.wait_until(lambda: "Following" in follower.log)
        produce(new_stack, [metrics(1), metrics(1), metrics(2), metrics(3)])
        follower.wait_until(lambda: " r2 " in follower.log and " r3 " in follower.log)
        assert sorted(line.split()[1] for line in follower.log.splitlines()[1:]) == ["r1", "r2", "r3"]


def test_the_example_consumer_bills_each_request_once(new_stack, cli, tmp_path):
    assert cli("topics", "--create", "--lanes", "2", *new_stack.kafka_flags).code == 0
    produce(
        new_stack, [metrics(1), metrics(1), b"rubbish", metrics(2, replayed=True), metrics(3), metrics(4)]
    )
    command = [sys.executable, ROOT / "examples/consumer.py", new_stack.kafka, tmp_path / "usage.db"]
    with Process([*command, "--topic", new_stack.topic("metrics")], tmp_path / "consumer.log") as consumer:
        consumer.wait_until(lambda: "(no key): 3 requests, 30 + 8 tokens" in consumer.log)
