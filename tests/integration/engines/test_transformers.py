"""Continuous batching, on tiny random models whose arithmetic is exact enough to compare."""

import math
import shutil
import threading

import psutil
import pytest

from tailrace_agents.backends.base import Refusal
from tailrace_agents.model_files.versions import model_version
from tailrace_runtime.errors import UserError
from tests.harness import wait_for
from tests.harness.programs import needs
from tests.integration.engines.driver import Driver

needs("torch", "transformers")

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    # Its convolutions keep a state that cannot be padded.
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
POISON = 777


def make_model(folder, tokenizer_folder, architecture):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    options = SIZES | ARCHITECTURES[architecture] | {"num_key_value_heads": 1, "initializer_range": 0.5}
    config = AutoConfig.for_model(architecture, vocab_size=49156, max_position_embeddings=2048, **options)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder, max_shard_size="4MB")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer_folder / name, folder)
    return model


@pytest.fixture(scope="module")
def llama(tmp_path_factory, script_model):
    folder = tmp_path_factory.mktemp("llama")
    make_model(folder, script_model, "llama")
    return str(folder)


@pytest.fixture(scope="module")
def engine(llama):
    with Driver(engine="transformers", model=llama, max_num_seqs=3) as driver:
        yield driver


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_streams_that_join_and_leave_say_what_generate_says(tmp_path, script_model, architecture):
    import torch

    model = make_model(tmp_path, script_model, architecture)
    jobs = [(range(10, 15), 40), (range(20, 50), 6), (range(100, 400), 12), (range(7, 9), 20)]
    with Driver(engine="transformers", model=str(tmp_path)) as engine:
        running = []
        for prompt, count in jobs:
            running += engine.add(engine.make(prompt, max_tokens=count))
            engine.wait_for_tokens(running[-1])
        heard = [engine.finish(generation).tokens for generation in running]
    for (prompt, count), tokens in zip(jobs, heard, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
        assert tokens == expected[0, len(prompt) :].tolist()


def test_a_seeded_stream_goes_on_as_it_would_have(engine):
    options = {"temperature": 3, "seed": 5, "frequency_penalty": 2, "allowed_token_ids": [*range(10, 16)]}
    whole = engine.run([5, 6], max_tokens=16, **options).tokens
    assert len(set(whole)) > 2
    assert engine.run([5, 6], max_tokens=16, generated=whole[:7], **options).tokens == whole[7:]


@pytest.mark.parametrize("fault", ["raises", "gives nan"])
def test_a_stream_that_breaks_the_model_harms_no_other(engine, monkeypatch, fault):
    model = engine.backend._scheduler._model
    run = model.run

    def faulty(tokens, *others):
        poisoned = tokens[:, -1] == POISON
        if fault == "raises" and poisoned.any():
            raise RuntimeError("out of memory")
        logits, cache = run(tokens, *others)
        return logits.masked_fill(poisoned[:, None, None], math.nan), cache

    expected = engine.run([5, 6], max_tokens=150).tokens
    monkeypatch.setattr(model, "run", faulty)
    (good,) = engine.add(engine.make([5, 6], max_tokens=150))
    (bad,) = engine.add(engine.make([7], allowed_token_ids=[POISON]))
    assert engine.finish(bad).failure.code == "engine_error"
    assert engine.finish(good).tokens == expected


def watch_batches(engine, monkeypatch, fails=lambda rows: False):
    """The rows and the length of every step from now on."""
    import torch

    model, shapes = engine.backend._scheduler._model, []
    run = model.run

    def watched(tokens, mask, *others):
        if fails(len(tokens)):
            raise torch.OutOfMemoryError("out of memory")
        shapes.append(tuple(mask.shape))
        return run(tokens, mask, *others)

    monkeypatch.setattr(model, "run", watched)
    return shapes


def run_together(engine, count, length):
    choices = engine.add(engine.make([5, 6], n=count, max_tokens=length, ignore_eos=True))
    return [engine.finish(choice).tokens for choice in choices]


def test_streams_batch_again_after_memory_ran_out(engine, monkeypatch):
    (expected,) = run_together(engine, 1, 40)
    failures = iter([True])
    shapes = watch_batches(engine, monkeypatch, lambda rows: rows == 3 and next(failures, False))
    assert run_together(engine, 3, 40) == [expected] * 3
    assert next(failures, None) is None
    assert sum(rows == 3 for rows, _ in shapes) > 20


def test_a_batch_that_never_fits_is_seldom_tried(engine, monkeypatch):
    (expected,), tries = run_together(engine, 1, 100), []
    watch_batches(engine, monkeypatch, lambda rows: rows > 1 and not tries.append(rows))
    assert run_together(engine, 2, 100) == [expected] * 2
    assert 1 < len(tries) <= 5


def test_streams_are_admitted_by_their_tokens(llama, monkeypatch):
    with Driver(engine="transformers", model=llama, max_held_tokens=400) as engine:
        shapes = watch_batches(engine, monkeypatch)
        run_together(engine, 40, 8)
        assert max(rows for rows, _ in shapes) == 40
        shapes.clear()
        (expected, *others) = run_together(engine, 3, 150)
        assert max(rows for rows, _ in shapes) == 2 and others == [expected] * 2

        # Streams that write more than was expected give way, and lose nothing. A lone one has no limit.
        monkeypatch.setattr("tailrace_agents.backends.transformers.groups.EXPECTED_TOKENS", 10)
        shapes.clear()
        assert run_together(engine, 4, 150) == [expected] * 4
        assert 380 < max(rows * length for rows, length in shapes) <= 404
        assert len(run_together(engine, 1, 420)[0]) == 420


def test_a_model_that_always_fails_is_a_crash(llama, monkeypatch):
    with Driver(engine="transformers", model=llama) as engine:
        monkeypatch.setattr(engine.backend._scheduler._model, "run", lambda *_: 1 / 0)
        (generation,) = engine.add(engine.make([5]))
        assert isinstance(wait_for(lambda: engine.crash), ZeroDivisionError)
        assert engine.heard[generation].failure is None


def test_a_long_step_shows_progress_until_it_hangs(engine):
    from torch.nn.modules.module import register_module_forward_pre_hook

    may_hurry, hangs, has_hung = threading.Event(), threading.Event(), threading.Event()

    def dawdle(*_):
        if hangs.is_set():
            has_hung.set()
            may_hurry.wait()
        may_hurry.wait(0.06)

    before = engine.signs_of_life
    with register_module_forward_pre_hook(dawdle):
        try:
            (generation,) = engine.add(engine.make([5, 6], max_tokens=500, ignore_eos=True))
            engine.wait_for_tokens(generation)
            # The step's end gives one sign, and its layers give the others.
            assert engine.signs_of_life - before > 5
            hangs.set()
            has_hung.wait()
            engine.abort(engine.make([1])[0])  # When this returns, the loop has heard all earlier signs.
            before = engine.signs_of_life
            # Requests that keep arriving must not hide the hang.
            late = [engine.add(engine.make([7]))[0] for _ in range(20)]
            assert engine.signs_of_life == before
        finally:
            may_hurry.set()
    for one in (generation, *late):
        engine.abort(one)


def test_a_slow_preparation_shows_progress(engine, monkeypatch):
    """The images of one request can take long to decode and to scale."""
    engine.run([5], max_tokens=2)  # When this ends, so has the work of earlier tests.
    prepare, before = engine.backend._prepare, engine.signs_of_life

    def slow(generations):
        wait_for(lambda: sum(range(100_000)) and engine.signs_of_life > before + 2, "progress", interval=0)
        return prepare(generations)

    monkeypatch.setattr(engine.backend, "_prepare", slow)
    assert len(engine.run([5], max_tokens=2).tokens) == 2


def test_the_version_follows_the_type_that_the_model_runs_in(llama):
    def version(dtype):
        with Driver(engine="transformers", model=llama, dtype=dtype) as engine:
            return model_version(engine.backend.settings, engine.backend.load_options)

    assert version("auto") == version("float") != version("bfloat16")


def test_the_room_for_tokens_is_within_a_containers_limit(llama, tmp_path, monkeypatch):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr("tailrace_agents.backends.transformers.loading._MEMORY_LIMITS", [limit])

    def room(text):
        limit.write_text(f"{text}\n")
        with Driver(engine="transformers", model=llama) as engine:
            # A token takes 16 floats as key and as value, in each of two layers.
            return engine.backend._scheduler._model.capacity * 256

    assert room("max") > 100e6
    assert 0 < room(psutil.Process().memory_info().rss + 200_000_000) < 100e6


def test_engine_options_are_refused(engine):
    with pytest.raises(Refusal, match="takes no engine_options"):
        engine.run([5], engine_options={"text": "Hello"})


def test_mistakes_at_start(llama, script_model):
    with (
        pytest.raises(UserError, match="has no weights"),
        Driver(engine="transformers", model=str(script_model)),
    ):
        pass
    with (
        pytest.raises(UserError, match="Unknown --dtype int3"),
        Driver(engine="transformers", model=llama, dtype="int3"),
    ):
        pass
