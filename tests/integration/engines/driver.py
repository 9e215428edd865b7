"""Stands where the engine agent does: runs a back end on a loop of its own, and writes down its reports."""

import asyncio
import itertools
import threading
from array import array
from collections import defaultdict
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from tailrace_agents.backends import choose_backend
from tailrace_agents.backends.base import RunningChoice
from tailrace_agents.model_files import load_card
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.job import Job, Sampling, pack_tokens
from tests.harness import wait_for


@dataclass
class Heard:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    turns: list = field(default_factory=list)  # The turn of the loop in which each token came.
    cached: int = 0
    reason: str | None = None
    failure: object = None


class Driver:
    def __init__(self, **options):
        settings = EngineSettings(**options)
        self.name, backend = choose_backend(settings)
        self.backend = backend(settings, load_card(settings), self)
        self.tokenizer = Tokenizer.from_str(self.backend.card.tokenizer_json)
        self.heard, self.crash, self.signs_of_life = defaultdict(Heard), None, 0
        self._turn, self._numbers = 0, itertools.count()
        self._loop = asyncio.new_event_loop()

    def __enter__(self):
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._call(self.backend.start())
        return self

    def __exit__(self, *_):
        self._call(self.backend.stop())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def ask(self, question):
        system = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
        return self.encode(
            f"{system}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        )

    def text(self, heard):
        return self.tokenizer.decode(heard.tokens)

    def make(self, prompt, generated=(), **options):
        """The choices of a job. Options are those of `Sampling` and `Job`; it is greedy unless told."""
        prompt = array("I", prompt)
        sampling = {name: options.pop(name) for name in list(options) if name in Sampling.model_fields}
        sampling = Sampling(**{"max_tokens": 8, "temperature": 0} | sampling)
        job = Job(prompts=[pack_tokens(prompt)], sampling=sampling, **options)
        name = f"stream-{next(self._numbers)}"
        return [
            RunningChoice(name, int(bool(generated)), choice, job, prompt, generated)
            for choice in range(job.n)
        ]

    def add(self, generations):
        self._call(self.backend.add(generations))
        return generations

    def abort(self, generation):
        async def abort():
            self.backend.abort(generation)

        self._call(abort())

    def finish(self, generation):
        heard = self.heard[generation]
        wait_for(lambda: heard.reason or heard.failure or self.crash, "the generation to end", interval=0.01)
        assert self.crash is None
        return heard

    def run(self, prompt, **options):
        """The one choice, which must end well."""
        (generation,) = self.add(self.make(prompt, **options))
        heard = self.finish(generation)
        assert heard.failure is None
        return heard

    def wait_for_tokens(self, generation, count=1):
        wait_for(lambda: len(self.heard[generation].tokens) >= count, "tokens", interval=0.01)

    # The outlet.

    def tokens(self, generation, token_ids, logprobs=None):
        assert asyncio.get_running_loop() is self._loop
        heard = self.heard[generation]
        assert heard.reason is None
        heard.tokens += token_ids
        heard.logprobs += logprobs or []
        heard.turns += [self._turn] * len(token_ids)
        generation.position += len(token_ids)
        self._loop.call_soon(self._next_turn)

    def _next_turn(self):
        self._turn += 1

    def cached(self, generation, count):
        assert not self.heard[generation].tokens
        self.heard[generation].cached = count

    def end(self, generation, reason):
        self.heard[generation].reason = reason

    def fail(self, generation, failure):
        self.heard[generation].failure = failure

    def progress(self):
        self.signs_of_life += 1

    def crashed(self, error):
        self.crash = error

    async def wait_for_capacity(self):
        pass
