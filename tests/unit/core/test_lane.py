import orjson
import pytest

from tailrace_runtime.encoding.records import encode
from tailrace_schemas.records.metrics import RequestMetrics
from tailrace_schemas.records.tokens import NOT_STARTED
from tests.unit.core.histories import ENGINE, START, entry, new_lane, opened, restored, run, step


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


def test_equal_calls_have_equal_digests_also_across_a_snapshot(tokenizer, vocabulary):
    def digest(arguments, salt="salt"):
        stream = opened(calls_salt=salt)
        said = steps(
            tokenizer, stream, f'<tool_call>\n{{"name": "tide", "arguments": {arguments}}}\n</tool_call>'
        )
        lane, _ = run(vocabulary, stream, *said[:-6])
        lane = restored(vocabulary, encode(lane.snapshot(0)))
        for one in (*said[-6:], ended(stream, len(said), reason="stop")):
            lane.apply(one)
        return lane.out.metrics[0]["calls_digest"]

    first = '{"port": "Cork", "day": 1}'
    assert digest(first) == digest('{"day":1,"port":"\\u0043ork"}')
    assert len({digest(first), digest(first.replace("Cork", "Cobh")), digest(first, "other"), None}) == 4
    assert digest(first, None) is None


@pytest.mark.parametrize(("keeps_version", "needed"), [(False, None), (True, "v1")])
def test_a_version_that_a_route_names_is_needed_from_the_start(vocabulary, keeps_version, needed):
    lane, _ = run(vocabulary, stream := opened(model_version="v1", keeps_version=keeps_version))
    assert lane.streams[stream["id"]].needed_version == needed


@pytest.mark.parametrize("budgeted", [False, True])
@pytest.mark.parametrize(
    ("waits", "queue_ms"),
    [((), None), ((True,), 90), ((True, False), 20), ((True, True, False, True, False), 30)],
)
def test_the_time_in_the_queue_lasts_until_the_first_slot(vocabulary, budgeted, waits, queue_ms):
    stream, lane = opened(budgeted=budgeted), new_lane(vocabulary)
    lane.apply(stream)
    for at, flag in enumerate(waits, 1):
        lane.apply(entry("accepted", stream, START + 10 * at, attempt=0, waits=flag))
        lane = restored(vocabulary, encode(lane.snapshot(0)))
    lane.apply(entry("granted", stream, START + 80, tokens=5))
    lane.apply(entry("cancelled", stream, START + 90, reason="client_cancelled"))
    assert [record["queue_ms"] for record in lane.out.metrics] == [queue_ms]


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


def short_life(stream, engine_t=None):
    accepted = entry("accepted", stream, engine_t or stream["t"], attempt=0)
    return [stream, accepted, entry("cancelled", stream, stream["t"], reason="client_cancelled")]


@pytest.mark.parametrize("wrong_clock", ["gateway", "engine", "replay"])
def test_one_wrong_clock_shuts_no_new_stream_out(vocabulary, wrong_clock):
    history = []
    for t in (START, START + 65_000, START + 130_000):
        ahead = t + 1_800_000
        stream = opened(t if wrong_clock == "engine" else ahead, replayed=wrong_clock == "replay")
        history += short_life(stream, t if wrong_clock == "gateway" else ahead)
    lane, _ = run(vocabulary, *history, new := opened(START + 129_000))
    assert list(lane.streams) == [new["id"]]


@pytest.mark.parametrize(
    ("kind", "fields", "status", "code"),
    [
        ("delivered", {}, "completed", None),
        ("cancelled", {"reason": "client_disconnected"}, "completed", None),
        ("failed", {"error": NOT_STARTED.model_dump()}, "failed", "not_started"),
    ],
)
def test_a_completed_streams_record_says_what_its_gateway_told(vocabulary, kind, fields, status, code):
    stream = opened(gateway="gateway-0-first", confirms_delivery=True)
    late_failure = entry("failed", stream, attempt=0, error={"code": "engine_error", "message": "Late."})
    lane, seen = run(
        vocabulary, stream, step(START, [stream["id"], 0, 0, 0, [504]]), ended(stream, 1), late_failure
    )
    assert seen.last(stream)[0] == "done" and not seen.metrics

    lane = restored(vocabulary, encode(lane.snapshot(0)))
    lane.apply(entry(kind, stream, **fields))
    lane.apply(entry("failed", stream, error={"code": "repeated", "message": "Too late."}))
    record = seen.take(lane).record(stream)
    assert (record["status"], record["error_code"], record["completion_tokens"]) == (status, code, 1)


def test_a_stream_that_was_forgotten_is_not_opened_again(vocabulary):
    old, new = opened(), opened(START + 120_000)
    lane, _ = run(vocabulary, *short_life(old), *short_life(new))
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
        ({"parser_fingerprint": "another"}, "parser_changed"),
    ],
)
def test_a_stream_that_cannot_be_parsed_fails_and_is_counted(vocabulary, fields, code):
    stream = opened(**fields)
    lane = new_lane(vocabulary)
    lane.apply(stream)
    # A reader who has had events from an earlier worker takes only an error that has no number.
    assert [(number, error["code"]) for _, number, _, _, error in lane.out.events[0]] == [
        (0, code),
        (-1, code),
    ]
    assert [record["error_code"] for record in lane.out.metrics] == [code]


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

    is_open, *events, absent = lane.out.events[3]
    assert is_open[1:4] == (-1, 0, "open")
    assert [list(event[2:]) for event in events] == seen.events[stream["id"]]
    assert absent[1:4] == (-1, 0, "absent")


def test_a_watcher_is_told_that_a_stream_without_events_is_open(vocabulary):
    stream = opened(keep=True)
    watch = entry("watched", stream, lane=3)
    lane, _ = run(vocabulary, watch, stream, watch)
    assert [row[3] for row in lane.out.events[3]] == ["absent", "open"]
