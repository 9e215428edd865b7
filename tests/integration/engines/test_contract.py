"""What every back end owes the agent. Three of the four run a real model, two of them on real vLLM.

`vllm` gets vLLM's Model Runner V1 and `upstream` gets V2, so that two engines cover both.
"""

import contextlib
import json
import math
import multiprocessing
import os
import re
import sys

import jsonschema
import pytest

from tailrace_agents.backends import upstream
from tailrace_agents.backends.base import Refusal
from tailrace_agents.backends.vllm_scheduler import GENERATED_KEY, SCHEDULER
from tailrace_schemas.records.job import Constraint, Tool
from tests.harness import Process, get, wait_for
from tests.harness.models import SMALL_MODEL
from tests.harness.ports import free_port
from tests.harness.programs import needs
from tests.integration.engines import cpu_vllm
from tests.integration.engines.driver import Driver

pytestmark = pytest.mark.timeout(cpu_vllm.START_SECONDS)

EOS = 2
CAPITAL = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
STORY = "Tell me a long story."
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
}


@contextlib.contextmanager
def vllm_serve(folder):
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", SMALL_MODEL, *cpu_vllm.FLAGS]
    command += ["--host", "127.0.0.1", "--port", port, "--api-key", "secret", "--served-model-name", "theirs"]
    command += ["--max-model-len", cpu_vllm.CONTEXT, "--max-num-seqs", 8, "--dtype", cpu_vllm.DTYPE]
    command += ["--scheduler-cls", SCHEDULER]
    with Process(command, folder / "vllm-serve.log", cpu_vllm.V2_ENVIRONMENT) as server:
        server.url = f"http://127.0.0.1:{port}"
        server.wait_until(lambda: get(f"{server.url}/health")[0] == 200, "vLLM", cpu_vllm.START_SECONDS, 0.5)
        yield server


@pytest.fixture(scope="module", params=["script", "transformers", "vllm", "upstream"])
def engine(request, tmp_path_factory):
    name, server = request.param, None
    options = {"model": SMALL_MODEL, "max_model_len": cpu_vllm.CONTEXT, "max_num_seqs": 8}
    needs(*{"script": [], "transformers": ["torch", "transformers"]}.get(name, ["vllm"]))
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        if name == "vllm":
            for variable, value in cpu_vllm.ENVIRONMENT.items():
                patch.setenv(variable, value)
            patch.syspath_prepend(cpu_vllm.FOLDER)
            # vLLM's own handler would split a step of eight streams over four turns of the loop.
            patch.setenv("VLLM_V1_OUTPUT_PROC_CHUNK_SIZE", "2")
            options |= {"engine_args": cpu_vllm.FLAGS, "dtype": cpu_vllm.DTYPE}
        if name == "upstream":
            server = stack.enter_context(vllm_serve(tmp_path_factory.mktemp("upstream")))
            options = {"upstream_url": f"{server.url}/v1", "upstream_api_key": "secret"}
        driver = stack.enter_context(Driver(engine=name, **options))
        driver.server = server
        yield driver


@pytest.fixture
def model(engine):
    if engine.name == "script":
        pytest.skip("the script engine has no model to sample from")
    return engine


@pytest.fixture
def on_vllm(engine):
    if engine.name not in ("vllm", "upstream"):
        pytest.skip("it is about vLLM")
    return engine


def told(engine, text=ANSWER, **options):
    """The script engine is told what the model says of itself."""
    return {"engine_options": {"text": text, **options}} if engine.name == "script" else {}


def endless(engine, **options):
    job = {"max_tokens": 400, "ignore_eos": True, **told(engine, step_ms=10), **options}
    return engine.add(engine.make(engine.ask(STORY), **job))


def test_the_card_has_the_context_length(engine):
    assert engine.backend.card.max_model_len == cpu_vllm.CONTEXT


def test_an_answer_ends_with_its_end_of_sequence_token(engine):
    heard = engine.run(engine.ask(CAPITAL), max_tokens=30, **told(engine))
    assert (heard.tokens, heard.reason, heard.logprobs) == ([*engine.encode(ANSWER), EOS], "stop", [])


def test_max_tokens_cuts_it(engine):
    heard = engine.run(engine.ask(CAPITAL), max_tokens=3, **told(engine))
    assert (engine.text(heard), heard.reason) == ("The capital of", "length")


def test_a_stop_token_ends_it_and_is_included(engine):
    heard = engine.run(engine.ask(CAPITAL), stop_token_ids=engine.encode(" of"), **told(engine))
    assert (engine.text(heard), heard.reason) == ("The capital of", "stop")


def test_min_tokens_holds_the_end_off(engine):
    heard = engine.run(engine.ask(CAPITAL), min_tokens=9, max_tokens=10, **told(engine))
    assert len(heard.tokens) == 10
    assert EOS not in heard.tokens[:9]


def test_ignore_eos_goes_on_to_the_limit(engine):
    heard = engine.run(engine.ask(CAPITAL), ignore_eos=True, max_tokens=10, **told(engine))
    assert (len(heard.tokens), heard.reason) == (10, "length")


def test_a_later_attempt_goes_on_with_the_limits_carried_over(engine):
    prompt, whole = engine.ask(CAPITAL), [*engine.encode(ANSWER), EOS]
    rest = engine.run(prompt, generated=whole[:5], max_tokens=30, min_tokens=6, **told(engine))
    assert (rest.tokens, rest.reason) == (whole[5:], "stop")
    cut = engine.run(prompt, generated=whole[:3], max_tokens=5, **told(engine))
    assert (cut.tokens, cut.reason) == (whole[3:5], "length")


@pytest.mark.parametrize("count", [0, 3])
def test_logprobs(engine, count):
    heard = engine.run(engine.ask(CAPITAL), logprobs=count, max_tokens=2, **told(engine))
    assert len(heard.logprobs) == 2
    for token, (own, likeliest) in zip(heard.tokens, heard.logprobs, strict=True):
        assert -3 < own <= 0
        assert len(likeliest) == (min(count, 1) if engine.name == "script" else count)
        assert likeliest[:1] == [(token, own)][:count]
        assert likeliest == sorted(likeliest, key=lambda pair: -pair[1])
        assert sum(math.exp(value) for _, value in likeliest) <= 1.001


def test_a_newcomer_does_not_wait_and_an_abort_ends_the_work(engine):
    (long,) = endless(engine)
    engine.wait_for_tokens(long, 2)
    assert engine.text(engine.run(engine.ask(CAPITAL), **told(engine))) == ANSWER
    assert engine.heard[long].reason is None

    engine.abort(long)
    engine.abort(long)
    engine.abort(engine.make([1])[0])
    count = len(engine.heard[long].tokens)
    engine.run(engine.ask(CAPITAL), max_tokens=3, **told(engine, step_ms=10))
    assert len(engine.heard[long].tokens) == count
    if engine.name == "vllm":
        wait_for(lambda: not engine.backend._engine.get_num_unfinished_requests())
    if engine.name == "upstream":
        wait_for(lambda: re.search(r"num_requests_running\S* 0\.0", get(f"{engine.server.url}/metrics")[1]))


def test_a_step_is_one_turn_of_the_loop(engine):
    if engine.name == "upstream":
        pytest.skip("each stream has a socket of its own")
    choices = endless(engine, n=5)
    for choice in choices:
        engine.wait_for_tokens(choice, 6)
    for choice in choices:
        engine.abort(choice)
    turns = [set(engine.heard[choice].turns) for choice in choices]
    assert len(set.intersection(*turns)) >= 3


def test_seeds_repeat_and_differ_by_choice(model):
    def sample(**options):
        choices = model.add(model.make(model.ask(STORY), temperature=2, max_tokens=4, **options))
        return [model.finish(choice).tokens for choice in choices]

    assert sample(seed=7) == sample(seed=7) != sample(seed=8)
    first, second = sample(seed=2**63 - 1, n=2)
    assert first != second


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1}], ids=str)
def test_a_narrow_filter_leaves_the_likeliest_token(model, narrow):
    heard = model.run(model.ask(CAPITAL), temperature=2, seed=1, max_tokens=4, **narrow)
    assert model.text(heard) == "The capital of France"


def test_tokens_can_be_favoured_listed_and_banned(model):
    prompt, (cat, dog) = model.ask(CAPITAL), model.encode(" cat dog")
    favoured = model.run(prompt, logit_bias={cat: 100}, max_tokens=2, logprobs=1)
    assert favoured.tokens == [cat, cat]
    assert favoured.logprobs[0][0] < -5, "logprobs are the model's own"
    assert set(model.run(prompt, allowed_token_ids=[cat, dog], max_tokens=3).tokens) <= {cat, dog}
    banned = model.text(model.run(prompt, bad_words=["of France"], max_tokens=4))
    assert banned.startswith("The capital of")
    assert "France" not in banned


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_a_penalty_changes_a_close_choice(model, penalty):
    prompt, (cat, dog) = model.encode(" cat cat"), model.encode(" cat dog")
    seen = model.run([*prompt, cat], max_tokens=1, allowed_token_ids=[cat], logprobs=0).logprobs[0][0]
    other = model.run([*prompt, cat], max_tokens=1, allowed_token_ids=[dog], logprobs=0).logprobs[0][0]
    # Leaves the cat one logit ahead for the second token, and makes it the first in any case.
    options = {"allowed_token_ids": [cat, dog], "logit_bias": {dog: seen - other - 1}, "max_tokens": 2}
    plain, penalised = (model.run(prompt, **options, **extra).tokens for extra in ({}, {penalty: 2}))
    assert plain == [cat, cat]
    assert dog in penalised


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"^[0-9]{3}/[a-c]$"}, r"[0-9]{3}/[a-c]"),
        ({"choice": ["Oslo", "Oslo fjord", 'a "b"']}, r'Oslo|Oslo fjord|a "b"'),
        ({"grammar": 'root ::= "no" | "ja" [0-9]'}, r"no|ja[0-9]"),
        ({"grammar": 'start: "no" | "ja" /[0-9]/'}, r"no|ja[0-9]"),
    ],
    ids=["regex", "choice", "ebnf", "lark"],
)
def test_text_obeys_its_constraint(model, constraint, pattern):
    heard = model.run(model.ask(CAPITAL), constraint=Constraint(**constraint), max_tokens=20)
    assert re.fullmatch(pattern, model.text(heard))
    assert (heard.reason, heard.tokens[-1]) == ("stop", EOS)


def moved_at(model, places, prompt, **job):
    """Return the undisturbed text, once choices that moved at so many places have ended the same way."""
    whole = model.run(prompt, **job)
    cuts = {1 + (len(whole.tokens) - 2) * place // (places - 1) for place in range(places)}
    assert len(cuts) == places
    moved = [model.add(model.make(prompt, whole.tokens[:cut], **job))[0] for cut in cuts]
    for choice in moved:
        rest = model.finish(choice)
        assert ([*choice.generated, *rest.tokens], rest.reason) == (whole.tokens, whole.reason)
    return model.text(whole)


def test_json_and_a_required_call_obey_their_schema_wherever_they_move(model):
    prompt, places = model.encode("The capital of France:"), 10 if os.environ.get("SLOW_TESTS") else 3
    schema = CITY | {
        "properties": {"city": {"enum": ["Paris, France", "Oslo, Norway"]}, "size": {"enum": [1, 2]}}
    }
    schema["required"] = ["city", "size"]
    answer = moved_at(model, places, prompt, constraint=Constraint(json_schema=schema), max_tokens=60)
    jsonschema.validate(json.loads(answer), schema)

    tools = [Tool(name="look_up", parameters=CITY, strict=True)]
    required = Constraint(tools=tools, require_call=True, parallel_calls=False)
    text = moved_at(model, places, prompt, constraint=required, max_tokens=80)
    call = json.loads(re.fullmatch(r"\s*<tool_call>(.*)</tool_call>", text, re.DOTALL)[1])
    assert call["name"] == "look_up"
    jsonschema.validate(call["arguments"], CITY)
    assert model.backend.can_pause(*model.make(prompt, constraint=required))


@pytest.mark.parametrize(
    "options", [{"presence_penalty": 2, "frequency_penalty": 2}, {"seed": 7, "temperature": 1.5}], ids=str
)
def test_penalties_and_a_seed_go_on_after_a_move_or_are_not_paused(model, options):
    prompt = model.encode("Cats, cats, cats, cats,")
    goes_on = model.name != "vllm" or cpu_vllm.ALL_RUN_V2
    # An upstream does not tell its model runner.
    assert model.backend.can_pause(*model.make(prompt, **options)) == (goes_on and model.name != "upstream")
    if goes_on:
        moved_at(model, 3, prompt, ignore_eos=True, max_tokens=12, **options)


def test_a_special_token_cannot_pass_for_text(on_vllm):
    start = on_vllm.encode("<|im_start|>")[0]
    heard = on_vllm.run([1, 5], constraint=Constraint(regex=".{12}"), logit_bias={start: 100}, max_tokens=2)
    assert start not in heard.tokens


def test_a_structural_tag(on_vllm):
    content = {"type": "regex", "pattern": "[0-9]{2}"}
    tag = Constraint(structural_tag={"type": "tag", "begin": "<n>", "content": content, "end": "</n>"})
    assert re.fullmatch("<n>[0-9]{2}</n>", on_vllm.text(on_vllm.run([1, 5], constraint=tag, max_tokens=12)))
    with pytest.raises(Refusal):
        on_vllm.run([1, 5], constraint=Constraint(structural_tag={"type": "nope"}))


def test_free_text_before_a_call_goes_on_under_its_grammar(model):
    constraint = Constraint(tools=[Tool(name="look_up", parameters=CITY, strict=True)])
    heard = model.run(model.ask(CAPITAL), constraint=constraint, generated=model.encode("The capital of"))
    assert model.text(heard) == " France is Paris."


@pytest.mark.parametrize(
    "job",
    [
        {"allowed_token_ids": [*range(1025)]},
        {"stop_token_ids": [*range(10, 138)], "min_tokens": 1},
        {"bad_words": [f"{number} " + "x y " * 60 for number in range(10)]},
    ],
    ids=lambda job: next(iter(job)),
)
def test_what_would_kill_the_gpu_sampler_is_refused(on_vllm, job):
    with pytest.raises(Refusal, match="vLLM takes") as refused:
        on_vllm.run([1, 5], **job)
    assert (refused.value.failure.status, refused.value.failure.param) == (400, next(iter(job)))


def test_a_slow_grammar_fails_alone_and_is_no_hang(on_vllm, monkeypatch):
    impatient = on_vllm.backend.settings.model_copy(update={"grammar_timeout": 0.1})
    monkeypatch.setattr(on_vllm.backend, "settings", impatient)
    monkeypatch.setattr(upstream, "_WATCH_SECONDS", 0.2)
    monkeypatch.setattr(upstream, "_VERDICT_SECONDS", 0.2)
    strings = {f"s{length}": {"type": "string", "maxLength": length} for length in range(88, 100)}
    schema = {"type": "object", "properties": strings, "required": list(strings)}
    before = on_vllm.signs_of_life
    (slow,) = on_vllm.add(on_vllm.make([1, 5], constraint=Constraint(json_schema=schema)))
    failure = on_vllm.finish(slow).failure
    assert (failure.status, "too complex" in failure.message) == (400, True)
    assert on_vllm.signs_of_life > before
    assert on_vllm.text(on_vllm.run(on_vllm.ask(CAPITAL))) == ANSWER


def test_earlier_tokens_that_do_not_fit_the_grammar_fail_their_stream(model):
    job = {"constraint": Constraint(choice=["one two three", "zero"]), "generated": model.encode("two")}
    with contextlib.suppress(Refusal):
        heard = model.finish(*model.add(model.make([1, 5], **job)))
        assert heard.failure and not heard.tokens
    assert model.text(model.run([1, 5], **job | {"generated": model.encode("one")})) == " two three"


@pytest.mark.parametrize(
    ("job", "param"),
    [
        ({"prompt": []}, "prompt"),
        ({"prompt": [10**6]}, "prompt"),
        ({"prompt": [5] * cpu_vllm.CONTEXT}, "prompt"),
        ({"logit_bias": {10**6: 1}}, "logit_bias"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids"),
        ({"logprobs": 500}, "logprobs"),
        ({"top_p": 2, "temperature": 1}, "top_p"),
        ({"engine_options": {"kv_transfer_params": "x"}}, "engine_options"),
        ({"engine_options": {GENERATED_KEY: 1}}, "engine_options"),
        ({"constraint": Constraint(json_schema={"type": "nope"})}, "response_format"),
        ({"constraint": Constraint(json_schema={"type": "string", "pattern": "("})}, "response_format"),
        ({"constraint": Constraint(regex="[a")}, "structured_outputs"),
        ({"constraint": Constraint(grammar="root ::= missing")}, None),
        ({"constraint": Constraint(choice=["a"]), "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_bad_job_is_refused_before_any_token(model, job, param):
    choices = model.make(**{"prompt": [1, 5], "n": 2} | job)
    with pytest.raises(Refusal) as refused:
        model.add(choices)
    assert refused.value.failure.status == 400
    assert param in (None, refused.value.failure.param)
    model.run([1, 5], max_tokens=1)
    assert not any(model.heard[choice].tokens for choice in choices)


def test_a_stream_with_no_token_left_harms_no_other(model):
    (good,) = model.add(model.make(model.ask(CAPITAL)))
    impossible = {"constraint": Constraint(choice=["yes"]), "allowed_token_ids": model.encode(" cat")}
    with contextlib.suppress(Refusal):
        (bad,) = model.add(model.make(model.ask(CAPITAL), **impossible))
        assert model.finish(bad).failure
    assert model.text(model.finish(good)) == ANSWER


def test_a_prefill_is_progress_and_the_context_is_a_limit(model):
    if model.name == "upstream":
        pytest.skip("its progress is polled, and a test's prefill is too short")
    prompt, before = [*range(100, 100 + cpu_vllm.CONTEXT - 2)], model.signs_of_life
    heard = model.run(prompt, max_tokens=50, ignore_eos=True, cache_salt="one")
    assert (len(heard.tokens), heard.reason) == (2, "length")
    assert model.signs_of_life - before > len(heard.tokens)
    if model.name == "vllm":
        assert model.run(prompt[:140], max_tokens=1, cache_salt="one").cached >= 128
        assert model.run(prompt[:140], max_tokens=1, cache_salt="two").cached == 0


def test_death_is_a_crash_and_fails_no_stream(engine):
    """Last, since it ends the engine."""
    if engine.name not in ("vllm", "upstream"):
        pytest.skip("it has no process of its own")
    (running,) = endless(engine)
    engine.wait_for_tokens(running)
    for process in [engine.server] if engine.server else multiprocessing.active_children():
        # An engine core answers SIGTERM by aborting every request.
        process.kill() if engine.server else process.terminate()
    wait_for(lambda: engine.crash, "the crash")
    assert engine.heard[running].failure is None
