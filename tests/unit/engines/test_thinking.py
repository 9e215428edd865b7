"""Thinking budgets, and how a grammar goes on after them, in every reasoning format."""

import pytest
from tokenizers import Tokenizer

from tailrace_agents.backends.thinking import ThinkingWatch
from tailrace_agents.grammar.resuming import remainder
from tailrace_pipeline.text import TokenMachine, Vocabulary
from tailrace_runtime.formats import reasoning_formats
from tailrace_schemas.records.job import Constraint, Parsing, ThinkingLimit, Tool
from tailrace_schemas.records.model_card import ModelCard
from tests.harness.programs import needs
from tests.unit.engines.grammars import Family

ROWS = [row for row in reasoning_formats() if row.splits]
THOUGHT = "one two three four five six"


@pytest.fixture(scope="module")
def tokenizer(script_model):
    return Tokenizer.from_file(str(script_model / "tokenizer.json"))


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer.to_str(), [2])


def card(reasoning):
    fields = {"eos_token_ids": [2], "vocab_size": 49156, "max_model_len": 99}
    return ModelCard(tokenizer_json="", reasoning_parser=reasoning, tool_parser="hermes", **fields)


def cut_at(budget, row, tokenizer, text, starts_inside=False):
    limit = ThinkingLimit(tokens=budget, starts_in_reasoning=[starts_inside])
    watch = ThinkingWatch(limit, 0, row, tokenizer, ())
    for token in tokenizer.encode(text).ids:
        if not watch.is_over and (cut := watch.take([token])):
            return watch.tokens + cut.closer
    return None


@pytest.mark.parametrize("starts_inside", [False, True])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_wherever_the_budget_ends_the_parser_reads_an_answer_next(row, starts_inside, tokenizer, vocabulary):
    opener = "" if starts_inside else row.open
    cuts = [
        cut_at(budget, row, tokenizer, f"{opener}{THOUGHT}{row.close}", starts_inside) for budget in range(40)
    ]
    assert cuts[2] and not cuts[-1]
    for tokens in filter(None, cuts):
        parsing = Parsing(reasoning_parser=row.name, starts_in_reasoning=starts_inside)
        machine, parts = TokenMachine(vocabulary, parsing, "s"), {"reasoning": "", "text": ""}
        outputs = [*map(machine.feed, tokens + tokenizer.encode("Dawn.").ids), machine.finish("stop")]
        for output in outputs:
            for kind, text in [("text", output)] if isinstance(output, str) else output:
                parts[kind] += text
        assert parts["text"] == "Dawn." and THOUGHT.startswith(parts["reasoning"].strip())

        constraint = Constraint(regex="Dawn", starts_in_reasoning=starts_inside)
        left = remainder(constraint, card(row.name), tokenizer.decode(tokens, skip_special_tokens=False))
        assert (left.starts_in_reasoning, left.may_reason) == (False, False)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_wherever_the_budget_ends_xgrammar_takes_the_closer_and_then_only_the_answer(row):
    needs("xgrammar")
    # Every byte is a token here, so some budgets end inside a character, and some inside the closer.
    family = Family("xgrammar", "hermes", row.name, special=False)
    grammar, text = family.grammar(Constraint(regex="Dawn")), f"{row.open}So ☃{row.close}"
    cuts = [cut_at(budget, row, family.tokenizer, text) for budget in range(len(text))]
    assert cuts[4]
    for tokens in filter(None, cuts):
        said = family.tokenizer.decode(tokens)
        assert grammar.accepts(f"{said}Dawn") and not grammar.accepts(f"{said}Dusk"), said


@pytest.mark.parametrize(
    ("demand", "output", "starts_in_reasoning"),
    [
        ({"regex": "a+"}, "<think>Hm", True),
        ({"regex": "a+"}, "<think>Hm</thi", None),
        ({"regex": "a+"}, "<think>Hm</think>\n\n", False),
        ({"regex": "a+"}, "<think>Hm</think>a", None),
        ({"regex": "a+"}, "a", None),
        ({"require_call": True}, "<think>Hm</think>", False),
        ({}, "<think>Hm</think>Let me look.", False),
        ({}, "Let me look. <tool_", None),
        ({}, 'Let me look. <tool_call>\n{"name"', None),
    ],
)
def test_a_grammar_goes_on_only_where_a_fresh_one_is_sound(demand, output, starts_in_reasoning):
    left = remainder(Constraint(tools=[Tool(name="tide")], **demand), card("qwen3"), output)
    assert (left and left.starts_in_reasoning) is starts_in_reasoning
