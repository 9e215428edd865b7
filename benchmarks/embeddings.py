"""Embeds short texts through the whole stack, and with the same model called directly.

    python -m benchmarks.embeddings [--texts 2000] [--batch 32] [--rounds 3]

Both use one thread, and take the texts in their order. Exits with 1 below 80% of the direct speed.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import torch
from transformers import AutoModel, AutoTokenizer

from tailrace_agents.backends.script import FILLER
from tests.harness import Broker, Stack
from tests.integration.kinds.samples import EMBEDDER

LEAST_SHARE = 0.8
CLIENTS = 2


def direct(tokenizer, model, batches):
    vectors = []
    for batch in batches:
        inputs = tokenizer(batch, padding=True, return_tensors="pt")
        with torch.inference_mode():
            states = model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        vectors += torch.nn.functional.normalize(states.sum(1)).tolist()
    return vectors


def through_the_stack(client, batches):
    """A request for each batch."""
    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = pool.map(lambda batch: client.embeddings.create(model=EMBEDDER, input=batch), batches)
        return [item.embedding for answer in answers for item in answer.data]


def timed(work, *arguments):
    began = time.monotonic()
    return torch.tensor(work(*arguments)), time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"texts": 2000, "batch": 32, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, rng = parser.parse_args(), random.Random(1)
    texts = [" ".join(rng.choices(FILLER.split(), k=rng.randint(5, 15))) for _ in range(options.texts)]
    batches = [texts[start : start + options.batch] for start in range(0, len(texts), options.batch)]
    torch.set_num_threads(1)
    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)
    shares = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Broker(Path(folder)) as broker,
        Stack(broker.wait_ready(), folder) as stack,
    ):
        stack.add_engine("--engine", "transformers", "--model", EMBEDDER, "--max-num-seqs", options.batch)
        stack.add_pipeline(), stack.add_gateway()
        client = openai.OpenAI(base_url=f"{stack.wait_ready().url}/v1", api_key="none")
        direct(tokenizer, model, batches[:4]), through_the_stack(client, batches[:4])
        for _ in range(options.rounds):
            expected, direct_s = timed(direct, tokenizer, model, batches)
            found, stack_s = timed(through_the_stack, client, batches)
            assert torch.allclose(found, expected, atol=0.001)
            shares.append(direct_s / stack_s)
            print(f"{len(texts) / direct_s:.0f} texts/s directly, {len(texts) / stack_s:.0f} in the stack")
    print(f"Median share: {statistics.median(shares):.0%}")
    return statistics.median(shares) < LEAST_SHARE


if __name__ == "__main__":
    sys.exit(main())
