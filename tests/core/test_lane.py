import orjson
import pytest

from tailrace_runtime.codec import encode
from tailrace_schemas.metrics import RequestMetrics
from tests.core.histories import ENGINE, START, entry, opened, restored, run, step


def steps(tokenizer, stream, text, every_ms=10):
    tokens = tokenizer.encode(text).ids
    return [
        step(START + every_ms * (at + 1), [stream["id"], 0, 0, at, [token]])
        for at, token in enumerate(tokens)
    ]


def ended(stream, position, t=START + 1000, reason="length"):
    return entry("ended", stream, t, attempt=0, choice=0, position=position, reason=reason)


def test_the_metrics_record_times_the_stream_and_its_jail(tokenizer, vocabulary):
    stream = opened(user="ada", key_name="team")
    said = steps(tokenizer, stream, "So THE river")
    accepted = entry("accepted", stream, START + 4, attempt=0)
    cached = entry("cached", stream, attempt=0, prompt=0, tokens=3)
    _, seen = run(vocabulary, stream, accepted, cached, *said, ended(stream, 3, START + 31))

    record = seen.record(stream)
    RequestMetrics.model_validate(record, strict=True)
    assert set(record) == set(RequestMetrics.model_fields)
    assert seen.said(stream) == "So THE river"
    times = {
        name: value for name, value in record.items() if name.endswith("_ms") and name != "started_at_ms"
    }
    assert times == {
        "queue_ms": 4,
        "ttft_ms": 10,
        "duration_ms": 31,
        "itl_mean_ms": 10,
        "itl_max_ms": 10,
        "jailed_ms": 10,
    }
    assert (record["cached_tokens"], record["user"], record["key_name"]) == (3, "ada", "team")


def test_a_stop_string_counts_up_to_its_token_and_aborts_the_engine(tokenizer, vocabulary):
    stream = opened()
    tokens = tokenizer.encode("So THE END and more").ids
    _, seen = run(vocabulary, stream, step(START, [stream["id"], 0, 0, 0, tokens]))

    assert seen.said(stream) == "So "
    assert seen.record(stream)["completion_tokens"] == len(tokenizer.encode("So THE END").ids)
    assert [(engine, command["type"]) for engine, command in seen.commands] == [(ENGINE, "abort")]


def test_a_cancel_releases_the_jail_and_freezes_the_counts(tokenizer, vocabulary):
    stream = opened()
    *before, after = steps(tokenizer, stream, "So THE river")
    lane, seen = run(
        vocabulary, stream, *before, entry("cancelled", stream, reason="gateway_lost"), after, stream
    )

    assert seen.said(stream) == "So THE"
    record = seen.record(stream)
    assert (record["status"], record["error_code"], record["completion_tokens"]) == (
        "cancelled",
        "gateway_lost",
        2,
    )
    assert not lane.streams
    assert lane.out.strays == {(ENGINE, stream["id"], 0)}


def test_a_stream_that_was_forgotten_is_not_opened_again(vocabulary):
    old, new = opened(), opened(START + 120_000)
    cancels = [entry("cancelled", stream, stream["t"], reason="client_cancelled") for stream in (old, new)]
    lane, _ = run(vocabulary, old, cancels[0], new, cancels[1])
    assert lane.snapshot(0)["ended"] == [new["id"]]

    lane = restored(vocabulary, encode(lane.snapshot(0)))
    lane.apply(old)
    assert not lane.streams and not lane.out.metrics


@pytest.mark.parametrize("row", [[0, 9, 0, [5]], [0, 0, 0, ["x"]], [0, 0, 0, [-1]], [0, 0, "0", [5]], [0, 0]])
def test_a_damaged_row_fails_its_own_stream_only(vocabulary, row):
    bad, good = opened(), opened()
    rows = step(START, [bad["id"], *row], [], 7, [good["id"], 0, 0, 0, [504], None, "added later"])
    lane, seen = run(vocabulary, bad, good, rows, 5, {"type": "novel"}, ended(good, 1))

    assert seen.record(bad)["error_code"] == "pipeline_error"
    assert seen.said(good) == "The" and seen.last(good)[0] == "done"
    assert len(lane.out.problems) == 5


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"model_hash": "other"}, "model_unavailable"),
        ({"parsing": {"tool_parser": "novel", "tools": [{"name": "a"}]}}, "unknown_parser"),
    ],
)
def test_a_stream_that_cannot_be_parsed_fails_and_is_counted(vocabulary, fields, code):
    stream = opened(**fields)
    _, seen = run(vocabulary, stream)
    assert seen.last(stream)[1]["code"] == seen.record(stream)["error_code"] == code


def test_a_snapshot_that_parses_differently_ends_only_that_stream(tokenizer, vocabulary):
    changed, same = opened(), opened()
    lane, _ = run(
        vocabulary,
        changed,
        same,
        *steps(tokenizer, changed, "<think>a</think>b"),
        *steps(tokenizer, same, "c"),
    )
    snapshot = orjson.loads(encode(lane.snapshot(0)))
    snapshot["streams"][0]["opened"]["parsing"]["reasoning_parser"] = None

    lane = restored(vocabulary, encode(snapshot))
    assert list(lane.streams) == [same["id"]]
    stream_id, sequence, _, kind, error = lane.out.events[0][-1]
    assert (stream_id, sequence, kind, error["code"]) == (changed["id"], -1, "error", "parser_changed")


def test_a_watcher_gets_every_event_in_its_own_lane(tokenizer, vocabulary):
    stream = opened(keep=True)
    first, second = steps(tokenizer, stream, "High water")
    watch = entry("watched", stream, lane=3)
    lane, seen = run(vocabulary, stream, first, watch, second, ended(stream, 2), watch)

    *events, absent = lane.out.events[3]
    assert [list(event[2:]) for event in events] == seen.events[stream["id"]]
    assert absent[1:4] == (-1, 0, "absent")
