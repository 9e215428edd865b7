"""Hugging Face transformers, with continuous batching on a thread of its own."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tailrace_agents.backends.base import Backend, Refusal, Reporter, RunningChoice
from tailrace_agents.backends.common import check, in_thread, watch_preparation
from tailrace_agents.backends.transformers.weights import fetch_weights
from tailrace_agents.model_files.adapters import check_shapes, find_adapters
from tailrace_agents.model_files.versions import dtype_name
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.heartbeats import IMAGES
from tailrace_schemas.records.job import Job, TokenIds
from tailrace_schemas.records.model_card import ModelCard, Pooler

if TYPE_CHECKING:
    from tailrace_agents.backends.transformers.pooling import PoolingScheduler, Text
    from tailrace_agents.backends.transformers.scheduler import Scheduler
    from tailrace_agents.backends.transformers.sequence import Sequence
    from tailrace_agents.backends.transformers.step import Report

_MAX_NUM_SEQS = 256
_POOLING_BATCH = 32
_STOP_SECONDS = 10


class TransformersBackend(Backend):
    def __init__(self, settings: EngineSettings, card: ModelCard, reporter: Reporter) -> None:
        super().__init__(settings, card, reporter)
        self.slots: int = settings.max_num_seqs or _MAX_NUM_SEQS
        self._scheduler: Scheduler | PoolingScheduler | None = None
        # This blocking function turns choices into the scheduler's work items.
        self._prepare: Callable[[list[RunningChoice]], list[Any]]
        # A choice maps to None while `add` is still preparing its sequence.
        self._running: dict[RunningChoice, Sequence | Text | None] = {}
        self._watcher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        loop = self._loop = asyncio.get_running_loop()
        listeners = {
            "stepped": lambda reports: loop.call_soon_threadsafe(self._stepped, reports),
            "crashed": lambda error: loop.call_soon_threadsafe(self.reporter.crashed, error),
        }
        if pooler := self.card.pooler:
            self._scheduler = await in_thread(lambda: self._load_pooling(pooler, listeners))
        else:
            self._scheduler = await in_thread(lambda: self._load(listeners))
        self._scheduler.start()
        self._watcher = asyncio.create_task(watch_preparation(self._running, self.reporter))

    def _load(self, listeners: dict[str, Any]) -> "Scheduler":
        adapters = find_adapters(self.settings)
        for adapter in adapters:
            check_shapes(adapter, self.settings)
        folder = fetch_weights(self.settings)

        from tailrace_agents.backends.transformers.model import CausalModel
        from tailrace_agents.backends.transformers.scheduler import Scheduler
        from tailrace_agents.backends.transformers.sequence import Sequences
        from tailrace_agents.backends.transformers.vision import load_vision

        self._vision = load_vision(folder, self.settings, self.card)
        model = CausalModel(folder, self.settings, adapters, takes_images=self._vision is not None)
        self._adopt(model.module)
        self.adapters = [adapter.name for adapter in adapters]
        if self._vision:
            self.features |= {IMAGES}
        self._prepare = Sequences(self.card, self._vision).prepare
        return Scheduler(model, self.slots, **listeners)

    def _load_pooling(self, pooler: Pooler, listeners: dict[str, Any]) -> "PoolingScheduler":
        if self.settings.lora_modules:
            raise UserError("The transformers engine takes adapters only for models that generate.")
        folder = fetch_weights(self.settings)

        from tailrace_agents.backends.transformers.pooling import PoolingModel, PoolingScheduler, Text

        batch_size = self.settings.max_num_seqs or _POOLING_BATCH
        # The extra slots let the next batch be ready when the current one ends.
        self.slots = 2 * batch_size
        self._prepare = lambda generations: [Text(generation) for generation in generations]
        model = PoolingModel(folder, self.settings, pooler)
        self._adopt(model.module)
        return PoolingScheduler(model, batch_size, **listeners)

    def _adopt(self, module: Any) -> None:
        from tailrace_agents.backends.transformers.loading import report_progress

        self.load_options = {"dtype": dtype_name(module.dtype)}
        report_progress(module, lambda: self._loop.call_soon_threadsafe(self.reporter.progress))

    async def with_images(self, job: Job) -> TokenIds:
        assert self._vision
        return await asyncio.to_thread(self._vision.expanded, job)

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
            sequences = await asyncio.to_thread(self._prepare, generations)
        except BaseException:
            for generation in generations:
                self.abort(generation)
            raise
        wanted = [sequence for sequence in sequences if sequence.generation in self._running]
        self._running.update({sequence.generation: sequence for sequence in wanted})
        self._scheduler.submit(wanted)

    def _stepped(self, reports: "list[Report]") -> None:
        self.reporter.progress()
        for report in reports:
            generation = report.generation
            if generation not in self._running:
                continue
            if report.prompt_rows is not None:
                self.reporter.prompt_logprobs(generation, report.prompt_rows)
            if report.pooled is not None:
                self.abort(generation)
                self.reporter.pooled(generation, report.pooled)
            if report.token is not None:
                self.reporter.tokens(
                    generation, [report.token], [report.logprobs] if report.logprobs else None
                )
            if report.failure:
                self.abort(generation)
                self.reporter.fail(generation, report.failure)
            elif report.finish:
                self.abort(generation)
                self.reporter.end(generation, report.finish)

    def abort(self, generation: RunningChoice) -> None:
        if sequence := self._running.pop(generation, None):
            sequence.done = True

    async def stop(self) -> None:
        self._running.clear()
        if self._watcher:
            self._watcher.cancel()
        if scheduler := self._scheduler:
            await in_thread(lambda: scheduler.stop(_STOP_SECONDS))
