"""Requests for the `script` engine that keep the pipeline in its awkward states most of the time."""

import random
from dataclasses import dataclass, field

from tailrace_agents.backends.script import FILLER

WORDS = FILLER.replace(",", "").replace(".", "").lower().split()
# Each takes several tokens.
SPLIT_CHARACTERS = "🦦🪵🛶𓆝𝔚鱻"
KINDS = ("text", "split characters", "stop prefix", "tool call", "reasoning", "three choices")


@dataclass
class Answer:
    """A chat stream, folded up. `text` is by choice and field, such as `(0, "content")`."""

    text: dict = field(default_factory=dict)
    finish: dict = field(default_factory=dict)
    usage: dict | None = None

    def add(self, chunk):
        self.usage = chunk.get("usage") or self.usage
        for choice in chunk["choices"]:
            index, delta = choice["index"], choice["delta"]
            pieces = [(name, delta.get(name)) for name in ("content", "reasoning_content", "reasoning")]
            for call in delta.get("tool_calls", ()):
                pieces += [(f"{name} {call['index']}", piece) for name, piece in call["function"].items()]
            for name, piece in pieces:
                if piece:
                    self.text[index, name] = self.text.get((index, name), "") + piece
            if choice.get("finish_reason"):
                self.finish[index] = self.finish.get(index, "") + choice["finish_reason"]

    def is_start_of(self, whole):
        return all(whole.text.get(key, "").startswith(text) for key, text in self.text.items())


@dataclass(eq=False)
class Script:
    kind: str
    body: dict
    # What an undisturbed run gave.
    expected: Answer | None = None

    def request(self, step_ms):
        options = self.body.get("engine_options", {}) | {"step_ms": step_ms}
        streamed = {"model": "m", "stream": True, "stream_options": {"include_usage": True}}
        return streamed | self.body | {"engine_options": options}


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def make_script(kind, rng, tokens):
    body = {"messages": [{"role": "user", "content": words(rng, 12)}]}
    text = words(rng, tokens)
    if kind == "split characters":
        text = "".join(rng.choices(SPLIT_CHARACTERS, k=tokens // 3))
    elif kind == "stop prefix":
        # The first time it is held and let go, the second time it matches.
        prefix = "<<" + words(rng, min(tokens // 2, 100))
        body["stop"] = [prefix + ">>"]
        text = f"Go {prefix} not yet {prefix}>> and this is never shown"
    elif kind == "tool call":
        # With its name last, nothing of the call can be sent before its end.
        parameters = {"type": "object", "properties": {"note": {"type": "string"}}}
        body["tools"] = [{"type": "function", "function": {"name": "log", "parameters": parameters}}]
        text = f'Noted.<tool_call>\n{{"arguments": {{"note": "{text} 🦦"}}, "name": "log"}}\n</tool_call>'
    elif kind == "reasoning":
        text = f"<think>{words(rng, tokens // 2)}</think>{words(rng, tokens // 2)}"
    elif kind == "three choices":
        # One has finished by the time of most faults.
        body["n"], text = 3, [words(rng, 3), text, "🛶" * (tokens // 4)]
    return Script(kind, body | {"engine_options": {"text": text}})


def make_scripts(count=None, tokens=60, seed=0):
    rng = random.Random(seed)
    return [make_script(KINDS[number % len(KINDS)], rng, tokens) for number in range(count or len(KINDS))]


def filler(tokens, prompt="Go on.", **engine_options):
    messages = [{"role": "user", "content": prompt}]
    return Script("filler", {"messages": messages, "max_tokens": tokens, "engine_options": engine_options})
