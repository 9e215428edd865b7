"""The order in which an engine runs what it holds, on a simulated back end."""

import random
from collections import Counter

import pytest

from tailrace_agents.backends.base import RunningChoice, SchedulingClass
from tailrace_agents.scheduling.adapter_slots import LEAST_TURN_S
from tailrace_agents.scheduling.fair import STARVATION_S, FairScheduler
from tailrace_schemas.records.job import Job, Sampling

STEP_S = 0.1
TURN_STEPS = round(LEAST_TURN_S / STEP_S)


class Engine:
    """Each step gives every running choice a token. One with a seed cannot be paused."""

    def __init__(self, slots, adapter_slots=None):
        self.turns = FairScheduler(
            slots, lambda choice: choice.job.sampling.seed is None, adapter_slots=lambda: adapter_slots
        )
        self.adapter_slots, self.now = adapter_slots, 0
        self.running, self.tokens, self.paused = set(), Counter(), 0

    def add(self, key, tokens=20, weight=1, queued=False, seed=None, priority=0, adapter=None):
        job = Job(prompts=[""], sampling=Sampling(max_tokens=tokens, seed=seed), priority=priority)
        scheduling_class = SchedulingClass(key, weight, queued)
        self.turns.add(choice := RunningChoice("id", 0, 0, job, [1], (), None, scheduling_class, adapter))
        return choice

    def decide(self, now=0):
        decision = self.turns.decide(now)
        self.running = self.running - set(decision.pause) | set(decision.start)
        if self.adapter_slots:
            assert len({choice.adapter for choice in self.running} - {None}) <= self.adapter_slots
        for choice in decision.pause:
            self.paused += 1
            self.turns.add(choice.resumed_from([0] * choice.position))

    def step(self, steps=1):
        for _ in range(steps):
            self.now += STEP_S
            self.decide(self.now)
            for choice in list(self.running):
                choice.position += 1
                self.tokens[choice.scheduling_class.key_name] += 1
                if choice.position == choice.job.sampling.max_tokens:
                    self.running.remove(choice)
                    self.turns.remove(choice)


@pytest.mark.parametrize("queued", [False, True])
def test_keys_share_by_weight_whatever_they_send(queued):
    engine = Engine(8)
    for _ in range(800):
        engine.add("light", 50, queued=queued, priority=-1_000_000)
    for _ in range(800):
        engine.add("heavy", 20, weight=2, queued=queued)
    engine.step(2000)
    assert engine.tokens["heavy"] / engine.tokens["light"] == pytest.approx(2, rel=0.1)


def test_a_key_that_was_idle_has_saved_nothing_up():
    engine = Engine(4)
    for _ in range(400):
        engine.add("early")
    engine.step(1000)
    engine.tokens.clear()
    for _ in range(200):
        engine.add("late")
    engine.step(400)
    assert engine.tokens["late"] / engine.tokens["early"] == pytest.approx(1, rel=0.25)


def test_what_cannot_be_paused_leaves_a_quarter_of_the_slots():
    engine = Engine(8)
    for _ in range(20):
        engine.add("batch", queued=True, seed=1)
    engine.step(2)
    assert len(engine.running) == 6
    for _ in range(3):
        engine.add("chat")
    engine.step()
    assert (engine.tokens["chat"], engine.paused) == (2, 0)


def test_queued_work_yields_to_a_choice_that_has_a_slot_and_gets_no_token():
    engine = Engine(8)
    engine.add("batch", queued=True)
    engine.step()
    engine.add("chat")
    engine.decide(1)
    assert (len(engine.running), engine.paused) == (2, 0)
    engine.decide(1 + STARVATION_S)
    assert [choice.scheduling_class.key_name for choice in engine.running] == ["chat"]


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("other_key", ["ours", "theirs"])
def test_steady_traffic_for_one_adapter_starves_neither_another_nor_the_base(other_key, queued):
    engine = Engine(64, adapter_slots=1)

    def steady(steps):
        for _ in range(steps):
            engine.add(other_key, 10, queued=queued, adapter="popular")
            # Our key is the busier one, so it never goes first.
            base = engine.add("ours", 30, queued=queued)
            engine.step()
            assert base.position == 1

    steady(TURN_STEPS)
    rare = engine.add("ours", 5, queued=queued, adapter="rare")
    steady(10 + 5)
    assert rare.position == 5
    steady(2)
    assert engine.turns.waiting == 0


def test_adapters_that_take_turns_still_fill_the_batch():
    engine = Engine(64, adapter_slots=2)
    for _ in range(600):
        for adapter in "abc":
            engine.add(adapter, 10, adapter=adapter)
        engine.step()
    assert min(engine.tokens.values()) > 0.9 * 600 * 10
    assert engine.turns.waiting < 3 * TURN_STEPS


def test_queued_work_gives_its_adapters_slot_to_interactive_work():
    engine = Engine(8, adapter_slots=1)
    for _ in range(3):
        engine.add("batch", 100, queued=True, adapter="a")
    engine.step()
    engine.add("chat", 5, adapter="b")
    engine.step(5)
    assert (engine.tokens, engine.paused) == ({"batch": 3, "chat": 5}, 3)
    engine.step(99)
    assert engine.tokens["batch"] == 300


def test_an_adapter_that_began_with_an_isolated_stream_gives_up_its_slot():
    engine = Engine(8, adapter_slots=1)
    job = Job(prompts=[""], sampling=Sampling(max_tokens=3))
    engine.turns.add_running(isolated := RunningChoice("id", 1, 0, job, [1], adapter="a"))
    engine.running.add(isolated)
    engine.add("chat", 5, adapter="b")
    engine.step(8)
    assert engine.tokens == {None: 3, "chat": 5}


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_keeps_to_the_slots_and_gets_every_token_once(seed):
    rng, asked = random.Random(seed), Counter()
    engine = Engine(slots := rng.randint(1, 8), adapter_slots=rng.choice([None, 1, 2]))
    for _ in range(200):
        key, tokens = rng.choice("abc"), rng.randint(1, 9)
        adapter = rng.choice([None, *"wxyz"])
        engine.add(key, tokens, queued=rng.random() < 0.6, seed=rng.choice([None, None, 1]), adapter=adapter)
        asked[key] += tokens
        engine.step(rng.randrange(2))
        assert len(engine.running) == engine.turns.running <= slots
    engine.step(asked.total())
    assert engine.tokens == asked
    assert (engine.turns.running, engine.turns.waiting, engine.turns.queued) == (0, 0, 0)
