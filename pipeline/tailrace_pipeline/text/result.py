"""A whole answer, folded from the pieces of its stream."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from tailrace_pipeline.text.machine import Reason, TextMachine
from tailrace_runtime.stages import Piece, Verdict
from tailrace_runtime.stages.chain import Chain, Question
from tailrace_schemas.records.job import Parsing


def fold(pieces: Iterable[Piece | str], finish_reason: str | None) -> dict[str, Any]:
    """Build the object that `tailrace parse` prints. A plain string is content; other events are ignored."""
    texts: dict[str, list[str]] = {"text": [], "reasoning": []}
    calls: list[tuple[str, list[str]]] = []
    hits: Counter[str] = Counter()
    for piece in pieces:
        whole: Piece = ("text", piece) if isinstance(piece, str) else piece
        kind, payload = whole
        if kind == "call":
            texts["arguments"] = []
            calls.append((payload["name"], texts["arguments"]))
        elif kind == "guard":
            hits[payload["rule"]] += 1
        elif kind in texts:
            texts[kind].append(payload)
    return {
        "content": "".join(texts["text"]),
        "reasoning": "".join(texts["reasoning"]),
        "tool_calls": [{"name": name, "arguments": "".join(parts)} for name, parts in calls],
        "finish_reason": finish_reason,
        **({"guard_hits": dict(hits)} if hits else {}),
    }


def parse_text(parsing: Parsing, chunks: Iterable[str], finish: Reason = "stop") -> dict[str, Any]:
    machine = TextMachine(parsing)
    pieces = [piece for chunk in chunks for piece in machine.feed(chunk)]
    pieces += machine.finish(finish)
    return fold(pieces, machine.finish_reason)


def parse_guarded_text(
    parsing: Parsing, chunks: Iterable[str], finish: Reason, chain: Chain, ask: Callable[[Question], Verdict]
) -> dict[str, Any]:
    machine = TextMachine(parsing)
    pieces = [piece for chunk in chunks for piece in chain.feed(machine.feed(chunk))]
    last_pieces = machine.finish(finish)
    if finish != "abort":
        pieces += chain.feed(last_pieces) + chain.finish(machine.finish_reason)
    while question := next(iter(chain.questions.values()), None):
        pieces += chain.on_verdict(question.rule, ask(question))
    return fold(pieces, chain.stopped or machine.finish_reason)
