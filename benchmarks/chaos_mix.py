"""What runs beside the chat streams of a chaos run: embeddings over HTTP, and batches of both kinds."""

import contextlib
import itertools
import json
import random
import threading
import time
from collections import Counter, defaultdict

import openai

from tests.harness import wait_for
from tests.harness.calls import CHAT
from tests.integration.api.helpers import openai_client
from tests.integration.dispatch.batches import ENDED, line, results, said, submit

EMBEDDINGS, EMBEDDER_NAME = "/v1/embeddings", "embedder"
TEXTS = [f"Text number {number}." for number in range(50)]
LINES, STEP_MS = 100, 100
# What a client behind a load balancer would send again.
_PASSING = (openai.APIConnectionError, openai.InternalServerError)


class Mix:
    def __init__(self, stack, seed):
        self._stack, self._rng = stack, random.Random(seed)
        self._clients = [openai_client(gateway.url) for gateway in stack.gateways]
        self._vectors = dict(zip(TEXTS, self._embed(TEXTS), strict=True))
        self._stopping, self._batches = False, []
        self.counts, self.problems = Counter(), []
        self._threads = [
            threading.Thread(target=self._guarded, args=[work])
            for work in (self._embeddings, self._batch_loop)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self):
        self._stopping = True
        for thread in self._threads:
            thread.join()

    def audit(self):
        """Each line needs the right result, and one metrics record that completed."""
        bills = defaultdict(set)
        for record in self._stack.values("metrics"):
            if record["status"] == "completed":
                bills[record["batch_id"], record["custom_id"]].add(json.dumps(record))
        for batch in self._batches:
            answers = self._again(lambda client, batch=batch: results(client, batch.output_file_id))
            for name in map(str, range(LINES)):
                if not (name in answers and self._is_right(batch, name, answers[name])):
                    self.problems.append(f"line {name} of {batch.id} is missing or wrong")
                elif len(bills[batch.id, name]) != 1:
                    self.problems.append(f"line {name} of {batch.id} has {len(bills[batch.id, name])} bills")
            self.counts[f"batch lines for {batch.endpoint}"] += LINES

    def _is_right(self, batch, name, answer):
        if batch.endpoint == CHAT:
            return said(answer) == name
        return answer["response"]["body"]["data"][0]["embedding"] == self._vectors[_text(name)]

    def _guarded(self, work):
        try:
            work()
        except Exception as error:
            self.problems.append(repr(error))

    def _again(self, call):
        def attempt():
            with contextlib.suppress(*_PASSING):
                return [call(self._rng.choice(self._clients))]
            self.counts["calls sent again"] += 1

        return wait_for(attempt, "a gateway to answer", timeout=600, interval=0.2)[0]

    def _embed(self, texts):
        options = {"encoding_format": "float", "extra_body": {"engine_options": {"step_ms": STEP_MS}}}
        answer = self._again(
            lambda client: client.embeddings.create(model=EMBEDDER_NAME, input=texts, **options)
        )
        return [item.embedding for item in answer.data]

    def _embeddings(self):
        while not self._stopping:
            texts = self._rng.sample(TEXTS, 4)
            if self._embed(texts) != [self._vectors[text] for text in texts]:
                self.problems.append(f"wrong embeddings for {texts}")
            self.counts["embedding requests"] += 1

    def _batch_loop(self):
        for endpoint in itertools.cycle([CHAT, EMBEDDINGS]):
            if self._stopping:
                return
            self._batches.append(self._run_batch(endpoint))

    def _run_batch(self, endpoint):
        lines = [_line(endpoint, str(number)) for number in range(LINES)]
        batch = self._again(lambda client: submit(client, lines, endpoint))
        give_up_at = time.monotonic() + 600
        while batch.status not in ENDED:
            assert time.monotonic() < give_up_at, f"{batch.id} did not end"
            time.sleep(0.5)
            batch = self._again(lambda client, batch=batch: client.batches.retrieve(batch.id))
        return batch


def _text(name):
    return TEXTS[int(name) % len(TEXTS)]


def _line(endpoint, name):
    if endpoint == CHAT:
        return line(name, prompt=name, step_ms=STEP_MS)
    body = {"model": EMBEDDER_NAME, "input": _text(name), "engine_options": {"step_ms": STEP_MS}}
    return line(name, endpoint, body)
