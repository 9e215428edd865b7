"""Two real vLLM engines hand a prompt's cache over through NIXL, on a CPU."""

import contextlib
import itertools
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.harness import get, wait_for
from tests.harness.models import SMALL_MODEL
from tests.harness.programs import needs
from tests.integration.engines import cpu_vllm
from tests.system.faults.audit import gauge

pytestmark = [
    pytest.mark.skipif(not os.environ.get("SLOW_TESTS"), reason="starts two engines; set SLOW_TESTS=1"),
    pytest.mark.timeout(2 * cpu_vllm.START_SECONDS),
]
LOOPBACK = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
NAMES = ("Ada", "Boris", "Chen", "Dara", "Emil", "Fay", "Gus", "Hana")


def prompt(seed):
    """The answer depends on the prompt's start, so a wrong cache would show."""
    rng = random.Random(seed)
    line = ", ".join(f"{rng.choice(NAMES)} {rng.randrange(100)}" for _ in range(30))
    return f"{line}\n{line}\n{line[:30]}"


def vllm_tokens(engine, source):
    """The prompt tokens that vLLM itself says it got from a source."""
    lines = get(f"{engine.url}/metrics")[1].splitlines()
    name = "vllm:prompt_tokens_by_source_total"
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name) and source in line)


def test_split_prefill_gives_one_engines_tokens_even_if_the_prefill_engine_is_lost(new_stack):
    needs("vllm", "nixl")
    flags = ["--engine", "vllm", "--model", SMALL_MODEL, "--served-model-name", "m", *cpu_vllm.FLAGS]
    flags += ["--dtype", cpu_vllm.DTYPE, "--max-model-len", 2048, "--max-num-seqs", 1]
    prefill, decode = (
        new_stack.add_engine(*flags, "--role", role, env=cpu_vllm.ENVIRONMENT | LOOPBACK)
        for role in ("prefill", "decode")
    )
    new_stack.add_pipeline()
    splitting = new_stack.add_gateway("--split-prefill-tokens", 200)
    whole = new_stack.add_gateway("--split-prefill-tokens", 10_000)
    new_stack.wait_ready(cpu_vllm.START_SECONDS)

    def complete(gateway, text, salt, regex=None, **fields):
        client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="x", max_retries=0)
        request = {"model": "m", "prompt": text, "max_tokens": 16, "temperature": 0, "logprobs": 0} | fields
        extra = {"structured_outputs": {"regex": regex}} if regex else {"ignore_eos": True}
        return client.completions.create(**request, extra_body={"cache_salt": salt, **extra})

    def assert_like_one_engine(answer, text, regex=None):
        alone = complete(whole, text, "alone", regex)
        got, expected = answer.choices[0].logprobs, alone.choices[0].logprobs
        assert got.tokens == expected.tokens
        assert got.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-3)
        assert new_stack.metrics_record(alone.id)["prefill_engine"] is None
        record = new_stack.metrics_record(answer.id)
        assert record["prefill_engine"] and (record["attempts"], record["cached_tokens"]) == (1, 0)

    @contextlib.contextmanager
    def between_fence_and_fetch(text):
        """Another stream holds the decode engine's only slot meanwhile."""
        with ThreadPoolExecutor(1) as pool:
            with complete(whole, "Once", "blocker", max_tokens=2000, stream=True) as blocker:
                next(blocker)
                answer = pool.submit(complete, splitting, text, "split")
                wait_for(lambda: gauge(decode, "tailrace_engine_held_choices"), "the hand-over")
                yield
            assert_like_one_engine(answer.result(), text)

    wait_for(lambda: gauge(splitting, "tailrace_live_members") == 5, "the gateway to hear all")
    answer = complete(splitting, prompt(0), "split")
    assert vllm_tokens(decode, "external_kv_transfer") >= answer.usage.prompt_tokens - 1
    assert vllm_tokens(decode, "local_compute") <= 1
    assert_like_one_engine(answer, prompt(0))
    regex = r"( [A-Z][a-z]+ \d\d,){3}"
    assert_like_one_engine(complete(splitting, prompt(3), "split", regex), prompt(3), regex)

    tree = [psutil.Process(prefill.pid), *prefill.descendants()]
    with between_fence_and_fetch(prompt(1)):
        for process in tree:
            process.send_signal(signal.SIGSTOP)
    assert 'hand_overs_total{outcome="stalled"} 1.0' in get(f"{decode.url}/metrics")[1]
    for process in tree:
        process.send_signal(signal.SIGCONT)

    # The gateway avoids an engine that was late, for a moment after it is heard again.
    prefill.wait_ready()
    trials = (complete(splitting, prompt(4), f"trial {number}", max_tokens=1) for number in itertools.count())
    wait_for(lambda: new_stack.metrics_record(next(trials).id)["prefill_engine"], "a hand-over")
    with between_fence_and_fetch(prompt(2)):
        prefill.kill()
    assert 'hand_overs_total{outcome="taken"} 5.0' in get(f"{decode.url}/metrics")[1]
    assert decode.is_ready()
