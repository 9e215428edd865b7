"""Streams with a budget in the pipeline's core, and the decisions about their grants."""

import math
import random

import pytest

from tailrace_pipeline.ledger.grants import Demand, decide
from tailrace_runtime.database.budgets import Amount, Budget
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.events import without_quotations
from tailrace_schemas.records.tokens import BUDGET_SPENT, RECORDS_LOST
from tests.unit.core.histories import (
    END_OF_SEQUENCE,
    START,
    Observer,
    entry,
    new_lane,
    opened,
    restored,
    run,
    step,
)

TEXT = '<think>High or low?</think>It is high. <tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'


def output_of(stream, tokens, rng):
    yield entry("accepted", stream, attempt=0)
    position = 0
    while some := tokens[position : position + rng.randint(1, 6)]:
        yield step(START + position, [stream["id"], 0, 0, position, some, [(-1.0, [])] * len(some)])
        position += len(some)
    yield entry("ended", stream, attempt=0, choice=0, position=position, reason="stop")


@pytest.mark.parametrize("seed", range(20))
def test_late_grants_and_crashes_change_no_text_and_let_no_token_through_early(vocabulary, tokenizer, seed):
    rng, stream, tokens = (
        random.Random(seed),
        opened(budgeted=True),
        [*tokenizer.encode(TEXT).ids, END_OF_SEQUENCE],
    )
    output = list(output_of(stream, tokens, rng))
    _, free = run(vocabulary, stream | {"budgeted": False}, *output)
    lane, observer, granted = new_lane(vocabulary), Observer(), -1
    lane.apply(stream)
    while lane.streams:
        assert lane.streams[stream["id"]].usage()["completion_tokens"] <= max(granted, 0)
        if output and rng.random() < 0.7:
            lane.apply(output.pop(0))
        elif not output and rng.random() < 0.5:
            lane.apply(entry("failed", stream, attempt=0, error=RECORDS_LOST.model_dump()))
        else:
            granted += rng.randint(1, 4)
            lane.apply(entry("granted", stream, tokens=granted))
            lane.apply(entry("granted", stream, tokens=granted - 1, is_last=True))
        assert not lane.out.problems
        observer.take(lane)
        lane = restored(vocabulary, encode(lane.snapshot(0)))
    for kind in ("reasoning", "text", "arguments"):
        assert observer.said(stream, kind) == free.said(stream, kind)
    assert observer.record(stream)["completion_tokens"] == len(tokens)
    assert observer.record(stream)["finish_reason"] == "tool_calls"


def test_the_last_grant_ends_every_choice_with_length(vocabulary):
    stream = opened(budgeted=True, choices=2, price={"input": 1e6, "cached_input": 0, "output": 2e6})
    rows = [[stream["id"], 0, choice, 0, [100, 101, 102]] for choice in (0, 1)]
    _, observer = run(
        vocabulary, stream, step(START, *rows), entry("granted", stream, tokens=4, is_last=True)
    )
    finishes = [
        (payload["reason"], payload["tokens"])
        for _, kind, payload in observer.events[stream["id"]]
        if kind == "finish"
    ]
    assert finishes == [("length", 3), ("length", 1)] and observer.commands[0][1]["type"] == "abort"
    assert observer.record(stream)["cost"] == 7 + 2 * 4


def test_a_refused_stream_has_no_metrics_record(vocabulary):
    stream = opened(budgeted=True)
    refusal = entry("granted", stream, tokens=-1, is_last=True, error=BUDGET_SPENT.model_dump())
    lane, observer = run(vocabulary, stream, entry("accepted", stream, attempt=0), refusal)
    assert [event[1] for event in observer.events[stream["id"]]] == ["error"]
    assert (observer.metrics, lane.out.unrecorded) == ({}, [stream["id"]])


@pytest.mark.parametrize("seed", range(50))
def test_decisions_never_pass_the_ceiling_and_refuse_only_what_does_not_fit(seed):
    rng = random.Random(seed)
    limit = rng.choice([Amount(1000, math.inf), Amount(math.inf, 5), Amount(1000, 5)])
    per_token, budgets = Amount(1, rng.choice([0, 0.01])), {"a": Budget(limit)}
    for number in range(60):
        granted, prompt = rng.choice([-1, rng.randrange(50)]), rng.randint(1, 40)
        needed, before = max(granted, 0) + rng.randint(1, 40), budgets["a"]
        demand = Demand(
            str(number), "a", granted, needed, needed + 5, Amount(prompt, prompt * 0.004), per_token, False
        )
        ((_, grant),) = decide([demand], budgets, 0)
        assert min(budgets["a"].left.tokens, budgets["a"].left.cost) > -1e-9
        if grant.is_last and not before.is_spent:
            assert demand.price_of(max(grant.tokens, 0) + 1).reaches(before.left - Amount(0, 1e-9))


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("The model's limit on `n` is 3.", "The model's limit on `n` is 3."),
        ("Bad 'this', and 'the users\\' \"own\"'.", "Bad '…', and '…'."),
        ('Bad "Zoe\'s\nsecret" here.', "Bad '…' here."),
        ("Bad '" + "secret " * 100, "Bad '…'"),
    ],
)
def test_a_kept_message_quotes_nothing(message, kept):
    assert without_quotations(message) == kept
