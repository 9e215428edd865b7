"""Gathers an engine's entries into frames: one per lane and step, or one per tick under load.

Every frame costs three round trips to Kafka and a write to each of its clients, whatever it holds.
"""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import Counter

from tailrace_runtime.clock import BUSY_CHOICES, now_ms, until_tick
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer

STEPS = Counter("tailrace_engine_steps", "Steps that gave tokens.")
TOKENS = Counter("tailrace_engine_tokens", "Tokens generated, including those past a stop string.")
MOST_HELD_BYTES = 256 << 10


@dataclass(slots=True)
class FrameDraft:
    before: list[dict[str, Any]] = field(default_factory=list)
    rows: list[tuple[Any, ...]] = field(default_factory=list)
    after: list[dict[str, Any]] = field(default_factory=list)
    tokens: int = 0
    has_first_token: bool = False

    @property
    def is_urgent(self) -> bool:
        """The start and the end of a stream never wait."""
        return bool(self.before or self.after or self.has_first_token)


class FrameSender:
    def __init__(self, writer: Writer, engine_id: str, interval_s: float) -> None:
        self._writer, self._engine_id, self._interval_s = writer, engine_id, interval_s
        self._loop = asyncio.get_running_loop()
        self._drafts: dict[int, FrameDraft] = {}
        # Lanes, with the entries of steps that wait for the next tick.
        self._held: list[tuple[int, bytes]] = []
        self._held_bytes = 0
        self._stepped_at = float("-inf")
        self._timer: asyncio.TimerHandle | None = None
        self.steps = 0

    def draft(self, lane: int) -> FrameDraft:
        """Return the lane's draft. Everything added in one turn of the event loop is one step."""
        if (draft := self._drafts.get(lane)) is None:
            if not self._drafts:
                self._loop.call_soon(self._end_step)
            draft = self._drafts[lane] = FrameDraft()
        return draft

    def close(self) -> None:
        """Hand all pending entries to the writer."""
        self._end_step()
        self._send()

    def _end_step(self) -> None:
        drafts, self._drafts = self._drafts, {}
        busy = sum(len(draft.rows) for draft in drafts.values()) >= BUSY_CHOICES
        urgent = any(draft.is_urgent for draft in drafts.values())
        for lane, draft in drafts.items():
            if draft.rows:
                draft.before.append(
                    {"type": "step", "t": now_ms(), "engine": self._engine_id, "rows": draft.rows}
                )
            entries = encode(draft.before + draft.after)
            self._held.append((lane, entries))
            self._held_bytes += len(entries)
        # Steps that are further apart than ticks would only be delayed, and never share a frame.
        is_quick = self._loop.time() - self._stepped_at < self._interval_s
        if tokens := sum(draft.tokens for draft in drafts.values()):
            self._stepped_at = self._loop.time()
            self.steps += 1
            STEPS.inc()
            TOKENS.inc(tokens)
        if urgent or not (busy and is_quick) or self._held_bytes > MOST_HELD_BYTES:
            self._send()
        elif self._timer is None:
            self._timer = self._loop.call_later(until_tick(self._interval_s), self._send)

    def _send(self) -> None:
        if self._timer:
            self._timer.cancel()
        for lane, entries in self._held:
            self._writer.add_to_frame(Topic.TOKENS, lane, entries)
        self._held, self._held_bytes, self._timer = [], 0, None
