"""For any pattern and any split, a stream gets what RE2 makes of the whole text, and never more."""

import json
import random
import tracemalloc

import pytest

from tailrace_pipeline.text import fold
from tailrace_runtime.errors import UserError
from tailrace_runtime.guards.redactor import Redactor, joined
from tailrace_runtime.matching import automaton
from tailrace_runtime.matching.program import MAX_HELD
from tests.unit.guards.support import answer, by_re2, chain_of, cut, redacted, rules_of

CHARACTERS = [
    "a",
    "b",
    "c",
    "é",
    "水",
    ".",
    "[ab]",
    r"\w",
    r"\s",
    "[^a]",
    " ",
    "K",
    r"\pL",
    "[[:upper:]]",
    r"\x{1f30a}",
]
ALPHABET = "aaabbcéÉ水🌊 \nAk\u212a"
CALL = ("call", {"index": 0, "id": "1", "name": "-"})


def random_pattern(rng, depth=0):
    def item():
        chance = rng.random()
        if chance < 0.6 or depth > 1:
            atom = rng.choice(CHARACTERS)
        elif chance < 0.7:
            return rng.choice([r"\b", r"\B", "^", "$", r"\z", "(?i)"])
        else:
            atom = f"({rng.choice(['', '?:', '?i:', '?m:', '?s:', '?U:'])}{random_pattern(rng, depth + 1)})"
        repeat = rng.choice(["*", "+", "?", "{2}", "{1,3}", "{0,2}", "{2,}"]) + rng.choice(["", "", "?"])
        return atom + repeat * (rng.random() < 0.4)

    return "|".join("".join(item() for _ in range(rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 2])))


def random_rules(rng, actions=("redact", "redact", "redact", "block")):
    while True:
        patterns = [
            (f"r{number}", random_pattern(rng), rng.choice(actions)) for number in range(rng.randint(1, 3))
        ]
        tables = (
            f"[{name}]\npattern = '{pattern}'\naction = '{action}'\n" for name, pattern, action in patterns
        )
        try:
            return patterns, rules_of("".join(tables))
        except UserError as error:
            assert "empty text" in str(error) or "match nothing" in str(error)


def random_text(rng):
    return "".join(rng.choices(ALPHABET, k=rng.randint(1, 40)))


def random_split(rng, text):
    return cut(text, rng.choices(range(len(text)), k=rng.randint(0, len(text))))


@pytest.mark.parametrize("seed", range(4))
def test_content_equals_re2_and_nothing_is_sent_early(seed):
    rng = random.Random(seed)
    for _ in range(100):
        patterns, rules = random_rules(rng)
        for text in (random_text(rng) for _ in range(6)):
            expected, is_blocked = by_re2(patterns, text)
            chain, sent = chain_of(rules), []
            for token in random_split(rng, text):
                sent += chain.feed([("text", token)])
                assert expected.startswith(fold(sent, None)["content"]), (patterns, text)
            sent += chain.finish("stop")
            assert (fold(sent, None)["content"], bool(chain.stopped)) == (expected, is_blocked), (
                patterns,
                text,
            )

            whole = Redactor(rules.patterns_of(rules.rules.values(), flags=False), [], is_whole=True)
            assert joined(whole.feed(text)) + joined(whole.finish()) == expected, (patterns, text)


def test_each_field_is_a_text_of_its_own_and_content_goes_on_after_a_call():
    rng = random.Random(5)
    for _ in range(200):
        patterns, rules = random_rules(rng, ["redact"])
        reasoning, before, after = (random_text(rng) for _ in range(3))
        pieces = [("reasoning", token) for token in random_split(rng, reasoning)]
        pieces += [*(("text", token) for token in random_split(rng, before)), CALL]
        got = answer(rules, [*pieces, *(("text", token) for token in random_split(rng, after))])
        expected = [by_re2(patterns, text)[0] for text in (reasoning, before + after)]
        assert [got["reasoning"], got["content"], len(got["tool_calls"])] == [*expected, 1]


def random_json(rng, depth=0):
    match rng.randrange(5 if depth < 2 else 3):
        case 0 | 1:
            return "".join(rng.choices(ALPHABET + '"\\/,{1', k=rng.randint(0, 12)))
        case 2:
            return rng.choice([1, 11.5, -1e111, True, None])
        case 3:
            return [random_json(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    return {
        f"{number}{random_text(rng)[:3]}": random_json(rng, depth + 1) for number in range(rng.randint(0, 3))
    }


def test_json_stays_valid_and_its_escapes_change_nothing():
    rng = random.Random(6)
    for _ in range(150):
        _, rules = random_rules(rng, ["redact"])
        for value in ({"x": random_json(rng), "y": random_json(rng)} for _ in range(4)):
            results = []
            for text in (json.dumps(value), json.dumps(value, ensure_ascii=False)):
                for tokens in ([text], random_split(rng, text)):
                    (call,) = answer(rules, [CALL, *(("arguments", token) for token in tokens)])["tool_calls"]
                    results.append(json.loads(call["arguments"]))
            assert results == results[:1] * 4


def test_json_values_equal_re2_on_their_decoded_text():
    rng, patterns = random.Random(7), [("r", r"a+é|水\n?🌊|b\\", "redact")]
    rules = rules_of(f"[r]\npattern = '{patterns[0][1]}'")
    for _ in range(300):
        value = "".join(rng.choices('aaé水\n🌊b\\"', k=12))
        tokens = random_split(rng, json.dumps({"k": [value, 1]}))
        got = answer(rules, [("text", token) for token in tokens], json_content=True)["content"]
        assert json.loads(got) == {"k": [by_re2(patterns, value)[0], 1]}


def test_a_candidate_that_outgrows_the_bound_counts_as_a_match():
    rules = rules_of("[r]\npattern = '<[a-z]*>'")
    chain = chain_of(rules)
    assert redacted(rules, f"1 <{'a' * (MAX_HELD - 1)} 2") == f"1 <{'a' * (MAX_HELD - 1)} 2"
    assert redacted(rules, f"1 <{'a' * MAX_HELD} 2 <a> 3") == "1 [r] 2 [r] 3"
    for token in ["<", *["aaaaa"] * MAX_HELD]:
        assert not fold(chain.feed([("text", token)]), None)["content"] and chain.held <= MAX_HELD


def test_short_candidates_that_follow_each_other_without_end_are_no_match():
    text = "a b " * MAX_HELD
    assert redacted(rules_of("[r]\npattern = 'a.{9}z'"), text) == text


def test_a_whole_text_with_very_many_matches():
    rules = rules_of("[r]\npattern = 'a[^x]{0,9}b|a'")
    whole = Redactor(rules.patterns_of(rules.rules.values(), flags=False), [], is_whole=True)
    assert joined(whole.feed("a é " * 5000)) + joined(whole.finish()) == "[r] é " * 5000


def test_memory_is_bounded_for_a_pattern_with_millions_of_states(monkeypatch):
    monkeypatch.setattr(automaton, "MAX_CACHE_BYTES", 1 << 20)
    patterns, rng = [("r", "a[ab]{24}c", "redact")], random.Random(8)
    rules, text = (
        rules_of(f"[r]\npattern = '{patterns[0][1]}'"),
        "".join(rng.choices("abc", [99, 99, 1], k=4000)),
    )
    tracemalloc.start()
    try:
        got = answer(rules, [("text", token) for token in random_split(rng, text)])["content"]
        assert tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()
    assert got == by_re2(patterns, text)[0]
