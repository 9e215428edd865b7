"""A whole answer, folded from the pieces of its stream."""

from collections.abc import Iterable
from typing import Any

from tailrace_pipeline.text.machine import Reason, TextMachine
from tailrace_pipeline.text.pieces import Piece
from tailrace_schemas.records.job import Parsing


def fold(pieces: Iterable[Piece | str], finish_reason: str | None) -> dict[str, Any]:
    """Build the object that `tailrace parse` prints. A plain string is content; other events are ignored."""
    texts: dict[str, list[str]] = {"text": [], "reasoning": []}
    calls: list[tuple[str, list[str]]] = []
    for piece in pieces:
        whole: Piece = ("text", piece) if isinstance(piece, str) else piece
        kind, payload = whole
        if kind == "call":
            texts["arguments"] = []
            calls.append((payload["name"], texts["arguments"]))
        elif kind in texts:
            texts[kind].append(payload)
    return {
        "content": "".join(texts["text"]),
        "reasoning": "".join(texts["reasoning"]),
        "tool_calls": [{"name": name, "arguments": "".join(parts)} for name, parts in calls],
        "finish_reason": finish_reason,
    }


def parse_text(parsing: Parsing, chunks: Iterable[str], finish: Reason = "stop") -> dict[str, Any]:
    machine = TextMachine(parsing)
    pieces = [piece for chunk in chunks for piece in machine.feed(chunk)]
    pieces += machine.finish(finish)
    return fold(pieces, machine.finish_reason)
