"""Hugging Face transformers, with continuous batching on a thread of its own."""

import asyncio
from typing import TYPE_CHECKING

from tailrace_agents.backends.base import Backend, Outlet, Refusal, RunningChoice
from tailrace_agents.backends.common import check, in_thread
from tailrace_runtime.settings import EngineSettings
from tailrace_schemas.model_card import ModelCard

if TYPE_CHECKING:
    from tailrace_agents.backends.transformers.scheduler import Scheduler
    from tailrace_agents.backends.transformers.sequence import Sequence
    from tailrace_agents.backends.transformers.step import Report

_MAX_NUM_SEQS = 256
_STOP_SECONDS = 10


class TransformersBackend(Backend):
    def __init__(self, settings: EngineSettings, card: ModelCard, outlet: Outlet) -> None:
        super().__init__(settings, card, outlet)
        self.slots: int = settings.max_num_seqs or _MAX_NUM_SEQS
        self._scheduler: Scheduler | None = None
        # None while `add` is still preparing the sequence.
        self._running: dict[RunningChoice, Sequence | None] = {}

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._scheduler = await in_thread(lambda: self._load(loop))
        self._scheduler.start()

    def _load(self, loop: asyncio.AbstractEventLoop) -> "Scheduler":
        from tailrace_agents.backends.transformers.weights import fetch_weights

        folder = fetch_weights(self.settings)

        from tailrace_agents.backends.transformers.model import CausalModel
        from tailrace_agents.backends.transformers.scheduler import Scheduler
        from tailrace_agents.backends.transformers.sequence import Sequences

        model = CausalModel(folder, self.settings)
        self._sequences = Sequences(self.card)
        return Scheduler(
            model,
            self.slots,
            stepped=lambda reports: loop.call_soon_threadsafe(self._stepped, reports),
            crashed=lambda error: loop.call_soon_threadsafe(self.outlet.crashed, error),
        )

    def check(self, generations: list[RunningChoice]) -> None:
        check(generations, self.card)
        if options := generations[0].job.engine_options:
            message = f"The transformers engine takes no engine_options, but got {next(iter(options))!r}."
            raise Refusal(message, "engine_options")

    async def add(self, generations: list[RunningChoice]) -> None:
        assert self._scheduler
        self.check(generations)
        self._running.update(dict.fromkeys(generations))
        try:
            sequences = await asyncio.to_thread(self._sequences.prepare, generations)
        except BaseException:
            for generation in generations:
                self.abort(generation)
            raise
        wanted = [sequence for sequence in sequences if sequence.generation in self._running]
        self._running.update({sequence.generation: sequence for sequence in wanted})
        self._scheduler.submit(wanted)

    def _stepped(self, reports: "list[Report]") -> None:
        self.outlet.progress()
        for report in reports:
            generation = report.generation
            if generation not in self._running:
                continue
            if report.token is not None:
                self.outlet.tokens(generation, [report.token], [report.logprobs] if report.logprobs else None)
            if report.failure:
                self.abort(generation)
                self.outlet.fail(generation, report.failure)
            elif report.finish:
                self.abort(generation)
                self.outlet.end(generation, report.finish)

    def abort(self, generation: RunningChoice) -> None:
        if sequence := self._running.pop(generation, None):
            sequence.done = True

    async def stop(self) -> None:
        self._running.clear()
        if scheduler := self._scheduler:
            await in_thread(lambda: scheduler.stop(_STOP_SECONDS))
