import random

import pytest

from tailrace_gateway.dispatch.completed import CompletedSet
from tailrace_schemas.records.queue import Progress


@pytest.mark.parametrize("seed", range(20))
def test_it_holds_what_a_set_would_through_saving(seed):
    rng, ledger, done = random.Random(seed), CompletedSet(Progress()), set()
    for _ in range(200):
        start, choice = rng.randrange(100), rng.random()
        if choice < 0.05:
            ledger.forget_from(start)
            done = {number for number in done if number < start}
        elif choice < 0.2:
            ledger = CompletedSet(Progress.model_validate_json(ledger.as_progress().model_dump_json()))
        else:
            end = start + rng.randrange(5)
            ledger.add_range(start, end)
            done.update(range(start, end))
        assert {number for number in range(110) if number in ledger} == done
        assert ledger.floor == min(set(range(110)) - done)
