"""A back end with the model's tokenizer and no weights, for tests, benchmarks and demos."""

import asyncio
import functools
import math
import random
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tailrace_agents.backends.base import Backend, Refusal, RunningChoice
from tailrace_agents.backends.common import (
    certain_logprobs,
    class_probabilities,
    engine_failure,
    tokenizer_of,
)
from tailrace_agents.backends.images import decode_image
from tailrace_agents.backends.reasoning import after_closer
from tailrace_agents.backends.script_reading import PrefillSimulator
from tailrace_agents.backends.thinking import ThinkingWatch
from tailrace_agents.model_files.adapters import find_adapters
from tailrace_runtime.formats import reasoning_in_force
from tailrace_schemas.records.heartbeats import IMAGES, STRUCTURAL_TAGS
from tailrace_schemas.records.job import Job, TokenIds, unpack_tokens
from tailrace_schemas.records.model_card import Pooler

FILLER = (
    "Below the wheel the water leaves by a narrow channel, and runs on under the willows to the river. "
    "The miller opens the gate at dawn, and shuts it when the last sack is full. "
)
LONG_TEXT = 20_000
PIXELS_PER_TOKEN = 32 * 32
# A hand-over's lease is as long as vLLM's default.
LEASE_S = 30
_FAILURE = engine_failure("The script engine failed, as it was told.")


class ScriptOptions(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    # A list gives each choice its own text.
    text: str | Annotated[list[str], Field(min_length=1)] | None = None
    # These are the texts of a tool loop's turns. The gateway adds the number of this turn.
    turns: Annotated[list[str], Field(min_length=1)] | None = None
    turn: int = Field(default=0, ge=0)
    token_ids: list[Annotated[int, Field(ge=0, lt=1 << 32)]] | None = None
    step_ms: float = Field(default=0, ge=0, le=30_000)
    tokens_per_step: int = Field(default=1, ge=1, le=4096)
    fail_after: int | None = Field(default=None, ge=0, le=1 << 32)


@dataclass(slots=True)
class _Script:
    tokens: list[int]
    ending: Literal["stop", "length", "fail", "pooled"]
    per_step: int
    step_ms: float


class ScriptBackend(Backend):
    features = Backend.features | {STRUCTURAL_TAGS, IMAGES}

    async def start(self) -> None:
        self._tokenizer = await asyncio.to_thread(tokenizer_of, self.card)
        self.adapters = [adapter.name for adapter in await asyncio.to_thread(find_adapters, self.settings)]
        self._encode_short = functools.lru_cache(256)(self._encode)
        self._filler = self._encode(FILLER.rstrip()), self._encode(" " + FILLER.rstrip())
        self._scripts: dict[RunningChoice, _Script] = {}
        # The scripts for each `step_ms`, and the tasks that step them.
        self._batches: dict[float, dict[RunningChoice, _Script]] = {}
        self._clocks: set[asyncio.Task[None]] = set()
        self._reader = PrefillSimulator(self.settings, self.reporter)
        self.prefixes = self._reader.cache.held if self._reader.cache else None

    def check(self, generations: list[RunningChoice]) -> None:
        self._options(generations[0])

    async def with_images(self, job: Job) -> TokenIds:
        prompt = unpack_tokens(job.prompts[0])
        for image in job.images:
            picture = await asyncio.to_thread(decode_image, image)
            prompt.extend([0] * math.ceil(picture.width * picture.height / PIXELS_PER_TOKEN))
        return prompt

    def _options(self, generation: RunningChoice) -> ScriptOptions:
        try:
            options = ScriptOptions.model_validate(generation.job.engine_options)
        except ValidationError as error:
            problem = error.errors()[0]
            param = f"engine_options.{problem['loc'][0]}"
            raise Refusal(f"{param}: {problem['msg']}", param) from None
        if max(options.token_ids or [0]) >= self.card.vocab_size:
            raise Refusal("A token id is outside the vocabulary.", "engine_options.token_ids")
        if options.turns:
            options.text = options.turns[min(options.turn, len(options.turns) - 1)]
        elif options.text is None and options.token_ids is None:
            options.text = self.settings.script_text
        return options

    async def add(self, generations: list[RunningChoice]) -> None:
        options = self._options(generations[0])
        if (first := generations[0]).decode_engine:
            self._reader.enqueue(first, functools.partial(self.reporter.prefilled, first, {}, LEASE_S))
            return
        scripts = {generation: await self._write(generation, options) for generation in generations}
        for generation in generations:
            if generation.prompt_logprobs is not None:
                rows = [[(token, 0.0, 1)] for token in generation.prompt[1:]]
                self.reporter.prompt_logprobs(generation, rows)
        if self._reader.takes_time:
            for generation, script in scripts.items():
                when_read = functools.partial(self._start_after_prefill, generation, script)
                self._reader.enqueue(generation, when_read)
            return
        for generation, script in scripts.items():
            self._reader.look_up(generation)
            self._join_batch(generation, script)
        if not options.step_ms:
            self._step(scripts)

    def abort(self, generation: RunningChoice) -> None:
        self._reader.abort(generation)
        if script := self._scripts.pop(generation, None):
            del self._batches[script.step_ms][generation]

    async def stop(self) -> None:
        self._reader.stop()
        for clock in self._clocks:
            clock.cancel()

    def _start_after_prefill(self, generation: RunningChoice, script: _Script) -> None:
        """Start the output at once, because the step that ends a prefill also gives the first token."""
        self._join_batch(generation, script)
        self._step({generation: script})

    def _join_batch(self, generation: RunningChoice, script: _Script) -> None:
        self._scripts[generation] = script
        if script.step_ms not in self._batches:
            self._batches[script.step_ms] = {}
            clock = asyncio.create_task(self._run_steps(script.step_ms))
            self._clocks.add(clock)
            clock.add_done_callback(self._clocks.discard)
        self._batches[script.step_ms][generation] = script

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    async def _scripted_tokens(self, choice: int, options: ScriptOptions) -> list[int] | None:
        if options.text is None:
            return options.token_ids
        text = options.text if isinstance(options.text, str) else options.text[choice % len(options.text)]
        return (
            await asyncio.to_thread(self._encode, text) if len(text) > LONG_TEXT else self._encode_short(text)
        )

    def _within_budget(self, generation: RunningChoice, scripted: list[int]) -> list[int]:
        """Cut the reasoning at its budget and go on to the answer, as a model does after the closer."""
        watch = ThinkingWatch.of(generation.job, generation.choice, self.card, self._tokenizer)
        row = reasoning_in_force(self.card.reasoning_parser, self.card.tool_parser)
        if not (watch and row and (cut := watch.take(scripted))):
            return scripted
        rest = self._tokenizer.decode(scripted[cut.kept :], skip_special_tokens=False)
        return scripted[: cut.kept] + cut.closer + self._encode((after_closer(row, rest) or rest).lstrip())

    async def _write(self, generation: RunningChoice, options: ScriptOptions) -> _Script:
        """Return the whole output, ended where a real engine would end it."""
        sampling = generation.job.sampling
        if generation.job.pooling:
            return _Script([], "pooled" if options.fail_after is None else "fail", 1, options.step_ms)
        scripted = await self._scripted_tokens(generation.choice, options)
        if scripted and generation.job.thinking:
            scripted = self._within_budget(generation, scripted)
        first, again = self._filler
        endless = scripted is None or sampling.ignore_eos
        tokens = list(scripted if scripted is not None else first)
        wanted = sampling.max_tokens if endless else sampling.min_tokens
        tokens += islice(cycle(again), max(wanted - len(tokens), 0))
        end_of_sequence = [] if sampling.ignore_eos else self.card.eos_token_ids
        tokens += end_of_sequence[:1]
        stops = {*end_of_sequence, *sampling.stop_token_ids}.intersection(tokens[sampling.min_tokens :])
        length = min((tokens.index(stop, sampling.min_tokens) + 1 for stop in stops), default=len(tokens))
        ending: Literal["stop", "length", "fail"] = "stop"
        if length > sampling.max_tokens or (endless and not stops):
            length, ending = sampling.max_tokens, "length"
        if options.fail_after is not None and options.fail_after < length:
            length, ending = options.fail_after, "fail"
        return _Script(tokens[:length], ending, options.tokens_per_step, options.step_ms)

    async def _run_steps(self, step_ms: float) -> None:
        scripts, loop = self._batches[step_ms], asyncio.get_running_loop()
        due = loop.time()
        while scripts:
            # A late step is not made up for, as it would not be on a GPU.
            due = max(due + step_ms / 1000, loop.time())
            await asyncio.sleep(due - loop.time())
            await self.reporter.wait_for_capacity()
            async with self._reader.model_lock:
                self._step(scripts)
        del self._batches[step_ms]

    def _step(self, scripts: dict[RunningChoice, _Script]) -> None:
        report = self.reporter.tokens
        for generation, script in list(scripts.items()):
            end = generation.position + script.per_step
            if tokens := script.tokens[generation.position : end]:
                count = generation.job.sampling.logprobs
                report(generation, tokens, None if count is None else certain_logprobs(tokens, count))
            if end >= len(script.tokens):
                self.abort(generation)
                if script.ending == "fail":
                    self.reporter.fail(generation, _FAILURE)
                elif script.ending == "pooled":
                    self.reporter.pooled(generation, self._vector(generation))
                else:
                    self.reporter.end(generation, script.ending)

    def _vector(self, generation: RunningChoice) -> list[float]:
        """Return numbers that are always the same for the same prompt. Only a classifier's mean anything."""
        assert self.card.pooler and generation.job.pooling
        if self.card.task == "classify":
            logits = self._logits(generation.prompt, self.card.pooler)
            return class_probabilities(logits, self.card.pooler, generation.job.pooling)
        draw = random.Random(generation.prompt.tobytes()).random
        return [draw() for _ in range(generation.job.pooling.dimensions or self.card.pooler.size)]

    def _logits(self, prompt: TokenIds, pooler: Pooler) -> list[float]:
        """Favour the labels that the prompt names. Under a softmax, a harmless one wins if it names none."""
        text, logits = self._tokenizer.decode(prompt.tolist()).casefold(), []
        for label in pooler.labels:
            # Decoding may respell a name, such as `self - harm`, so the label takes the same way.
            name = self._tokenizer.decode(self._encode_short(label)).casefold().strip()
            size = 5.0 if label in pooler.harmless_labels else 10.0
            logits.append(size if name and name in text else -size)
        return logits
