"""The test kit, and the built-in stages under it."""

import itertools

import pytest

from tailrace_runtime.guards.moderation import ModerationRuleStage
from tailrace_runtime.matching.program import MAX_HELD
from tailrace_runtime.stages import Ask, Stage, Stop
from tailrace_runtime.stages.testing import check_stage
from tests.unit.guards.support import CARD, DETECTORS, chain_of, rules_of

CALL = ("call", {"index": 0, "id": "1", "name": "log"})
TEXT = "All is well. That is rude! 1. So it ends"


def test_the_kit_finds_a_stage_for_which_chunking_matters():
    class Naive(Stage):
        def feed(self, piece):
            return [(piece[0], piece[1].replace("cat", "dog"))]

    with pytest.raises(AssertionError, match="Chunking matters"):
        check_stage(Naive, "A cat.")


def test_the_kit_finds_a_stage_that_is_not_deterministic():
    numbers = itertools.count()

    class Counting(Stage):
        def finish(self, reason):
            return [("text", str(next(numbers)))]

    with pytest.raises(AssertionError, match="not deterministic"):
        check_stage(Counting, "A")


def test_the_kit_finds_a_stage_that_depends_on_when_verdicts_come():
    class Hasty(Stage):
        has_asked = False

        def feed(self, piece):
            asks, self.has_asked = [] if self.has_asked else [Ask(0, "?")], True
            return [piece, *asks]

        def on_verdict(self, verdict):
            return [Stop()]

    with pytest.raises(AssertionError, match="Chunking matters"):
        check_stage(Hasty, "AB", answer=lambda _: True)


def test_calls_keep_their_place_between_held_content():
    rules = rules_of(DETECTORS)
    pieces = [("reasoning", f"It is {CARD}"), ("text", "Let me check"), CALL, ("arguments", '{"a": 1}')]
    pieces += [("text", " 4111 1111"), ("reasoning", "Hm."), ("text", " 1111 1111 it is")]
    result = check_stage(lambda: chain_of(rules)._stages[0], pieces)
    assert result.pieces == [
        *[("reasoning", "It is [card]"), *pieces[1:4]],
        *[("text", " [card]"), ("reasoning", "Hm."), ("text", " it is")],
    ]


def test_a_long_call_does_not_wait_for_ever():
    chain = chain_of(rules_of(DETECTORS))
    assert chain.feed([("text", "Done"), CALL, ("arguments", '{"a": "')]) == []
    assert chain.feed([("arguments", "a " * MAX_HELD)])[:2] == [("text", "Done"), CALL]


def test_a_block_in_a_call_sends_the_content_before_it():
    rules = rules_of('[e]\ndetect = "email"\naction = "block"')
    pieces = [("text", "Sending"), CALL, ("arguments", '{"to": "ann@example.com"}')]
    result = check_stage(lambda: chain_of(rules)._stages[0], pieces)
    assert result == ([*pieces[:2], ("arguments", '{"to": "')], "content_filter", 1)


def judge(question):
    return "rude" in question


def time_out(question):
    if judge(question):
        raise TimeoutError
    return False


@pytest.mark.parametrize(
    ("settings", "answer", "expected"),
    [
        ("", judge, ("All is well. ", "content_filter", 1)),
        ('action = "redact"', judge, ("All is well. [m] 1. So it ends", "stop", 1)),
        ('action = "flag"', judge, (TEXT, "stop", 1)),
        ("", time_out, ("All is well. ", "content_filter", 1)),
        ('on_error = "pass"', time_out, (TEXT, "stop", 0)),
    ],
)
def test_moderation(settings, answer, expected):
    rule = rules_of(f'[m]\nmoderation_url = "http://127.0.0.1:1/"\n{settings}').rules["m"]
    result = check_stage(lambda: ModerationRuleStage(rule, False), TEXT, answer=answer)
    assert (result.content, result.finish_reason, result.hits) == expected


def test_a_classifier_reads_json_decoded_and_never_what_a_pattern_hides():
    chain = chain_of(rules_of(f'[m]\nmoderation_url = "http://127.0.0.1:1/"\n{DETECTORS}'))
    chain.feed([CALL, ("arguments", rf'{{"a": "\u0072ude {CARD}"}}')])
    chain.finish("tool_calls")
    assert [question.content for question in chain.questions.values()] == ['{"a": "rude [card]"}']
