"""Which part of the answer each token wrote."""

import pytest

from tailrace_pipeline.text import TokenMachine
from tests.unit.text.support import as_tokens, parsing

PARTS = {"t": "text", "r": "reasoning", "o": "other"}


def attributed(options, tokens):
    """Each token's part, and for each piece of text the tokens that left with it as its authors."""
    vocabulary, ids = as_tokens(tokens)
    machine, parts, authors = TokenMachine(vocabulary, options, ""), [], []

    def note(pieces):
        for (kind, _), leaving in zip(pieces, machine.attribution.drain(), strict=True):
            own = [tokens[len(parts) + at] for at, part in enumerate(leaving) if part == "text"]
            assert kind == "text" or not own
            authors.extend(own)
            parts.extend(leaving)

    for token in ids:
        if not machine.done:
            note(machine.feed_attributed(token))
    note(machine.finish("stop"))
    return parts + machine.attribution.rest(), authors


@pytest.mark.parametrize(
    ("options", "tokens", "parts"),
    [
        (parsing("hermes", "qwen3"), "<|think|>|\n|Hm|\n|</think>|\n\n|t|!", "rrrrrrrrtt"),
        (parsing("hermes", "qwen3"), "<think>|\n\n|</think>|\nHi", "rrrt"),
        (parsing("hermes"), 'a|<|tool_call>|{"name": "ping"}|</tool_call>|a| <|b', "toooottt"),
        (parsing("hermes"), 'a <|tool_call>{"name": "ping"}</tool_call|>b', "tot"),
        (parsing("hermes", "qwen3"), '<think>|a|<tool_call>|{"name": "ping"}</tool_call>|</think>', "rroor"),
        (parsing(stop=["STOP"]), "a|S|T|b|cS|TO|P", "tttttoo"),
        (
            parsing("openai"),
            [
                "<|channel|>",
                "analysis<|message|>",
                "Hm",
                "<|end|>",
                "<|start|>assistant<|channel|>final",
                "<|message|>",
                "Hi",
                "<|return|>",
            ],
            "rrrrrrto",
        ),
    ],
)
def test_tokens_go_with_what_they_wrote(options, tokens, parts):
    tokens = tokens.split("|") if isinstance(tokens, str) else tokens
    found, authors = attributed(options, tokens)
    assert found == [PARTS[letter] for letter in parts]
    assert authors == [token for token, letter in zip(tokens, parts, strict=True) if letter == "t"]
