"""A `vllm serve` that the user runs, driven through /v1/completions with token ids both ways."""

import asyncio
import contextlib
import logging
import re
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tailrace_agents.backends.base import Refusal, Reporter, RunningChoice
from tailrace_agents.backends.common import in_thread, token_logprobs
from tailrace_agents.backends.upstream_calls import UpstreamCalls
from tailrace_agents.backends.vllm_config import cache_dtypes
from tailrace_agents.backends.vllm_jobs import BaseVllmBackend
from tailrace_agents.backends.vllm_scheduler import GENERATED_KEY, SCHEDULER
from tailrace_agents.cache.held import RecentPrompts
from tailrace_agents.grammar import StructuralTags
from tailrace_agents.model_files.folders import first_line
from tailrace_agents.model_files.upstream import ask_upstream, upstream_headers, upstream_url
from tailrace_agents.model_files.versions import dtype_name
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.model_card import ModelCard
from tailrace_schemas.records.tokens import TokenLogprobs

log = logging.getLogger(__name__)

# vLLM answers 200 before it checks a request, so a refusal arrives as the first event. A refusal comes at
# once, while a first token may wait in a queue for a long time.
_VERDICT_SECONDS = 3.0
_WATCH_SECONDS = 2.0
# The server does not report its --max-num-seqs. This is the largest of `vllm serve`'s defaults.
_MAX_NUM_SEQS = 1024
_PROBE = aiohttp.ClientTimeout(total=5)
# The first event repeats the prompt's token ids.
_READ_BUFFER = 16 << 20
_BROKEN = (aiohttp.ClientError, TimeoutError)
# The cache fills during a prefill, when no counter moves.
_PROGRESS_METRICS = re.compile(
    rb"^vllm:(?:generation_tokens_total|prompt_tokens_total|kv_cache_usage_perc)\b.*", re.MULTILINE
)
_USUAL_CACHE_TOKENS = 500_000
_SOME_RUNNING = re.compile(rb"^vllm:num_requests_running\{.*\} [1-9]", re.MULTILINE)
_SOME_DEFERRED = re.compile(
    rb'^vllm:num_requests_waiting_by_reason\{.*reason="deferred".*\} [1-9]', re.MULTILINE
)


class UpstreamBackend(BaseVllmBackend):
    def __init__(self, settings: EngineSettings, card: ModelCard, reporter: Reporter) -> None:
        super().__init__(settings, card, reporter)
        self._url = upstream_url(settings)
        self.slots = settings.max_num_seqs or _MAX_NUM_SEQS
        self._streams: dict[RunningChoice, asyncio.Task[None] | None] = {}
        self._got_event = False
        self._obeys_grammars = False
        self._probing = asyncio.Lock()
        self._estimate = RecentPrompts(settings.max_held_tokens or _USUAL_CACHE_TOKENS)
        self.prefixes = self._estimate.held

    async def start(self) -> None:
        served = await in_thread(lambda: ask_upstream(self.settings))
        self.adapters = list(served.adapters)
        if not self.card.pooler:
            self._tags = await in_thread(lambda: StructuralTags(self.card))
        self._session = aiohttp.ClientSession(
            headers=upstream_headers(self.settings) | {"Content-Type": "application/json"},
            # The agent limits the streams. vLLM closes an idle connection after 5 s, so drop it sooner.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
            read_bufsize=_READ_BUFFER,
        )
        self._calls = UpstreamCalls(self._session, self._url, served.names[0])
        try:
            metrics = await self._metrics()
        except _BROKEN as error:
            await self._session.close()
            raise UserError(f"Cannot read {self._url}/metrics: {first_line(error)}.") from None
        # The server reports its cache's dtypes but not its model's, so only our own --dtype can name that.
        dtype = dtype_name(self.settings.dtype)
        self.load_options = cache_dtypes(_labels(metrics, "vllm:cache_config_info"), dtype)
        if dtype != "auto":
            self.load_options["dtype"] = dtype
        self._watcher = asyncio.create_task(self._watch())

    async def add(self, generations: list[RunningChoice]) -> None:
        self.check(generations)
        loop = asyncio.get_running_loop()
        self._streams.update(dict.fromkeys(generations))
        for generation in generations:
            self._estimate.use(generation.prompt_prefixes())
        verdicts: list[asyncio.Future[Refusal | None]] = []
        begun = asyncio.Event()
        try:
            if generations[0].job.constraint:
                await self._check_grammars()
            grammars = await self._grammars(generations)
            for generation in generations:
                if generation in self._streams:
                    verdicts.append(loop.create_future())
                    body = self._calls.completion_body(generation, self.card, grammars.get(generation))
                    relay = self._relay(generation, body, verdicts[-1], begun)
                    self._streams[generation] = asyncio.create_task(relay)
            if verdicts:
                await asyncio.wait(verdicts, timeout=_VERDICT_SECONDS)
            for verdict in verdicts:
                if verdict.done() and (refusal := verdict.result()):
                    raise refusal
        except BaseException:
            for generation in generations:
                self.abort(generation)
            raise
        begun.set()

    async def _relay(
        self,
        generation: RunningChoice,
        body: dict[str, Any],
        verdict: asyncio.Future[Refusal | None],
        begun: asyncio.Event,
    ) -> None:
        async def pass_check() -> None:
            if not verdict.done():
                verdict.set_result(None)
                await begun.wait()

        reason = None
        try:
            if pooling := generation.job.pooling:
                await pass_check()
                self.reporter.pooled(generation, await self._calls.pooled(generation, pooling, self.card))
                return
            if generation.prompt_logprobs is not None:
                rows = await self._calls.prompt_rows(generation)
                await pass_check()
                self.reporter.prompt_logprobs(generation, rows)
                if generation.job.stops_after:
                    return
            async with contextlib.aclosing(self._calls.events(body)) as events:
                async for event in events:
                    await pass_check()
                    reason = self._report(generation, event) or reason
            if reason == "abort":
                # This agent did not abort it. The server aborts all its requests when it gets a signal.
                self.reporter.crashed(ConnectionError(f"The upstream at {self._url} is shutting down."))
                return
            if reason not in ("stop", "length"):
                raise aiohttp.ClientPayloadError(f"it ended the stream with `{reason or 'no reason'}`")
            self.reporter.end(generation, reason)
        except Exception as error:
            refusal = await self._explain(error)
            if not verdict.done():
                verdict.set_result(refusal)
            await begun.wait()
            if refusal:
                self.reporter.fail(generation, refusal.failure)
        finally:
            self._streams.pop(generation, None)
            if not verdict.done():
                verdict.set_result(None)

    def _report(self, generation: RunningChoice, event: dict[str, Any]) -> Any:
        """Report the event's tokens, and return its finish reason if it has one."""
        self._got_event = True
        if not event["choices"]:
            return None
        choice = event["choices"][0]
        if (token_ids := choice.get("token_ids")) is None:
            raise ValueError("it sends no token ids, which vLLM does from 0.10.2")
        if token_ids:
            logprobs = None
            if (count := generation.job.sampling.logprobs) is not None:
                logprobs = _logprobs(token_ids, choice["logprobs"], count)
            self.reporter.tokens(generation, token_ids, logprobs)
        return choice.get("finish_reason")

    async def _explain(self, error: Exception) -> Refusal | None:
        """Return the error's refusal, or None if the server is gone and the stream should move instead."""
        if isinstance(error, Refusal) and error.failure.status < 500:
            return error
        # A dying server drops its streams a moment before its port.
        await asyncio.sleep(0.5)
        if await self._is_gone():
            return None
        return Refusal(f"The upstream failed: {first_line(error)}.", status=502, code="engine_error")

    async def _is_gone(self) -> bool:
        try:
            async with self._session.get(f"{self._url}/health", timeout=_PROBE) as answer:
                if answer.status < 500:
                    return False
                reason = f"/health answers {answer.status}"
        except aiohttp.ClientConnectorError as error:
            reason = first_line(error.os_error)
        except _BROKEN:
            return False  # The server may be busy. A hang shows as a lack of progress.
        self.reporter.crashed(ConnectionError(f"The upstream at {self._url} is gone: {reason}."))
        return True

    async def _check_grammars(self) -> None:
        """Probe with a grammar inside reasoning, which a server with a reasoning parser silently ignores."""
        async with self._probing:
            if self._obeys_grammars:
                return
            prompt, grammar, expected = await asyncio.to_thread(self._tags.probe)
            body = {"prompt": prompt, "max_tokens": len(expected), "structured_outputs": grammar}
            text, token_ids = await self._probe(body)
            if text.strip() == expected:
                # Tailrace's scheduler goes on from these tokens. vLLM's own says the whole text again.
                said = token_ids[:-1]
                moved = {"prompt": prompt + said, "vllm_xargs": {GENERATED_KEY: len(said)}}
                text, token_ids = await self._probe(body | moved)
                self._resumes_grammars = bool(token_ids) and expected not in text
                self._obeys_grammars = True
                if not self._resumes_grammars:
                    log.warning(
                        "A stream that moves here inside a tool call or a constrained answer will fail: "
                        f"start the upstream with --scheduler-cls {SCHEDULER}."
                    )
        if not self._obeys_grammars:
            raise Refusal(
                "The upstream does not enforce grammars: start it without --reasoning-parser, "
                "and with xgrammar or auto as its structured outputs backend."
            )

    async def _probe(self, body: dict[str, Any]) -> tuple[str, list[int]]:
        """Return a completion's text and tokens, which are empty if the server refuses it."""
        try:
            choices = [choice async for event in self._calls.events(body) for choice in event["choices"]]
        except (Refusal, *_BROKEN) as error:
            if not isinstance(error, Refusal) or error.failure.status != 400:
                refusal = await self._explain(error) or Refusal("The upstream is gone.", status=503)
                raise refusal from error
            choices = []
        token_ids = [token for choice in choices for token in choice.get("token_ids") or ()]
        return "".join(choice["text"] for choice in choices), token_ids

    async def _watch(self) -> None:
        """While our streams are silent, use the server's metrics to tell a queue or a prefill from a hang."""
        before = None
        while True:
            self._got_event = False
            await asyncio.sleep(_WATCH_SECONDS)
            if self.adapter_slots is None and len(self.adapters) > 1:
                await self._learn_adapter_slots()
            if self._got_event:
                continue
            if await self._is_gone():
                return
            if self._streams:
                with contextlib.suppress(*_BROKEN):
                    metrics = await self._metrics()
                    now = _PROGRESS_METRICS.findall(metrics)
                    only_compiles = _SOME_DEFERRED.search(metrics) and not _SOME_RUNNING.search(metrics)
                    is_compiling = self._time_grammars(self._streams if only_compiles else (), _WATCH_SECONDS)
                    if is_compiling or (before is not None and now != before):
                        self.reporter.progress()
                    before = now

    async def _metrics(self) -> bytes:
        async with self._session.get(f"{self._url}/metrics", timeout=_PROBE) as answer:
            return await answer.read()

    async def _learn_adapter_slots(self) -> None:
        """Read the server's --max-loras, which its metrics show only after its first step."""
        with contextlib.suppress(*_BROKEN):
            if most := _labels(await self._metrics(), "vllm:lora_requests_info").get("max_lora"):
                self.adapter_slots = int(most)

    def abort(self, generation: RunningChoice) -> None:
        # vLLM aborts a request whose connection closes.
        if task := self._streams.pop(generation, None):
            task.cancel()

    async def stop(self) -> None:
        tasks = [task for task in (self._watcher, *self._streams.values()) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()


def _logprobs(token_ids: list[int], sent: dict[str, Any], count: int) -> list[TokenLogprobs]:
    return [
        token_logprobs(token, {int(k.rpartition(":")[2]): v for k, v in top.items()} | {token: own}, count)
        for token, own, top in zip(token_ids, sent["token_logprobs"], sent["top_logprobs"], strict=True)
    ]


def _labels(metrics: bytes, name: str) -> dict[str, str]:
    line = next((line for line in metrics.splitlines() if line.startswith(f"{name}{{".encode())), None)
    return next(iter(text_string_to_metric_families(line.decode()))).samples[0].labels if line else {}
