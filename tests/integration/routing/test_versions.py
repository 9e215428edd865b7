from collections import Counter

from tailrace_gateway.routing.versions import choose_variant
from tailrace_schemas.records.heartbeats import Heartbeat

CONVERSATIONS = [f"conversation {number}" for number in range(4000)]


def fleet(first_id=0, **engines):
    versions = Counter(engines).elements()
    return [
        Heartbeat(id=f"engine-{number}", role="engine", t=0, model_hash="card", model_version=version)
        for number, version in enumerate(versions, first_id)
    ]


def choices(engines):
    return [choose_variant("m", engines, conversation).version for conversation in CONVERSATIONS]


def test_versions_get_conversations_in_proportion_to_their_engines():
    assert 340 < choices(fleet(stable=9, canary=1)).count("canary") < 460


def test_restarted_engines_move_no_conversation():
    assert choices(fleet(stable=3, canary=1)) == choices(fleet(first_id=100, canary=1, stable=3))


def test_a_growing_canary_loses_no_conversation():
    moves = set(zip(choices(fleet(stable=3, canary=1)), choices(fleet(stable=2, canary=2)), strict=True))
    assert moves == {("stable", "stable"), ("stable", "canary"), ("canary", "canary")}
