"""Streams with stages in the pipeline's core: tokens, verdicts, snapshots and cancels."""

import random

import pytest

from tailrace_pipeline.core.lane import LaneState
from tailrace_pipeline.text.staged import LoopDetector
from tailrace_runtime.encoding.records import decode, encode, validate
from tailrace_runtime.stages import Verdict
from tailrace_schemas.records.guards import Guarding, Repetition
from tailrace_schemas.records.snapshots import Snapshot
from tailrace_schemas.records.tokens import RECORDS_LOST
from tests.unit.core.histories import END_OF_SEQUENCE, START, Observer, entry, opened, step
from tests.unit.guards.support import CARD, DETECTORS, rules_of

RULES = rules_of(f'{DETECTORS}[m]\nmoderation_url = "http://127.0.0.1:1/"\n[loop]\ndetect = "loop"')
CALL = '<tool_call>\n{"name": "tide", "arguments": {"card": "%s"}}\n</tool_call>'
WRITTEN = f"<think>Is it {CARD}?</think>It is {CARD} for 水 ann@example.com. THE cost is low. {CALL % CARD}"


def guarded(*names, **fields):
    return opened(guarding=Guarding(rules_hash="known", rules=names), **fields)


def new_lane(vocabulary, snapshot=None):
    lane = LaneState({"known": vocabulary}.get, {"known": RULES}.get)
    for state in validate(Snapshot, decode(snapshot)).streams if snapshot else ():
        lane.restore_stream(state)
    return lane


def entries_of(stream, tokens, logprobs=False):
    yield stream
    for position, token in enumerate([*tokens, END_OF_SEQUENCE]):
        yield step(START, [stream["id"], 0, 0, position, [token], *[[(-1.0, [])]] * logprobs])
    yield entry("ended", stream, attempt=0, choice=0, position=len(tokens) + 1, reason="stop")


def play(vocabulary, entries, rng, *, crashes):
    """Verdicts come late, twice and out of order. With `crashes`, each entry goes to a restored lane."""
    lane, observer, entries = new_lane(vocabulary), Observer(), list(entries)
    while entries or lane.streams:
        questions = [(name, *pair) for name, stream in lane.streams.items() for pair in stream.questions()]
        if questions and (not entries or rng.random() < 0.2):
            name, choice, question = rng.choice(questions)
            first, second = (
                Verdict(question.number, ("rude" in question.content) == one) for one in (True, False)
            )
            news = [question.entry(verdict, name, choice, START).model_dump() for verdict in (first, second)]
        else:
            news = [entries.pop(0)]
        for one in news:
            lane.apply(one)
        assert not lane.out.problems
        observer.take(lane)
        if crashes:
            lane = new_lane(vocabulary, encode(lane.snapshot(0)))
    return observer


@pytest.mark.parametrize("logprobs", [False, True])
@pytest.mark.parametrize("ending", ["", "That is rude. No more."])
def test_a_crash_at_any_entry_changes_no_event(vocabulary, tokenizer, logprobs, ending):
    stream = guarded("card", "email", "m", keep=True)
    entries = list(entries_of(stream, tokenizer.encode(WRITTEN + ending).ids, logprobs))
    calm, crashing = (play(vocabulary, entries, random.Random(1), crashes=one) for one in (False, True))
    assert (calm.events, calm.metrics) == (crashing.events, crashing.metrics)
    assert [calm.said(stream, kind) for kind in ("reasoning", "text", "arguments")] == [
        "Is it [card]?",
        "It is [card] for 水 [email]. THE cost is low. ",
        '{"card": "[card]"}',
    ]
    record = calm.record(stream)
    assert record["finish_reason"] == ("content_filter" if ending else "tool_calls")
    assert record["guard_hits"] == {"card": 3, "email": 1} | ({"m": 1} if ending else {})


@pytest.mark.parametrize("rules", [("card", "email"), ("card", "email", "m")])
def test_logprobs_have_the_tokens_that_were_sent_and_none_of_a_match(vocabulary, tokenizer, rules):
    stream = guarded(*rules)
    entries = entries_of(stream, tokenizer.encode(WRITTEN).ids, logprobs=True)
    events = play(vocabulary, entries, random.Random(2), crashes=False).events[stream["id"]]
    tokens = [token for _, kind, payload in events if kind == "logprobs" for token in payload]
    listed = b"".join(bytes(token["bytes"]) for token in tokens if token["part"] == "text").decode()
    assert not set("41@") & set("".join(token["token"] for token in tokens))
    assert listed.split() == ["It", "is", "for", "水.", "THE", "cost", "is", "low."] or "m" in rules


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
def test_a_cancel_or_an_error_drops_what_is_held(vocabulary, tokenizer, ending):
    stream, error = guarded("card"), {"code": "engine_error", "message": "It failed."}
    *entries, _, _ = entries_of(stream, tokenizer.encode(f"It is {CARD[:-1]}").ids, logprobs=True)
    entries.append(entry(ending, stream, reason="requested", error=error))
    observer = play(vocabulary, entries, random.Random(0), crashes=False)
    assert observer.said(stream) == "It is " and observer.last(stream)[0] == "error"
    assert '"token":"4"' not in encode(observer.events).decode()


@pytest.mark.parametrize(
    "late",
    [
        {"type": "failed", "error": RECORDS_LOST.model_dump()},
        {"type": "failed", "error": {"code": "no_engine", "message": "It is lost."}},
        {"type": "fenced", "engine": "other", "reason": "died"},
    ],
)
def test_a_stream_that_only_waits_for_a_verdict_does_not_miss_its_engine(vocabulary, tokenizer, late):
    stream, lane = guarded("m"), new_lane(vocabulary)
    for one in entries_of(stream, tokenizer.encode("All is well.").ids):
        lane.apply(one)
    lane.apply({"id": stream["id"], "t": START, "attempt": 0, **late})
    ((choice, question),) = lane.streams[stream["id"]].questions()
    lane.apply(question.entry(Verdict(question.number, False), stream["id"], choice, START).model_dump())
    (observer := Observer()).take(lane)
    assert (observer.said(stream), observer.record(stream)["status"]) == ("All is well.", "completed")


def test_a_stream_fails_on_a_worker_that_lacks_its_rules(vocabulary):
    lane = LaneState({"known": vocabulary}.get)
    lane.apply(guarded("card"))
    assert lane.out.events[0][-1][4]["code"] == "guards_unavailable"


def test_a_loop_ends_with_length_and_stops_its_engine(vocabulary, tokenizer):
    stream = guarded("loop")
    entries = entries_of(stream, tokenizer.encode(" again" * 200).ids)
    observer = play(vocabulary, entries, random.Random(0), crashes=True)
    record = observer.record(stream)
    assert (record["finish_reason"], record["completion_tokens"], record["guard_hits"]) == (
        "length",
        96,
        {"loop": 1},
    )
    assert observer.said(stream) == " again" * 96 and observer.commands[0][1]["type"] == "abort"


def test_loops_are_found_as_vllm_defines_them():
    rng = random.Random(3)
    for _ in range(300):
        shortest, count, tokens = rng.randint(0, 4), rng.randint(2, 4), rng.choices([1, 1, 1, 2], k=40)
        longest = max(shortest, 1) + rng.randint(0, 4)
        detector = LoopDetector(
            Repetition(min_pattern_size=shortest, max_pattern_size=longest, min_count=count)
        )
        for end, token in enumerate(tokens, 1):
            sizes = range(max(shortest, 1), longest + 1)
            expected = any(tokens[:end][-size * count :] == tokens[:end][-size:] * count for size in sizes)
            assert detector.feed(token) == expected
