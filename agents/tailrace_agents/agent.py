"""Handles the records that the `requests` lane holds for this engine."""

import asyncio
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any

from tailrace_agents.backends.base import Backend, Refusal, RunningChoice, SchedulingClass
from tailrace_agents.backends.common import check_length, tokenizer_of
from tailrace_agents.backends.thinking import ThinkingWatch
from tailrace_agents.scheduling.isolation import Isolation
from tailrace_agents.scheduling.runner import ChoiceRunner
from tailrace_agents.transport.jobs import Jobs
from tailrace_agents.transport.reporter import LaneReporter
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import BadRecord, decode, validate
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_schemas.records.ids import member_lane, stream_address
from tailrace_schemas.records.job import TokenIds, unpack_tokens
from tailrace_schemas.records.requests import Abort, Generate, Probe, Retry
from tailrace_schemas.records.tokens import NOT_STARTED, RECORDS_LOST, HandOver

log = logging.getLogger("tailrace.engine")
REMEMBERED_STREAMS = 20_000
# The most jobs whose images are decoded at once. Each API key gets at most one of these readers.
IMAGE_READERS = 2


class Agent:
    def __init__(
        self,
        engine_id: str,
        backend: Backend,
        reporter: LaneReporter,
        cluster: Cluster,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._id, self._backend, self._reporter = engine_id, backend, reporter
        self._runner = ChoiceRunner(engine_id, backend, reporter, spawn)
        self._isolation = Isolation(self._runner, reporter)
        self.scheduler = self._runner.scheduler
        # The last attempt of each stream that was started or cancelled here. Records may come twice.
        self._last_attempts: OrderedDict[str, int] = OrderedDict()
        self._aborted: OrderedDict[str, int] = OrderedDict()
        self._jobs = Jobs(cluster, member_lane(engine_id))
        self._measuring = asyncio.Semaphore(IMAGE_READERS)
        self._measuring_for: defaultdict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        reporter.on_failure = self._abort

    @property
    def busy(self) -> bool:
        return bool(self._reporter.running or self._runner.starting)

    def handle(self, message: WholeRecord) -> None:
        """Handle a record, or raise `BadRecord`. This never waits, so no job holds up an abort."""
        record = decode(message.value)
        match record.get("type"):
            case "generate":
                generate = validate(Generate, record)
                stream_id, lane = generate.opened.id, _lane(generate.opened.id)
                if self._is_new(stream_id, 0):
                    request = {"lane": member_lane(self._id), "offset": message.first}
                    opened = {**record["opened"], "type": "opened", "request": request}
                    opened["model_version"] = self._backend.version_of(generate.opened.model)
                    self._runner.launch(stream_id, 0, lane, self._generate(generate, opened, lane))
            case "retry":
                retry = validate(Retry, record)
                lane = _lane(retry.id)
                if self._is_new(retry.id, retry.attempt):
                    self._abort(retry.id, retry.attempt - 1)
                    self._runner.launch(retry.id, retry.attempt, lane, self._retry(retry, lane))
            case "abort":
                abort = validate(Abort, record)
                self._abort(abort.id, abort.attempt, abort.choice)
            case "probe":
                self._answer_probe(validate(Probe, record))
            case unknown:
                raise BadRecord(f"unknown type {unknown!r:.40}")

    def abandon_all(self) -> None:
        """Forget all choices, so a stopping back end cannot end streams that another engine can resume."""
        self._runner.is_leaving = True
        for generation in list(self._reporter.running):
            self._reporter.forget(generation)

    def _answer_probe(self, probe: Probe) -> None:
        """Fail an attempt that is not running. If it has ended, this counts only if Kafka lost its end."""
        is_here = probe.id in self._reporter.by_stream or probe.id in self._runner.starting
        if not (is_here or self._runner.is_leaving):
            self._reporter.report_failure(probe.id, probe.attempt, _lane(probe.id), RECORDS_LOST)

    def _is_new(self, stream_id: str, attempt: int) -> bool:
        # A stream may run for longer than it is remembered.
        running = [generation.attempt for generation in self._reporter.by_stream.get(stream_id, ())]
        new = attempt > max([self._last_attempts.get(stream_id, -1), *running])
        _remember(self._last_attempts, stream_id, attempt)
        return new

    def _abort(self, stream_id: str, attempt: int, choice: int | None = None) -> None:
        if choice is None:
            _remember(self._aborted, stream_id, attempt)
        for generation in list(self._reporter.by_stream.get(stream_id, ())):
            if generation.attempt <= attempt and choice in (None, generation.choice):
                self._reporter.forget(generation)
                self._backend.abort(generation)

    async def _generate(self, generate: Generate, opened: dict[str, Any], lane: int) -> None:
        self._reporter.frames.draft(lane).before.append(opened)
        if generate.start_by is not None and now_ms() > generate.start_by:
            fields = {"request_id": generate.opened.id, "late_ms": round(now_ms() - generate.start_by)}
            log.warning(
                "A job came too late; unless Kafka was down, check the clocks", extra={"fields": fields}
            )
            raise Refusal(NOT_STARTED.message, status=NOT_STARTED.status, code=NOT_STARTED.code)
        await self._jobs.complete(generate)
        job, running = generate.job, len(self._reporter.running)
        if not generate.opened.queued:
            running -= self.scheduler.queued
        choices = len(job.prompts) * job.n
        # Never refuse a queued response: it has only this stream, and its dispatcher overshoots little.
        if running and running + choices > self._backend.settings.max_queue and not generate.opened.renewed:
            raise Refusal("The engine's queue is full; try again shortly.", status=429, code="overloaded")
        if generations := await self._prepare(generate, 0, lane, dict.fromkeys(range(choices), ())):
            await self._runner.begin(generations, lane)

    async def _retry(self, retry: Retry, lane: int) -> None:
        original = await self._jobs.original_of(retry)
        generated = {choice: unpack_tokens(tokens).tolist() for choice, tokens in retry.generated.items()}
        prepare = partial(self._prepare, original, retry.attempt, lane, generated, retry.hand_over)
        if retry.isolated_tokens:
            await self._isolation.run(retry, lane, prepare)
        elif generations := await prepare():
            await self._runner.begin(generations, lane)

    async def _prepare(
        self,
        request: Generate,
        attempt: int,
        lane: int,
        generated: Mapping[int, Sequence[int]],
        hand_over: HandOver | None = None,
    ) -> list[RunningChoice]:
        """Return the attempt's choices, or an empty list if the attempt was cancelled."""
        opened, job, card = request.opened, request.job, self._backend.card
        tokenizer = await asyncio.to_thread(tokenizer_of, card) if job.thinking else None
        if lacking := sorted(set(opened.needs) - self._backend.features):
            message = f"The stream reached an engine that lacks what it needs: {', '.join(lacking)}."
            raise Refusal(message, status=503, code="no_engine")
        decode_engine = None if attempt else opened.decode_engine
        if self._backend.settings.role == "prefill" and not decode_engine:
            raise Refusal("A whole stream reached a prefill engine.", status=503, code="no_engine")
        prompts = [unpack_tokens(prompt) for prompt in job.prompts]
        if job.images:
            prompts = [await self._measure(request, attempt, lane)]
        if self._runner.is_leaving or attempt <= self._aborted.get(opened.id, -1):
            return []
        adapter = opened.model if opened.model in self._backend.adapters else None
        scheduling = SchedulingClass(opened.key_name, opened.weight, opened.queued)
        generations = []
        for choice, tokens in generated.items():
            watch = ThinkingWatch.of(job, choice, card, tokenizer, tokens) if tokenizer else None
            prompt = prompts[choice // job.n]
            generations.append(
                RunningChoice(opened.id, attempt, choice, job, prompt, tokens, watch, scheduling, adapter)
            )
        if generations:
            # Only a stream of one choice is ever split.
            generations[0].decode_engine, generations[0].hand_over = decode_engine, hand_over
            self._reporter.unread.add(generations)
        return generations

    async def _measure(self, request: Generate, attempt: int, lane: int) -> TokenIds:
        """Return the prompt with its image tokens. The pixels are not kept while the stream waits."""
        job, card = request.job, self._backend.card
        async with self._measuring_for[request.opened.key_name], self._measuring:
            prompt = await self._backend.with_images(job)
        if job.stops_after != "measuring":
            check_length(len(prompt), card)
            job.sampling.max_tokens = min(job.sampling.max_tokens, card.max_model_len - len(prompt))
        self._reporter.measured(request.opened.id, attempt, lane, len(prompt))
        return prompt


def _lane(stream_id: str) -> int:
    if address := stream_address(stream_id):
        return address.tokens_lane
    raise BadRecord(f"not a stream id: {stream_id!r:.80}")


def _remember(attempts: OrderedDict[str, int], stream_id: str, attempt: int) -> None:
    attempts[stream_id] = max(attempt, attempts.get(stream_id, -1))
    if len(attempts) > REMEMBERED_STREAMS:
        attempts.popitem(last=False)
