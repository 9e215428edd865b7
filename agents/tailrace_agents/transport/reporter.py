"""Keeps track of the running choices, and turns a back end's reports into entries of their lanes."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from prometheus_client import Counter

from tailrace_agents.backends.base import RunningChoice
from tailrace_agents.backends.common import certain_logprobs, engine_failure
from tailrace_agents.cache.unread import PendingPrefills
from tailrace_agents.transport.frames import FrameSender
from tailrace_runtime.clock import now_ms
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.records.job import pack_floats
from tailrace_schemas.records.tokens import Failure, PromptRow, TokenLogprobs

FAILURES = Counter("tailrace_engine_failures", "Attempts that this engine refused or failed.", ["code"])
# A hand-over expires after this share of its lease. The rest covers the clocks' error, and the fetch.
SAFE_LEASE = 0.5


class LaneReporter:
    frames: FrameSender

    def __init__(self, writer: Writer, crash: Callable[[BaseException], None]) -> None:
        self._writer, self._crash = writer, crash
        # Each choice that runs or waits, with its `tokens` lane.
        self.running: dict[RunningChoice, int] = {}
        self.by_stream: dict[str, list[RunningChoice]] = {}
        self.on_failure: Callable[[str, int], None] = lambda stream_id, attempt: None
        self.on_forget: Callable[[RunningChoice], None] = lambda generation: None
        # This is called with a choice that was cut at its thinking budget, its lane, and all its tokens.
        self.on_cut: Callable[[RunningChoice, int, list[int]], None] = lambda generation, lane, tokens: None
        self.unread = PendingPrefills()
        self._progress_reports = 0

    @property
    def work_done(self) -> int:
        """A counter that grows whenever the back end makes progress."""
        return self._progress_reports + self.frames.steps

    def begin(self, generation: RunningChoice, lane: int) -> None:
        self.running[generation] = lane
        self.by_stream.setdefault(generation.stream_id, []).append(generation)

    def forget(self, generation: RunningChoice) -> int | None:
        """Stop tracking the choice, and return its lane, or None if it was not tracked."""
        if (lane := self.running.pop(generation, None)) is not None:
            siblings = self.by_stream[generation.stream_id]
            siblings.remove(generation)
            if not siblings:
                del self.by_stream[generation.stream_id]
            self.unread.discard(generation)
            self.on_forget(generation)
        return lane

    def report_failure(self, stream_id: str, attempt: int, lane: int, failure: Failure) -> None:
        FAILURES.labels(failure.code).inc()
        self.frames.draft(lane).after.append(entry("failed", stream_id, attempt, error=failure.model_dump()))
        self.on_failure(stream_id, attempt)

    async def write_now(self, lane: int, fields: dict[str, Any]) -> None:
        """Return once Kafka has this entry, and all that came before it."""
        self.frames.draft(lane).after.append(fields)
        await asyncio.sleep(0)
        await self._writer.flush(Topic.TOKENS)

    def tokens(
        self, generation: RunningChoice, token_ids: list[int], logprobs: list[TokenLogprobs] | None = None
    ) -> None:
        if (lane := self.running.get(generation)) is None or not token_ids:
            return
        if generation.watch and self._cut(generation, lane, token_ids, logprobs):
            return
        row = (generation.stream_id, generation.attempt, generation.choice, generation.position, token_ids)
        draft = self.frames.draft(lane)
        if generation.position == len(generation.generated):
            draft.has_first_token = True
            self.unread.discard(generation)
        generation.position += len(token_ids)
        if generation.all_tokens is not None:
            generation.all_tokens += token_ids
        draft.rows.append(row if logprobs is None else (*row, logprobs))
        draft.tokens += len(token_ids)

    def _cut(
        self, generation: RunningChoice, lane: int, token_ids: list[int], logprobs: list[TokenLogprobs] | None
    ) -> bool:
        """Close the reasoning if these tokens exceed its budget, and return whether they did."""
        watch = generation.watch
        assert watch
        cut = watch.take(token_ids)
        if watch.is_over:
            generation.watch = None
        if cut is None:
            return False
        sampling = generation.job.sampling
        closer = cut.closer[: sampling.max_tokens - len(watch.tokens)]
        if logprobs is not None:
            logprobs = logprobs[: cut.kept] + certain_logprobs(closer, sampling.logprobs or 0)
        self.tokens(generation, token_ids[: cut.kept] + closer, logprobs)
        self.forget(generation)
        self.on_cut(generation, lane, watch.tokens + closer)
        return True

    def cached(self, generation: RunningChoice, count: int) -> None:
        # Only a prompt's first choice reports its cache hit, and only before the choice has any token.
        prompt, sibling = divmod(generation.choice, generation.job.n)
        # What a prefill engine has just read is no cache hit, and that engine has reported its own.
        is_first = sibling == 0 and generation.position == 0 and generation.hand_over is None
        if (lane := self.running.get(generation)) is not None and count and is_first:
            self.frames.draft(lane).before.append(entry_of(generation, "cached", prompt=prompt, tokens=count))

    def measured(self, stream_id: str, attempt: int, lane: int, prompt_tokens: int) -> None:
        measured = entry("measured", stream_id, attempt, prompt_tokens=prompt_tokens)
        self.frames.draft(lane).before.append(measured)

    def prompt_logprobs(self, generation: RunningChoice, rows: list[PromptRow]) -> None:
        if (lane := self.running.get(generation)) is None:
            return
        self.progress()
        fields = {"choice": generation.choice, "first_token": generation.prompt[0], "rows": rows}
        self.frames.draft(lane).before.append(entry_of(generation, "prompt_logprobs", **fields))
        if generation.job.stops_after:
            # The back end still generates one token, which is dropped.
            self.end(generation, "length")

    def pooled(self, generation: RunningChoice, values: Sequence[float]) -> None:
        self.progress()
        if not math.isfinite(sum(values)):
            self.fail(generation, engine_failure("The model's result is not a number; try another --dtype."))
        elif (lane := self.forget(generation)) is not None:
            fields = {"choice": generation.choice, "values": pack_floats(values)}
            self.frames.draft(lane).after.append(entry_of(generation, "pooled", **fields))

    def prefilled(self, generation: RunningChoice, params: dict[str, Any], lease_s: float) -> None:
        self.progress()
        if (lane := self.forget(generation)) is not None:
            hand_over = {"kv_transfer_params": params, "expires": now_ms() + SAFE_LEASE * lease_s * 1000}
            fields = {"engine": generation.decode_engine, "reason": "prefilled", "hand_over": hand_over}
            self.frames.draft(lane).after.append(entry_of(generation, "fenced", **fields))

    def end(self, generation: RunningChoice, reason: Literal["stop", "length"]) -> None:
        if (lane := self.forget(generation)) is not None:
            fields = {"reason": reason, "choice": generation.choice, "position": generation.position}
            self.frames.draft(lane).after.append(entry_of(generation, "ended", **fields))

    def fail(self, generation: RunningChoice, failure: Failure) -> None:
        if (lane := self.running.get(generation)) is not None:
            self.report_failure(generation.stream_id, generation.attempt, lane, failure)

    def progress(self) -> None:
        self._progress_reports += 1

    def crashed(self, error: BaseException) -> None:
        self._crash(error)

    async def wait_for_capacity(self) -> None:
        await self._writer.wait_for_capacity()


def entry(kind: str, stream_id: str, attempt: int, **fields: Any) -> dict[str, Any]:
    return {"type": kind, "t": now_ms(), "id": stream_id, "attempt": attempt, **fields}


def entry_of(generation: RunningChoice, kind: str, **fields: Any) -> dict[str, Any]:
    return entry(kind, generation.stream_id, generation.attempt, **fields)
