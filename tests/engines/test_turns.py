"""The order in which an engine runs what it holds, on a simulated back end."""

import random
from collections import Counter

import pytest

from tailrace_agents.backends.base import RunningChoice, Standing
from tailrace_agents.turns import PATIENCE_S, Turns
from tailrace_schemas.job import Job, Sampling


class Engine:
    """Each step gives every running choice a token. One with a seed cannot be paused."""

    def __init__(self, slots):
        self.turns = Turns(slots, lambda choice: choice.job.sampling.seed is None)
        self.running, self.tokens, self.paused = set(), Counter(), 0

    def add(self, key, tokens=20, weight=1, queued=False, seed=None, priority=0):
        job = Job(prompts=[""], sampling=Sampling(max_tokens=tokens, seed=seed), priority=priority)
        self.turns.add(choice := RunningChoice("id", 0, 0, job, [1], (), None, Standing(key, weight, queued)))
        return choice

    def decide(self, now=0):
        decision = self.turns.decide(now)
        self.running = self.running - set(decision.pause) | set(decision.start)
        for choice in decision.pause:
            self.paused += 1
            self.turns.add(choice.going_on([0] * choice.position))

    def step(self, steps=1):
        for _ in range(steps):
            self.decide()
            for choice in list(self.running):
                choice.position += 1
                self.tokens[choice.standing.key_name] += 1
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
    engine.decide()
    assert (len(engine.running), engine.paused) == (2, 0)
    engine.decide(PATIENCE_S)
    assert [choice.standing.key_name for choice in engine.running] == ["chat"]


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_keeps_to_the_slots_and_gets_every_token_once(seed):
    rng, asked = random.Random(seed), Counter()
    engine = Engine(slots := rng.randint(1, 8))
    for _ in range(200):
        key, tokens = rng.choice("abc"), rng.randint(1, 9)
        engine.add(key, tokens, queued=rng.random() < 0.6, seed=rng.choice([None, None, 1]))
        asked[key] += tokens
        engine.step(rng.randrange(2))
        assert len(engine.running) == engine.turns.running <= slots
    engine.step(asked.total())
    assert engine.tokens == asked
    assert (engine.turns.running, engine.turns.waiting, engine.turns.queued) == (0, 0, 0)
