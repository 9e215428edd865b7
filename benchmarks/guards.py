"""What guards hold back and cost: `python -m benchmarks.guards GITLEAKS_FILE [--litellm PYTHON]`.

All built-in detectors and a gitleaks file's rules read prose and code, a token at a time. PYTHON is an
interpreter that has `litellm[proxy]`, whose content filter then reads the same tokens.
"""

import argparse
import gc
import json
import os
import random
import resource
import statistics
import subprocess
import sysconfig
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from tailrace_pipeline.text.staged import LoopDetector
from tailrace_runtime.guards.file import read_guards
from tailrace_runtime.stages.chain import Chain
from tailrace_schemas.records.guards import Guarding
from tests.harness.models import SMALL_MODEL

DETECTORS = ("card", "email", "iban", "ssn", "ip", "secret", "loop")
STREAM_TOKENS = 1000


def corpora():
    """Returns the documents of each kind, in a fixed random order."""
    manual = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    kinds = {
        "prose": [*(file.read_text() for file in manual), *dict.fromkeys(topics.values())],
        "code": [file.read_text() for file in library],
    }
    return {kind: random.Random(0).sample(texts, len(texts)) for kind, texts in kinds.items()}


def tokenize(tokenizer, documents):
    encoded = tokenizer.encode(text := "\n".join(documents))
    bounds = pairwise([*(start for start, _ in encoded.offsets), len(text)])
    return [text[start:end] for start, end in bounds if start < end], encoded.ids


def streams(rules, tokens, length):
    for start in range(0, len(tokens), length):
        yield Chain(rules.stages(Guarding(rules=list(rules.rules)))), tokens[start : start + length]


def microseconds(rules, tokens, length=STREAM_TOKENS):
    began = time.process_time()
    for chain, stream in streams(rules, tokens, length):
        for token in stream:
            chain.feed_content(token)
        chain.finish("stop")
    return (time.process_time() - began) / len(tokens) * 1e6


def held(rules, tokens):
    lengths = []
    for chain, stream in streams(rules, tokens, STREAM_TOKENS):
        for token in stream:
            chain.feed_content(token)
            lengths.append(chain.held)
    return describe(lengths)


def describe(lengths):
    return (
        f"holds {statistics.mean(lengths):.1f} characters, p99 {statistics.quantiles(lengths, n=100)[-1]:.0f}"
    )


def loop_microseconds(rules, ids):
    feed, began = LoopDetector(rules.rules["loop"].repetition).feed, time.process_time()
    for token in ids:
        feed(token)
    return (time.process_time() - began) / len(ids) * 1e6


def litellm(python, tokens, gitleaks):
    request = json.dumps({"tokens": tokens, "gitleaks": gitleaks and str(gitleaks)})
    command = [python, "-P", Path(__file__).with_name("guards_litellm.py")]
    env = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    done = subprocess.run(command, input=request, env=env, stdout=subprocess.PIPE, text=True, check=True)
    result = json.loads(done.stdout.splitlines()[-1])
    return f"{result['patterns']} patterns, {result['microseconds']:.0f} µs, {describe(result['held'])}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gitleaks", type=Path)
    parser.add_argument("--litellm", metavar="PYTHON")
    args = parser.parse_args()
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
        file.writelines(f'[{name}]\ndetect = "{name}"\n' for name in DETECTORS)
        print(f"[gitleaks]\ngitleaks = '{args.gitleaks.resolve()}'", file=file, flush=True)
        rules = read_guards(Path(file.name))
    tokenizer, parts = Tokenizer.from_pretrained(SMALL_MODEL), {}
    for kind, documents in corpora().items():
        cuts = [0, *(len(documents) * eighths // 8 for eighths in (6, 7, 8))]
        parts[kind] = [tokenize(tokenizer, documents[start:end]) for start, end in pairwise(cuts)]
    # These are a worker's settings.
    gc.freeze()
    gc.set_threshold(20_000, 2, 5)

    for kind, ((first, _), _, _) in parts.items():
        print(f"{kind}, the first {len(first):,} tokens: {microseconds(rules, first):.2f} µs a token")
    for kind, (_, (short, ids), (long, _)) in parts.items():
        print(f"{kind}, {len(short):,} and {len(long):,} new tokens:")
        print(f"  streams of {STREAM_TOKENS:,}: {microseconds(rules, short):.2f} µs")
        print(f"  streams of {10 * STREAM_TOKENS:,}: {microseconds(rules, long, 10 * STREAM_TOKENS):.2f} µs")
        print(f"  the same again: {microseconds(rules, short):.2f} µs")
        print(f"  the loop detector: {loop_microseconds(rules, ids):.2f} µs")
        print(f"  {held(rules, short + long)}")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB, texts included")
    for kind, (_, (short, _), _) in parts.items() if args.litellm else ():
        for length, gitleaks in (
            (10 * STREAM_TOKENS, None),
            (STREAM_TOKENS, None),
            (STREAM_TOKENS, args.gitleaks),
        ):
            print(
                f"LiteLLM, {kind}, a stream of {length:,}: {litellm(args.litellm, short[:length], gitleaks)}"
            )


if __name__ == "__main__":
    main()
