"""Runs a guards file's stages, and says independently of them what RE2 makes of a whole text."""

import tempfile
from itertools import pairwise
from pathlib import Path

import re2

from tailrace_pipeline.text import fold
from tailrace_runtime.guards.file import read_guards
from tailrace_runtime.stages.chain import Chain
from tailrace_schemas.records.guards import Guarding

CARD = " ".join(["4111", *["1111"] * 3])
DETECTORS = "".join(
    f'[{name}]\ndetect = "{name}"\n' for name in ("card", "email", "iban", "ssn", "ip", "secret")
)


def rules_of(text, **other_files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {"guards": text, **other_files}.items():
            Path(folder, f"{name}.toml").write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        return read_guards(Path(folder, "guards.toml"))


def chain_of(rules, **options):
    return Chain(rules.stages(Guarding(rules=list(rules.rules), **options)))


def cut(text, places):
    return [
        text[start:end] for start, end in pairwise([0, *sorted(set(places)), len(text)]) if text[start:end]
    ]


def answer(rules, pieces, **options):
    chain = chain_of(rules, **options)
    shown = [out for piece in pieces for out in chain.feed([piece])] + chain.finish("stop")
    return fold(shown, chain.stopped or "stop")


def redacted(rules, text):
    """The same for the whole text and for single characters."""
    whole = answer(rules, [("text", text)])["content"]
    assert answer(rules, [("text", character) for character in text])["content"] == whole
    return whole


def by_re2(patterns, text):
    """`patterns` has a name, a pattern and an action for each rule. Also returns whether it blocks."""
    matches = sorted(
        (found.start(), -found.end(), order, name, action)
        for order, (name, pattern, action) in enumerate(patterns)
        for found in re2.finditer(pattern, text)
    )
    merged = []
    for start, negated_end, _, name, action in matches:
        if not merged or start >= merged[-1]["end"]:
            merged.append({"start": start, "end": 0, "name": name, "blocks": False})
        merged[-1]["end"] = max(merged[-1]["end"], -negated_end)
        merged[-1]["blocks"] |= action == "block"
    shown, position = "", 0
    for match in merged:
        shown += text[position : match["start"]]
        if match["blocks"]:
            return shown, True
        shown, position = f"{shown}[{match['name']}]", match["end"]
    return shown + text[position:], False
