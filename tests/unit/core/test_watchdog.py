"""Who is taken for dead, and what follows, on a clock that the test turns."""

from types import SimpleNamespace

from tailrace_pipeline.core.lane import LaneState
from tailrace_pipeline.worker.watchdog import StreamWatchdog
from tailrace_runtime.membership.roster import Roster
from tailrace_runtime.service.settings import PipelineSettings
from tailrace_schemas.records.heartbeats import Heartbeat
from tailrace_schemas.records.tokens import Opened


class World:
    """A worker with default settings, and one stream on engine `a`."""

    def __init__(self):
        self.now = 0
        self.roster = Roster(5, lambda: self.now)
        self.watchdog = StreamWatchdog(PipelineSettings(), self.roster)
        opened = Opened(
            t=0, id="s", api="chat", model="m", model_hash="h", prompt_tokens=1, deadline=1e9, detached=True
        )
        self.stream = SimpleNamespace(
            id="s",
            opened=opened,
            engine="a",
            attempt=0,
            deaths=0,
            broken=False,
            isolation=None,
            isolations_passed=0,
            choices=[0],
            needed_version=None,
            needs_engine=True,
            parked=[],
        )
        self.lane = LaneState(lambda _: None)
        self.lane.streams["s"] = self.stream

    def live(self, seconds, *engines, **fields):
        """Returns the decisions made while the worker and these engines beat."""
        decisions = []
        for _ in range(seconds):
            self.now += 1
            self.roster.record(Heartbeat(id="worker", role="pipeline", t=0), own=True)
            for name in engines:
                self.roster.record(
                    Heartbeat(id=name, role="engine", t=0, names=["m"], model_hash="h", **fields)
                )
            decisions += self.watchdog.decide(self.lane, self.now * 1000)
        return [(one.reason, one.engine) if one.type == "fenced" else one.error.code for one in decisions]


def test_engines_that_die_together_cost_one_attempt():
    world = World()
    assert world.live(3, "a", "b") + world.live(1, "b") + world.live(20) == []
    assert world.live(1, "c") == [("died", "c")]


def test_an_engine_that_is_slow_to_return_after_an_outage_keeps_its_streams():
    world = World()
    world.live(3, "a", "b")
    world.now += 60
    assert world.live(11, "b") == []
    assert world.live(1, "b") == [("died", "b")]


def test_a_clean_exit_is_no_death_however_late_a_successor_comes():
    world = World()
    world.stream.deaths = 2
    assert world.live(1, "a", state="gone") + world.live(20) == []
    assert world.live(1, "b") == [("left", "b")]


def test_a_crash_counts_at_once():
    world = World()
    world.stream.deaths, world.stream.isolation = 2, "began"
    world.live(1, "a", "b")
    assert world.live(1, "a", state="crashed") == ["too_many_attempts"]


def test_a_stream_is_not_given_up_for_a_death_that_may_be_anothers_fault():
    world = World()
    world.stream.deaths = 7
    world.live(1, "a", state="crashed")
    assert world.live(1, "b") == [("died", "b")]


def test_after_a_crash_a_stream_waits_for_a_sign_of_its_successor():
    world = World()
    world.live(1, "a", "b", "c")
    assert world.live(1, "a", state="crashed") == []
    assert world.live(1, "c") == [("died", "c")]


def test_a_stream_keeps_its_version_and_one_without_takes_any():
    versioned, unversioned = World(), World()
    versioned.stream.needed_version = "old"
    for world in (versioned, unversioned):
        world.live(1, "a", state="gone")
    assert unversioned.live(1, "b", model_version="new") == [("left", "b")]
    assert versioned.live(2, "b", model_version="new") + versioned.live(2, "c") == []
    assert versioned.live(1, "d", model_version="old") == [("left", "d")]


def test_a_stream_moves_only_to_an_engine_that_has_what_it_needs():
    world = World()
    world.stream.opened.needs = ["images"]
    world.live(1, "a", features=["images"])
    assert world.live(20, "b", features=["adapters"]) == []
    assert world.live(1, "c", features=["adapters", "images"]) == [("died", "c")]


def test_a_stream_never_moves_to_a_prefill_engine_and_prefers_its_own_decode_engine():
    world = World()
    world.stream.opened.decode_engine = "d"
    world.live(1, "a", state="gone")
    assert world.live(2, "b", engine_role="prefill") == []
    assert world.live(1, "c", "d", "e", engine_role="decode") == [("left", "d")]
