"""Gathers what an engine has to say in one turn of the event loop into one frame per lane."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import Counter

from tailrace_runtime.clock import now_ms
from tailrace_runtime.codec import encode
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer

STEPS = Counter("tailrace_engine_steps", "Steps that gave tokens.")
TOKENS = Counter("tailrace_engine_tokens", "Tokens generated.")


@dataclass(slots=True)
class Draft:
    before: list[dict[str, Any]] = field(default_factory=list)
    rows: list[tuple[Any, ...]] = field(default_factory=list)
    after: list[dict[str, Any]] = field(default_factory=list)
    tokens: int = 0


class Frames:
    def __init__(self, writer: Writer, engine_id: str) -> None:
        self._writer, self._engine_id = writer, engine_id
        self._drafts: dict[int, Draft] = {}
        self.steps = 0

    def draft(self, lane: int) -> Draft:
        if (draft := self._drafts.get(lane)) is None:
            if not self._drafts:
                asyncio.get_running_loop().call_soon(self.close)
            draft = self._drafts[lane] = Draft()
        return draft

    def close(self) -> None:
        drafts, self._drafts = self._drafts, {}
        for lane, draft in drafts.items():
            if draft.rows:
                draft.before.append(
                    {"type": "step", "t": now_ms(), "engine": self._engine_id, "rows": draft.rows}
                )
            self._writer.add_to_frame(Topic.TOKENS, lane, encode(draft.before + draft.after))
        if tokens := sum(draft.tokens for draft in drafts.values()):
            self.steps += 1
            STEPS.inc()
            TOKENS.inc(tokens)
