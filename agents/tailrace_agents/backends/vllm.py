"""vLLM's AsyncLLM in this process; its engine core runs in a child."""

import asyncio
import itertools
import logging
import os
from typing import Any

from tailrace_agents.backends.base import Backend, Outlet, Refusal, RunningChoice
from tailrace_agents.backends.common import engine_failure, in_thread, token_logprobs
from tailrace_agents.backends.orphans import Reaper
from tailrace_agents.backends.vllm_config import engine_config
from tailrace_agents.backends.vllm_jobs import (
    GrammarClock,
    check_for_vllm,
    goes_on_exactly,
    needs_preparing,
    prepare,
    vllm_sampling,
)
from tailrace_agents.grammar import StructuralTags
from tailrace_agents.model_files.folders import first_line
from tailrace_runtime.errors import UserError
from tailrace_runtime.settings import EngineSettings
from tailrace_schemas.heartbeats import STRUCTURAL_TAGS
from tailrace_schemas.model_card import ModelCard

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25
_SHUTDOWN_SECONDS = 5


class VllmBackend(Backend):
    """Takes outputs straight from vLLM's output handler, with no task or queue per stream."""

    features = Backend.features | {STRUCTURAL_TAGS}

    def __init__(self, settings: EngineSettings, card: ModelCard, outlet: Outlet) -> None:
        super().__init__(settings, card, outlet)
        self._engine: Any = None
        self._reaper = Reaper()
        self._numbers = itertools.count()
        # vLLM's id of each running generation; None until `add` has heard it.
        self._running: dict[RunningChoice, str | None] = {}
        self._step: list[tuple[RunningChoice, Any]] = []
        self._aborted: list[str] = []
        self._clock = GrammarClock(settings.grammar_timeout)
        # At the last step, the scheduler had nothing to run, and held a request back.
        self._only_compiles = False
        self._wake = asyncio.Event()
        self._watchers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        # Forking is unsafe here: the agent already has threads.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        loading = asyncio.ensure_future(in_thread(self._load))
        try:
            while not loading.done():
                await asyncio.wait([loading], timeout=_WATCH_SECONDS)
                self._reaper.adopt_children()
        finally:
            loading.cancel()
        self._engine, self._tags = loading.result()
        self.card = self.card.model_copy(update={"max_model_len": self._engine.model_config.max_model_len})
        config = self._engine.vllm_config
        self.slots = config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size
        self._watchers = [asyncio.create_task(self._watch()), asyncio.create_task(self._time_grammars())]

    def _load(self) -> tuple[Any, StructuralTags]:
        import xgrammar
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM
        from vllm.v1.metrics.loggers import StatLoggerBase

        # A stat logger is vLLM's one hook that runs after every step, also one that gave no token.
        hooks = {
            "__init__": lambda *_, **__: None,
            "log_engine_initialized": lambda _: None,
            "record": lambda _, scheduler_stats, *__, **___: self._stepped(scheduler_stats),
        }
        try:
            arguments, config = engine_config(self.settings)
            engine = AsyncLLM.from_vllm_config(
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
        return engine, StructuralTags(self.card, xgrammar)

    def check(self, generations: list[RunningChoice]) -> None:
        check_for_vllm(generations, self.card)

    def can_pause(self, generation: RunningChoice) -> bool:
        return goes_on_exactly(generation)

    async def add(self, generations: list[RunningChoice]) -> None:
        self.check(generations)
        self._running.update(dict.fromkeys(generations))
        collectors = {}
        try:
            grammars = {}
            if needs_preparing(generations):
                grammars = await asyncio.to_thread(prepare, generations, self.card, self._tags)
            for generation in generations:
                collectors[generation] = await self._submit(generation, grammars.get(generation))
        except BaseException as error:
            for generation in generations:
                self._running.pop(generation, None)
            self._abort_requests([collector.request_id for collector in collectors.values()])
            if not isinstance(error, Exception) or isinstance(error, Refusal):
                raise
            if not self._engine.errored:
                raise _refusal(error) from error
            # Not a refusal: the stream moves to another engine, as the running ones do.
            self._wake.set()
            return
        asyncio.get_running_loop().call_soon(self._connect, collectors)

    async def _submit(self, generation: RunningChoice, grammar: dict[str, str] | None) -> Any:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        job = generation.job
        params = SamplingParams(
            **vllm_sampling(generation, self.card),
            structured_outputs=StructuredOutputsParams(**grammar) if grammar else None,
            extra_args=dict(job.engine_options) or None,
            output_kind=RequestOutputKind.DELTA,
            detokenize=False,
            skip_clone=True,
        )
        prompt = tokens_input([*generation.prompt, *generation.generated], cache_salt=job.cache_salt)
        name = f"{generation.stream_id}.{next(self._numbers)}"
        # A client's own priority never gets here, where it would pass other keys' work.
        has_priorities = self._engine.vllm_config.scheduler_config.policy == "priority"
        priority = 1 if has_priorities and generation.standing.is_queued else 0
        # The grammar has room for reasoning itself, so vLLM must apply it from the first token.
        return await self._engine.add_request(name, prompt, params, priority=priority, reasoning_ended=True)

    def _connect(self, collectors: dict[RunningChoice, Any]) -> None:
        """Runs once `add` has returned. Until then, outputs pile up in vLLM's collectors."""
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
                self.outlet.progress()
        self._flush()

    def _flush(self) -> None:
        step, self._step = self._step, []
        for generation, output in step:
            if generation in self._running:
                self._report(generation, output)

    def _report(self, generation: RunningChoice, output: Any) -> None:
        if isinstance(output, Exception):
            self.abort(generation)
            self.outlet.fail(generation, _refusal(output).failure)
            return
        choice = output.outputs[0]
        if token_ids := choice.token_ids:
            if generation.position == 0 and output.num_cached_tokens:
                self.outlet.cached(generation, output.num_cached_tokens)
            logprobs = None
            if (count := generation.job.sampling.logprobs) is not None:
                logprobs = [
                    token_logprobs(token, {each: entry.logprob for each, entry in seen.items()}, count)
                    for token, seen in zip(token_ids, choice.logprobs, strict=True)
                ]
            self.outlet.tokens(generation, list(token_ids), logprobs)
        if reason := choice.finish_reason:
            self._running.pop(generation, None)
            if reason in ("stop", "length"):
                self.outlet.end(generation, reason)
            elif reason == "abort":
                # Not one of ours, which are no longer running. The core aborts all when it gets a signal.
                self.outlet.crashed(RuntimeError("vLLM's engine core is shutting down."))
            else:
                self.outlet.fail(generation, engine_failure(f"vLLM ended the request with `{reason}`."))

    def abort(self, generation: RunningChoice) -> None:
        if request_id := self._running.pop(generation, None):
            self._abort_requests([request_id])

    def _abort_requests(self, request_ids: list[str]) -> None:
        self._aborted += request_ids
        self._wake.set()

    async def _watch(self) -> None:
        """Passes aborts on, and notices a dead engine, also an idle one."""
        loop = asyncio.get_running_loop()
        try:
            while not self._engine.errored:
                self._wake.clear()
                self._flush()  # Outputs from before `_connect`, if no step has followed them.
                aborted, self._aborted = self._aborted, []
                if aborted:
                    await self._engine.abort(aborted, internal=True)
                timer = loop.call_later(_WATCH_SECONDS, self._wake.set)
                await self._wake.wait()
                timer.cancel()
            raise self._engine.dead_error
        except Exception as error:
            self.outlet.crashed(error)

    async def _time_grammars(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            for generation in self._clock.tick(self._running if self._only_compiles else (), _WATCH_SECONDS):
                self.abort(generation)
                self.outlet.fail(generation, self._clock.failure)
            if self._clock.is_running:
                self.outlet.progress()

    async def stop(self) -> None:
        self._running.clear()
        for watcher in self._watchers:
            watcher.cancel()
        if self._engine is not None:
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
