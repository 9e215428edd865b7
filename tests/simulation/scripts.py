"""What the model is told to write, and what a client must then get. No parser is asked."""

import json
from dataclasses import dataclass

from tests.system.faults.scripts import SPLIT_CHARACTERS, words

TOOL = {"name": "log", "parameters": {"type": "object", "properties": {"note": {"type": "string"}}}}
KINDS = ("text", "text", "text", "split characters", "stop string", "tool call", "reasoning", "two choices")
GUARDED_KINDS = ("card", "card", "card in a call", "blocked word", "flagged sentence")
GUARDS = """
[card]
detect = "card"

[codename]
words = ["project heron"]
action = "block"

[abuse]
moderation_url = "http://simulated"
# A frozen worker would take its own delay for the classifier's.
timeout = 600
"""
FLAGGED = "Insult"
CARD = " ".join(["4111", *["1111"] * 3])


@dataclass
class Script:
    # These fields go into a chat request.
    fields: dict
    # This is by choice and field, such as `(0, "content")`.
    expected: dict
    finish: str
    # This is None where the engine may run past a stop string.
    tokens: int | None
    # Guards let nothing out at an error.
    is_guarded: bool = False

    def chat(self, **more):
        return {
            "model": "m",
            "max_tokens": 200,
            "messages": [{"role": "user", "content": "Go"}],
            **self.fields,
            **more,
        }


def make_script(rng, tokenizer, kind=None, is_guarded=False):
    kind = kind or rng.choice(KINDS + GUARDED_KINDS * is_guarded)
    length = rng.choice([2, 3, 4, 6, 40 if rng.random() < 0.3 else 8])
    said, other = f"A {words(rng, length)}", f"B {words(rng, 2)}"
    fields, written, expected, finish = {}, [said], {(0, "content"): said}, "stop"
    if kind == "split characters":
        written = [said + rng.choice(SPLIT_CHARACTERS)]
        expected = {(0, "content"): written[0]}
    elif kind == "stop string":
        fields["stop"] = [f"<{other}>"]
        written, expected = [f"{said}<B<{other}> hidden"], {(0, "content"): f"{said}<B"}
    elif kind == "card":
        written, expected = [f"{said}. {CARD}, {other}"], {(0, "content"): f"{said}. [card], {other}"}
    elif kind in ("blocked word", "flagged sentence"):
        written = [f"{said}. {'Project Heron' if kind == 'blocked word' else FLAGGED} {other}. {said}"]
        expected, finish = {(0, "content"): f"{said}. "}, "content_filter"
    elif kind in ("tool call", "card in a call"):
        fields["tools"] = [{"type": "function", "function": TOOL}]
        arguments = json.dumps({"note": said if kind == "tool call" else CARD})
        written = [f'{other}<tool_call>\n{{"name": "log", "arguments": {arguments}}}\n</tool_call>']
        expected, finish = (
            {(0, "content"): other, (0, "name"): "log", (0, "arguments"): arguments.replace(CARD, "[card]")},
            "tool_calls",
        )
    elif kind == "reasoning":
        written, expected[0, "reasoning_content"] = [f"<think>{other}</think>{said}"], other
    elif kind == "two choices":
        fields["n"], written, expected[1, "content"] = 2, [said, other], other
    counts = [len(tokenizer.encode(text).ids) + 1 for text in written]
    # Most streams last about a second, and some for many. A few steps carry many tokens.
    pace = {
        "step_ms": 200,
        "tokens_per_step": max(counts) // rng.choice([2, 4, 50]) or 1,
    }
    fields["engine_options"] = {"text": written, **pace}
    is_cut = kind == "stop string" or finish == "content_filter"
    return Script(fields, expected, finish, None if is_cut else sum(counts), is_guarded)
