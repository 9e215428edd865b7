"""What the trimmer may drop. The simulation runs it through faults."""

from tailrace_pipeline.trimming.plan import TrimPlanner
from tailrace_runtime.kafka.trimming import TopicLane
from tailrace_schemas.records.heartbeats import Heartbeat, LaneCheckpoint, OpenStream

TOKENS, CLEAN, OTHER_CLEAN, REQUESTS = map(TopicLane.parse, ["tokens/0", "clean/0", "clean/1", "requests/0"])
PATIENCE = 3


def round_of(planner, end, *, committed=None, open_at=None, read=None):
    """Every lane ends at `end`. A stream that is open uses all of them but the second of `clean`."""
    oldest = (
        [OpenStream(id="a", offset=open_at, lanes=["tokens/0", "clean/0", "requests/0"])] if open_at else []
    )
    if committed is not None:
        checkpoint = LaneCheckpoint(lane=0, offset=committed, snapshot=0, oldest=oldest)
        planner.hear(Heartbeat(id="p", role="pipeline", t=0, checkpoints=[checkpoint]))
    for role in ("gateway", "engine") if read else ():
        planner.hear(Heartbeat(id=role, role=role, t=0, lanes=[0], read_offset=read))
    plan = planner.plan(dict.fromkeys([CLEAN, OTHER_CLEAN, REQUESTS], end), {TOKENS: end})
    return [plan.get(lane, 0) for lane in (TOKENS, CLEAN, OTHER_CLEAN, REQUESTS)]


def test_an_open_stream_holds_only_its_own_lanes():
    planner = TrimPlanner(PATIENCE)
    assert round_of(planner, 10, committed=10, read=10) == [10, 10, 10, 10]
    assert round_of(planner, 20, committed=20, open_at=12, read=20) == [12, 10, 20, 10]
    assert round_of(planner, 30, committed=25, read=30) == [25, 20, 20, 20]


def test_nothing_is_trimmed_without_a_worker():
    assert round_of(TrimPlanner(PATIENCE), 10, read=10) == [0, 0, 0, 0]


def test_a_silent_reader_keeps_its_records_for_a_while():
    planner = TrimPlanner(PATIENCE)
    assert round_of(planner, 10, committed=10, read=4) == [10, 4, 10, 4]
    later = [round_of(planner, 10, committed=10)[1] for _ in range(PATIENCE + 1)]
    assert later == [4] * PATIENCE + [10]


def test_a_gateway_keeps_the_requests_that_its_prompts_name():
    planner = TrimPlanner(PATIENCE)
    for prefixes, kept_from in (({"0": 3}, 3), ({}, 10)):
        planner.hear(
            Heartbeat(id="g", role="gateway", t=0, lanes=[0], read_offset=10, prefix_offsets=prefixes)
        )
        assert round_of(planner, 10, committed=10, read=10) == [10, 10, 10, kept_from]


def test_offsets_of_a_lost_log_are_not_used():
    planner = TrimPlanner(PATIENCE)
    round_of(planner, 100, committed=100, read=100)
    assert round_of(planner, 5, committed=100, read=100) == [0, 0, 0, 0]
