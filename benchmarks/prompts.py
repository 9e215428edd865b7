"""What a prompt costs the gateway, and how long it holds up the event loop.

python -m benchmarks.prompts [--template FILE] [--reference]
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from huggingface_hub import hf_hub_download

from tailrace_gateway.prompting import Conversation, Prompter
from tailrace_schemas.records.model_card import ModelCard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TICK_SECONDS = 0.001


def load(template: Path | None, reference: bool) -> Prompter:
    def read(name: str) -> str:
        return Path(hf_hub_download(MODEL, name)).read_text(encoding="utf-8")

    source = (
        template.read_text("utf-8")
        if template
        else json.loads(read("tokenizer_config.json"))["chat_template"]
    )
    card = ModelCard(
        tokenizer_json=read("tokenizer.json"),
        chat_templates={"default": source},
        eos_token_ids=[2],
        vocab_size=49152,
        max_model_len=1 << 20,
    )
    no_fast = mock.patch("tailrace_gateway.prompting.tokenizer.load_fast_tokenizer", return_value=None)
    with no_fast if reference else nullcontext():
        return Prompter(card)


def cases(vocabulary: list[str]) -> Iterator[tuple[str, list[Conversation]]]:
    """The first conversation of each case warms up, and is not timed."""
    rng = random.Random(0)

    def turns(count: int, words: int) -> list[dict[str, str]]:
        roles = ("user", "assistant")
        return [
            {"role": roles[n % 2], "content": " ".join(rng.choices(vocabulary, k=words))}
            for n in range(count)
        ]

    for words, repeats in ((10, 1000), (8000, 100), (128_000, 10), (1_000_000, 3)):
        yield f"new, {words:,} words", [Conversation(turns(1, words)) for _ in range(repeats + 1)]
    history = [*turns(1, 32_000), *turns(82, 20)[1:]]
    yield "next turn after 32,000 words", [Conversation(history[:end]) for end in range(1, 82, 2)]
    history = turns(2021, 50)
    yield "next turn after 2,000 messages", [Conversation(history[:end]) for end in range(2001, 2022, 2)]


async def longest_wait(task: asyncio.Task[object]) -> float:
    """How late a timer on the same loop was, at worst, while the task ran."""
    worst = 0.0
    while not task.done():
        started = time.perf_counter()
        await asyncio.sleep(TICK_SECONDS)
        worst = max(worst, time.perf_counter() - started - TICK_SECONDS)
    return worst


async def measure(prompter: Prompter, conversations: list[Conversation]) -> str:
    times = []

    async def one(conversation: Conversation) -> None:
        started = time.perf_counter()
        await prompter.chat(conversation, None)
        times.append(time.perf_counter() - started)

    waits = [await longest_wait(asyncio.create_task(one(conversation))) for conversation in conversations]
    return f"{statistics.median(times[1:]) * 1e3:.2f} | {statistics.median(waits[1:]) * 1e3:.1f}"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--template", type=Path, help="a chat template to use instead of the model's")
    parser.add_argument("--reference", action="store_true", help="tokenize without fastokens")
    options = parser.parse_args()
    prompter = load(options.template, options.reference)
    tokens = prompter.token_strings(range(300, 9000))
    vocabulary = [token[1:] for token in tokens if re.fullmatch("Ġ[a-z]+", token)]
    print("| Prompt | Median time, ms | Longest delay of the loop, median, ms |\n|---|---|---|")
    for name, conversations in cases(vocabulary):
        print(f"| {name} | {await measure(prompter, conversations)} |")


if __name__ == "__main__":
    asyncio.run(main())
