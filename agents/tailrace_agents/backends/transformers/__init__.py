"""Hugging Face transformers, with continuous batching on a thread of its own."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tailrace_agents.backends.base import Backend, Refusal, RunningChoice
from tailrace_agents.backends.common import check, in_thread, watch_preparation
from tailrace_agents.backends.transformers.weights import fetch_weights
from tailrace_agents.model_files.adapters import check_shapes, find_adapters
from tailrace_agents.model_files.versions import dtype_name
from tailrace_runtime.errors import UserError
from tailrace_schemas.records.heartbeats import IMAGES
from tailrace_schemas.records.job import Job, TokenIds
from tailrace_schemas.records.model_card import Pooler

if TYPE_CHECKING:
    from tailrace_agents.backends.transformers.model_thread import ModelThread
    from tailrace_agents.backends.transformers.sequence import Work
    from tailrace_agents.backends.transformers.step import Report

_MAX_NUM_SEQS = 256
_POOLING_BATCH = 32
_STOP_SECONDS = 10


class TransformersBackend(Backend):
    # This blocking function turns choices into the scheduler's work.
    _prepare: Callable[[list[RunningChoice]], list[Any]]

    async def start(self) -> None:
        loop = self._loop = asyncio.get_running_loop()
        # A choice maps to None while `add` is still preparing its sequence.
        self._running: dict[RunningChoice, Work | None] = {}
        pooler = self.card.pooler
        self._scheduler = await in_thread(lambda: self._load_pooling(pooler) if pooler else self._load())
        self._scheduler.start(
            stepped=lambda reports: loop.call_soon_threadsafe(self._stepped, reports),
            crashed=lambda error: loop.call_soon_threadsafe(self.reporter.crashed, error),
        )
        self._watcher = asyncio.create_task(watch_preparation(self._running, self.reporter))

    def _load(self) -> "ModelThread[Any]":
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
        self.slots = self.settings.max_num_seqs or _MAX_NUM_SEQS
        return Scheduler(model, self.slots)

    def _load_pooling(self, pooler: Pooler) -> "ModelThread[Any]":
        if self.settings.lora_modules:
            raise UserError("The transformers engine takes adapters only for models that generate.")
        folder = fetch_weights(self.settings)

        from tailrace_agents.backends.transformers.pooling import PoolingModel, PoolingScheduler
        from tailrace_agents.backends.transformers.sequence import Work

        batch_size = self.settings.max_num_seqs or _POOLING_BATCH
        # The extra slots let the next batch be ready when the current one ends.
        self.slots = 2 * batch_size
        self._prepare = lambda generations: [Work(generation) for generation in generations]
        model = PoolingModel(folder, self.settings, pooler)
        self._adopt(model.module)
        return PoolingScheduler(model, batch_size)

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
                logprobs = [report.logprobs] if report.logprobs else None
                self.reporter.tokens(generation, [report.token], logprobs)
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
        self._watcher.cancel()
        await in_thread(lambda: self._scheduler.stop(_STOP_SECONDS))
