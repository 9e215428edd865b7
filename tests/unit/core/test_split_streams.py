"""A prefill engine's fence in the pipeline's core."""

from tailrace_runtime.encoding.records import encode
from tailrace_schemas.records.tokens import BUDGET_SPENT
from tests.unit.core.histories import ENGINE, Observer, entry, opened, restored, run

HAND_OVER = {"kv_transfer_params": {"remote_block_ids": [[3, 4]]}, "expires": 1.0}


def prefilled(stream):
    fence = entry("fenced", stream, attempt=0, engine="decode", reason="prefilled", hand_over=HAND_OVER)
    return stream, entry("accepted", stream, attempt=0), fence


def retries(seen):
    return [(engine, one.get("hand_over")) for engine, one in seen.commands if one["type"] == "retry"]


def test_a_hand_over_is_no_death_and_serves_only_the_next_attempt(vocabulary):
    stream = opened(decode_engine="decode")
    lane, seen = run(vocabulary, *prefilled(stream), *prefilled(stream))
    assert (lane.streams[stream["id"]].deaths, len(seen.commands)) == (0, 1)

    lane = restored(vocabulary, encode(lane.snapshot(0)))
    lane.apply(entry("fenced", stream, attempt=1, engine="other", reason="died"))
    lane.apply(entry("cancelled", stream, reason="client_cancelled"))
    assert retries(seen.take(lane)) == [("decode", HAND_OVER), ("other", None)]
    assert (seen.record(stream)["attempts"], seen.record(stream)["prefill_engine"]) == (2, ENGINE)


def test_a_hand_over_waits_for_the_budget(vocabulary):
    paid, refused = (opened(decode_engine="decode", budgeted=True) for _ in range(2))
    lane, seen = run(vocabulary, *prefilled(paid), *prefilled(refused))
    assert not seen.commands

    lane = restored(vocabulary, encode(lane.snapshot(0)))
    lane.apply(entry("granted", paid, tokens=5))
    lane.apply(entry("granted", refused, tokens=-1, is_last=True, error=BUDGET_SPENT.model_dump()))
    seen = Observer().take(lane)
    assert retries(seen) == [("decode", HAND_OVER)]
    assert seen.last(refused)[1]["code"] == BUDGET_SPENT.code
