"""Runs vLLM's AsyncLLM in this process. Its engine core runs in a child process."""

import asyncio
import logging
import os
from typing import Any

from tailrace_agents.backends.base import Refusal, Reporter, RunningChoice
from tailrace_agents.backends.common import (
    class_probabilities,
    engine_failure,
    in_thread,
    prompt_row,
    token_logprobs,
    watch_preparation,
)
from tailrace_agents.backends.orphans import Reaper
from tailrace_agents.backends.vllm_config import engine_config, load_options
from tailrace_agents.backends.vllm_jobs import BaseVllmBackend
from tailrace_agents.backends.vllm_requests import VLLM_TASKS, VllmRequests
from tailrace_agents.backends.vllm_scheduler import SCHEDULER
from tailrace_agents.backends.vllm_split import lease_s
from tailrace_agents.cache.held import RecentPrompts
from tailrace_agents.cache.vllm_events import KvEvents
from tailrace_agents.grammar import StructuralTags
from tailrace_agents.model_files.adapters import Adapter, check_shapes, find_adapters
from tailrace_agents.model_files.classifier import read_classifier
from tailrace_agents.model_files.folders import first_line
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.heartbeats import IMAGES
from tailrace_schemas.records.job import Job, Pooling, TokenIds
from tailrace_schemas.records.model_card import ModelCard

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25
_SHUTDOWN_SECONDS = 5


class VllmBackend(BaseVllmBackend):
    """Takes outputs straight from vLLM's output handler, with no task or queue per stream."""

    def __init__(self, settings: EngineSettings, card: ModelCard, reporter: Reporter) -> None:
        super().__init__(settings, card, reporter)
        self._reaper = Reaper()
        self._kv_events = KvEvents()
        # An estimate of the cache, used when vLLM's KV events do not come to this process.
        self._estimate: RecentPrompts | None = None
        # vLLM's request id for each running choice, or None until `_connect` has recorded it.
        self._running: dict[RunningChoice, str | None] = {}
        self._step: list[tuple[RunningChoice, Any]] = []
        self._aborted: list[str] = []
        # Whether, at the last step, vLLM's scheduler had nothing to run and held a request back.
        self._only_compiles = False
        self._wake = asyncio.Event()
        self._watchers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        # Forking is unsafe here: the agent already has threads.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        adapters = await in_thread(lambda: find_adapters(self.settings))
        loading = asyncio.ensure_future(in_thread(lambda: self._load(adapters)))
        try:
            while not loading.done():
                await asyncio.wait([loading], timeout=_WATCH_SECONDS)
                self._reaper.adopt_children()
        finally:
            loading.cancel()
        self._engine: Any = loading.result()
        try:
            await self._finish_loading(adapters)
        except BaseException:
            await self.stop()
            raise
        config = self._engine.vllm_config
        self.slots = config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size
        self.adapter_slots = config.lora_config.max_loras if config.lora_config else None
        self._resumes_grammars = config.scheduler_config.scheduler_cls == SCHEDULER
        self._resumes_sampling = self._resumes_grammars and config.use_v2_model_runner
        watchers = (self._watch(), self._watch_grammars(), watch_preparation(self._running, self.reporter))
        self._watchers = [asyncio.create_task(watcher) for watcher in watchers]
        if config.cache_config.enable_prefix_caching:
            self._follow_cache(config)

    def _follow_cache(self, config: Any) -> None:
        if config.kv_events_config and config.kv_events_config.endpoint == self._kv_events.endpoint:
            self.prefixes = self._kv_events.blocks.held
            self._watchers.append(asyncio.create_task(self._kv_events.follow()))
        else:
            cache = config.cache_config
            self._estimate = RecentPrompts(cache.num_gpu_blocks * cache.block_size)
            self.prefixes = self._estimate.held

    async def _finish_loading(self, adapters: list[Adapter]) -> None:
        """Update the card from the loaded model, whose files vLLM's flags can override, and load adapters."""
        model, pooler = self._engine.model_config, self.card.pooler
        if VLLM_TASKS[self.card.task] not in (tasks := await self._engine.get_supported_tasks()):
            raise UserError(
                f"vLLM has loaded {self.settings.model} to {' and '.join(sorted(tasks))}, but its files are "
                f"those of a model to {self.card.task}. Say which it is with --runner."
            )
        if pooler and pooler.task == "embed":
            dimensions = (model.matryoshka_dimensions or []) if model.is_matryoshka else None
            pooler = pooler.model_copy(update={"size": model.embedding_size, "dimensions": dimensions})
        elif pooler and pooler.task == "classify":
            pooler = read_classifier(model.hf_config.to_dict(), self.settings)
        self.card = self.card.model_copy(update={"max_model_len": model.max_model_len, "pooler": pooler})
        if model.is_multimodal_model and model.multimodal_config.get_limit_per_prompt("image"):
            self.features |= {IMAGES}
        self._requests = VllmRequests(self._engine, self.card)
        for adapter in adapters:
            await self._requests.load_adapter(adapter, self.settings)
            self.adapters.append(adapter.name)

    def _load(self, adapters: list[Adapter]) -> Any:
        import xgrammar
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM
        from vllm.v1.metrics.loggers import StatLoggerBase

        # A stat logger is vLLM's only hook that runs after every step, even a step that gave no token.
        hooks = {
            "__init__": lambda *_, **__: None,
            "log_engine_initialized": lambda _: None,
            "record": lambda _, scheduler_stats, *__, **___: self._stepped(scheduler_stats),
        }
        for adapter in adapters:
            check_shapes(adapter, self.settings)
        if not self.card.pooler:
            self._tags = StructuralTags(self.card, xgrammar)
        try:
            arguments, config = engine_config(self.settings, adapters, self._kv_events.endpoint)
            self.load_options = load_options(arguments, config)
            return AsyncLLM.from_vllm_config(
                config,
                usage_context=UsageContext.OPENAI_API_SERVER,
                stat_loggers=[type("Steps", (StatLoggerBase,), hooks)],
                enable_log_requests=arguments.enable_log_requests,
                aggregate_engine_logging=arguments.aggregate_engine_logging,
                disable_log_stats=arguments.disable_log_stats,
            )
        except UserError:
            raise
        except Exception as error:
            reason = error.errors()[0]["msg"].rstrip(".") if hasattr(error, "errors") else first_line(error)
            raise UserError(f"vLLM could not start {self.settings.model}: {reason}.") from error

    async def with_images(self, job: Job) -> TokenIds:
        try:
            return await self._requests.expanded(job)
        except Refusal:
            raise
        except Exception as error:
            raise _refusal(error) from error

    async def add(self, generations: list[RunningChoice]) -> None:
        self.check(generations)
        self._running.update(dict.fromkeys(generations))
        collectors = {}
        try:
            grammars = await self._grammars(generations)
            for generation in generations:
                collectors[generation] = await self._requests.submit(generation, grammars.get(generation))
                if self._estimate:
                    self._estimate.use(generation.prompt_prefixes())
        except BaseException as error:
            for generation in generations:
                self._running.pop(generation, None)
            self._abort_requests([collector.request_id for collector in collectors.values()])
            if not isinstance(error, Exception) or isinstance(error, Refusal):
                raise
            if not self._engine.errored:
                raise _refusal(error) from error
            # This is not a refusal: the stream moves to another engine, as the running ones do.
            self._wake.set()
            return
        asyncio.get_running_loop().call_soon(self._connect, collectors)

    def _connect(self, collectors: dict[RunningChoice, Any]) -> None:
        """Redirect the collectors' outputs here. Until `add` has returned, outputs pile up in them."""
        for generation, collector in collectors.items():
            if generation not in self._running:
                self._abort_requests([collector.request_id])
                continue
            self._running[generation] = collector.request_id
            collector.put = lambda output, generation=generation: self._step.append((generation, output))
            try:
                if early := collector.get_nowait():
                    self._step.append((generation, early))
            except Exception as error:
                self._step.append((generation, error))
        if self._step:
            self._wake.set()

    def _stepped(self, stats: Any) -> None:
        # The scheduler also steps, to no effect, while all its requests are waiting for something.
        if stats is not None:
            self._only_compiles = bool(stats.num_skipped_waiting_reqs and not stats.num_running_reqs)
            if stats.num_running_reqs:
                self.reporter.progress()
        self._flush()

    def _flush(self) -> None:
        step, self._step = self._step, []
        for generation, output in step:
            if generation in self._running:
                self._report(generation, output)

    def _report(self, generation: RunningChoice, output: Any) -> None:
        if isinstance(output, Exception):
            self.abort(generation)
            self.reporter.fail(generation, _refusal(output).failure)
            return
        if generation.job.pooling:
            self._report_pooled(generation, generation.job.pooling, output)
            return
        choice = output.outputs[0]
        if generation.decode_engine and choice.finish_reason in ("stop", "length"):
            del self._running[generation]
            self.reporter.cached(generation, output.num_cached_tokens)
            params = output.kv_transfer_params or {}
            self.reporter.prefilled(generation, params, lease_s(self._engine.vllm_config))
            return
        if token_ids := choice.token_ids:
            if generation.position == 0 and generation.prompt_logprobs is not None:
                self._report_prompt(generation, output.prompt_logprobs)
            if generation.position == 0 and output.num_cached_tokens:
                self.reporter.cached(generation, output.num_cached_tokens)
            logprobs = None
            if (count := generation.job.sampling.logprobs) is not None:
                logprobs = [
                    token_logprobs(token, {each: entry.logprob for each, entry in seen.items()}, count)
                    for token, seen in zip(token_ids, choice.logprobs, strict=True)
                ]
            self.reporter.tokens(generation, list(token_ids), logprobs)
        if reason := choice.finish_reason:
            self._running.pop(generation, None)
            if reason in ("stop", "length"):
                self.reporter.end(generation, reason)
            elif reason == "abort":
                # Our own aborts never get here. The core aborts all requests when it gets a signal.
                self.reporter.crashed(RuntimeError("vLLM's engine core is shutting down."))
            else:
                self.reporter.fail(generation, engine_failure(f"vLLM ended the request with `{reason}`."))

    def _report_prompt(self, generation: RunningChoice, seen: list[Any]) -> None:
        rows = [
            prompt_row(token, {each: (entry.logprob, entry.rank) for each, entry in entries.items()})
            for token, entries in zip(generation.prompt[1:], list(seen)[1:], strict=True)
        ]
        self.reporter.prompt_logprobs(generation, rows)

    def _report_pooled(self, generation: RunningChoice, pooling: Pooling, output: Any) -> None:
        del self._running[generation]
        if values := output.outputs.data.float().flatten().tolist():
            if (pooler := self.card.pooler) and pooler.task == "classify":
                values = class_probabilities(values, pooler, pooling)
            self.reporter.pooled(generation, values)
        else:
            # vLLM reports an abort as an empty result, and this agent did not ask for one.
            self.reporter.crashed(RuntimeError("vLLM's engine core is shutting down."))

    def abort(self, generation: RunningChoice) -> None:
        if request_id := self._running.pop(generation, None):
            self._abort_requests([request_id])

    def _abort_requests(self, request_ids: list[str]) -> None:
        self._aborted += request_ids
        self._wake.set()

    async def _watch(self) -> None:
        """Forward aborts to vLLM, and notice a dead engine even when it is idle."""
        loop = asyncio.get_running_loop()
        try:
            while not self._engine.errored:
                self._wake.clear()
                self._flush()  # Outputs from before `_connect` may have had no step to flush them.
                aborted, self._aborted = self._aborted, []
                if aborted:
                    await self._engine.abort(aborted, internal=True)
                timer = loop.call_later(_WATCH_SECONDS, self._wake.set)
                await self._wake.wait()
                timer.cancel()
            raise self._engine.dead_error
        except Exception as error:
            self.reporter.crashed(error)

    async def _watch_grammars(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if self._time_grammars(self._running if self._only_compiles else (), _WATCH_SECONDS):
                self.reporter.progress()

    async def stop(self) -> None:
        self._running.clear()
        for watcher in self._watchers:
            watcher.cancel()
        if self._engine.output_handler:
            self._engine.output_handler.cancel()
        await in_thread(lambda: self._engine.shutdown(timeout=_SHUTDOWN_SECONDS))
        self._reaper.close()


def _refusal(error: Exception) -> Refusal:
    from vllm.exceptions import GracefulHTTPError, VLLMClientError

    if isinstance(error, GracefulHTTPError):
        return Refusal(first_line(error) + ".", status=429, code="overloaded")
    if isinstance(error, VLLMClientError | ValueError):
        return Refusal(first_line(error) + ".", getattr(error, "parameter", None))
    log.error("vLLM failed a request.", exc_info=error)
    return Refusal(f"vLLM failed: {first_line(error)}.", status=500, code="engine_error")
