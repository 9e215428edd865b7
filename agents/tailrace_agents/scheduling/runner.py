"""Hands choices to the back end when the fair scheduler picks them, and pauses those that must yield."""

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Literal

import prometheus_client

from tailrace_agents.backends.base import Backend, Refusal, RunningChoice
from tailrace_agents.backends.common import engine_failure, stop_ids
from tailrace_agents.scheduling.fair import FairScheduler
from tailrace_agents.transport.reporter import LaneReporter, entry_of
from tailrace_runtime.clock import now_ms
from tailrace_schemas.records.tokens import Failure, HandOver

log = logging.getLogger("tailrace.engine")
TICK_S = 0.01
FETCH_TIMEOUT_S = 20
HAND_OVERS = prometheus_client.Counter(
    "tailrace_engine_hand_overs",
    "Streams from a prefill engine: `taken`, `expired` before they had a slot, or `stalled` once taken.",
    ["outcome"],
)


class ChoiceRunner:
    def __init__(
        self,
        engine_id: str,
        backend: Backend,
        reporter: LaneReporter,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._id, self._backend, self._reporter, self._spawn = engine_id, backend, reporter, spawn
        self._loop = asyncio.get_running_loop()
        self.scheduler = FairScheduler(
            backend.slots,
            backend.can_pause,
            pools=backend.card.pooler is not None,
            adapter_slots=lambda: backend.adapter_slots,
        )
        # This counts the tasks that `launch` is running, by stream id.
        self.starting: Counter[str] = Counter()
        self.is_leaving = False
        self.in_backend: set[RunningChoice] = set()
        # While this is above zero, no waiting choice starts.
        self.holds = 0
        # The streams that were accepted without a slot, and have had none since.
        self._slotless: set[str] = set()
        self._is_due = False
        self._tick: asyncio.TimerHandle | None = None
        reporter.on_forget = self._on_forget
        reporter.on_cut = self._resume_after_cut

    def launch(self, stream_id: str, attempt: int, lane: int, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` in a task, and fail the stream if it raises."""

        def fail(failure: Failure) -> None:
            if not self.is_leaving:
                self._reporter.report_failure(stream_id, attempt, lane, failure)

        async def guarded() -> None:
            try:
                await work
            except Refusal as refusal:
                fail(refusal.failure)
            except Exception as error:
                log.exception("Could not start a stream", extra={"fields": {"request_id": stream_id}})
                message = f"The engine could not start the request ({type(error).__name__})."
                fail(engine_failure(message))
            finally:
                self.starting[stream_id] -= 1
                if not self.starting[stream_id]:
                    del self.starting[stream_id]

        self.starting[stream_id] += 1
        self._spawn(guarded())

    async def begin(self, generations: list[RunningChoice], lane: int) -> None:
        """Schedule the choices of one attempt, or raise `Refusal`."""
        unfinished = [generation for generation in generations if self._enter(generation, lane)]
        for generation in unfinished:
            self.scheduler.add(generation)
        first = generations[0]
        starts = self._decide()
        # This stream's choices start in this turn of the loop, so `opened` and `accepted` share a frame.
        own = starts.pop(first.stream_id, None)
        self._launch_all(starts)
        if own:
            await self._add(own)
        elif unfinished:
            self._backend.check(unfinished)
        if own or not unfinished:
            self._accept(first, lane)
        elif not first.scheduling_class.is_queued:
            # A client learns at once that its request will run. Queued work has none, and stays `queued`.
            self._slotless.add(first.stream_id)
            self._accept(first, lane, waits=True)

    async def begin_at_once(self, generations: list[RunningChoice], lane: int) -> None:
        """Like `begin`, but bypass the scheduler's queue. The choices can be paused afterwards."""
        if unfinished := [generation for generation in generations if self._enter(generation, lane)]:
            for generation in unfinished:
                generation.all_tokens = list(generation.generated)
                self.scheduler.add_running(generation)
            await self._add(unfinished)
        self._accept(generations[0], lane)

    def pause(self, generations: list[RunningChoice]) -> None:
        """Return choices to the scheduler's queue, if they can resume exactly."""
        for generation in generations:
            if generation.all_tokens is not None and self._backend.can_pause(generation):
                self._pause(generation)

    @contextlib.contextmanager
    def holding_starts(self) -> Iterator[None]:
        self.holds += 1
        try:
            yield
        finally:
            self.holds -= 1
            self._advance()

    def _enter(self, generation: RunningChoice, lane: int) -> bool:
        """Register the choice with the reporter, and return whether it has anything left to generate."""
        self._reporter.begin(generation, lane)
        if reason := self._already_ended(generation):
            self._reporter.end(generation, reason)
        return reason is None

    def _already_ended(self, generation: RunningChoice) -> Literal["stop", "length"] | None:
        """Return the finish reason if a crash or pause came between the last token and its `ended` entry."""
        sampling = generation.job.sampling
        if generation.job.stops_after == "measuring":
            return "length"
        may_stop = generation.position > sampling.min_tokens
        if may_stop and generation.generated[-1] in stop_ids(generation, self._backend.card):
            return "stop"
        return "length" if generation.position >= sampling.max_tokens else None

    def _on_forget(self, generation: RunningChoice) -> None:
        self.scheduler.remove(generation)
        self.in_backend.discard(generation)
        if generation.stream_id not in self._reporter.by_stream:
            self._slotless.discard(generation.stream_id)
        # Defer the decision, because the back end may be in the middle of a report.
        if self.scheduler.waiting and not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._advance)

    def _advance(self) -> None:
        self._is_due = False
        if not self.is_leaving:
            self._launch_all(self._decide())

    def _decide(self) -> dict[str, list[RunningChoice]]:
        """Pause the choices that must yield, and return the choices to start, by stream."""
        if self.holds:
            return {}
        decision = self.scheduler.decide(self._loop.time())
        for generation in decision.pause:
            self._pause(generation)
        if self._tick:
            self._tick.cancel()
        self._tick = self._loop.call_later(TICK_S, self._advance) if self.scheduler.needs_clock else None
        starts = defaultdict(list)
        for generation in decision.start:
            starts[generation.stream_id].append(generation)
        return starts

    def _pause(self, generation: RunningChoice) -> None:
        lane = self._reporter.forget(generation)
        assert lane is not None and generation.all_tokens is not None
        self._backend.abort(generation)
        if self._enter(successor := generation.resumed_from(generation.all_tokens), lane):
            self.scheduler.add(successor)

    def _launch_all(self, starts: dict[str, list[RunningChoice]]) -> None:
        async def start(generations: list[RunningChoice], lane: int) -> None:
            # Some choices may have been paused or aborted since the decision.
            if wanted := [generation for generation in generations if generation in self._reporter.running]:
                first = wanted[0]
                if first.stream_id in self._slotless:
                    self._slotless.remove(first.stream_id)
                    self._accept(first, lane)
                await self._add(wanted)
                if first.scheduling_class.is_queued:
                    self._accept(first, lane)

        for stream_id, generations in starts.items():
            lane = self._reporter.running[generations[0]]
            self.launch(stream_id, generations[0].attempt, lane, start(generations, lane))

    def _resume_after_cut(self, cut: RunningChoice, lane: int, tokens: list[int]) -> None:
        """Resume in the same slot, as after a thinking budget. The back end may be reporting, so wait."""
        successor = cut.resumed_from(tokens)
        if has_more := self._enter(successor, lane):
            self.scheduler.add_running(successor)

        async def replace() -> None:
            self._backend.abort(cut)
            if has_more:
                await self._add([successor])

        self.launch(cut.stream_id, cut.attempt, lane, replace())

    async def _add(self, generations: list[RunningChoice]) -> None:
        self.in_backend.update(one for one in generations if one in self._reporter.running)
        if hand_over := generations[0].hand_over:
            self._take_hand_over(generations[0], hand_over)
        await self._backend.add(generations)
        for generation in generations:
            # An abort or a pause may have come while the back end was adding it.
            if generation not in self._reporter.running:
                self._backend.abort(generation)

    def _take_hand_over(self, generation: RunningChoice, hand_over: HandOver) -> None:
        # The stream may have waited for a slot or for a worker, and vLLM would fetch another prompt's cache.
        if now_ms() > hand_over.expires:
            HAND_OVERS.labels("expired").inc()
            generation.hand_over = None
        else:
            HAND_OVERS.labels("taken").inc()
            self._loop.call_later(FETCH_TIMEOUT_S, self._give_up_fetching, generation)

    def _give_up_fetching(self, generation: RunningChoice) -> None:
        """Restart a choice that has had no token, since vLLM waits for ever for a silent prefill engine."""
        if not generation.position and (lane := self._reporter.forget(generation)) is not None:
            HAND_OVERS.labels("stalled").inc()
            self._resume_after_cut(generation, lane, [])

    def _accept(self, generation: RunningChoice, lane: int, **fields: Any) -> None:
        by = {"engine": self._id, "model_version": self._backend.version_of(generation.adapter)}
        self._reporter.frames.draft(lane).before.append(entry_of(generation, "accepted", **by, **fields))
