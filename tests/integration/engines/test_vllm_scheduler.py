"""Tailrace's scheduler on vLLM's real one, with no model. These tests fail when vLLM's hooks change."""

import json

import pytest

from tailrace_agents.backends.vllm_scheduler import GENERATED_KEY, SCHEDULER
from tests.harness import wait_for
from tests.harness.models import SMALL_MODEL
from tests.harness.programs import needs

needs("vllm")

BLOCK, EOS = 16, 2
PROMPT = list(range(100, 120))
ANSWER = '{"city": "São Paulo", "days": [1, 22, 333]}'
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["São Paulo", "Oslo"]}, "days": {"items": {"type": "integer"}}},
    "required": ["city", "days"],
}


class Core:
    """Stands where vLLM's engine core does, and is told what the model says."""

    def __init__(self, model_config, is_async):
        import torch
        from vllm import config
        from vllm.v1 import kv_cache_interface as kv
        from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
        from vllm.v1.structured_output import StructuredOutputManager

        limits = {"max_model_len": model_config.max_model_len, "is_encoder_decoder": False}
        self.config = config.VllmConfig(
            model_config=model_config,
            device_config=config.DeviceConfig("cpu"),
            cache_config=config.CacheConfig(block_size=BLOCK),
            scheduler_config=config.SchedulerConfig(scheduler_cls=SCHEDULER, **limits),
        )
        self.config.scheduler_config.async_scheduling = is_async
        self.config.cache_config.num_gpu_blocks = 100
        register_all_kvcache_specs(self.config)
        spec = kv.FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
        self.grammars = StructuredOutputManager(self.config)
        self.scheduler = self.config.scheduler_config.get_scheduler_cls()(
            vllm_config=self.config,
            kv_cache_config=kv.KVCacheConfig(100, [], [kv.KVCacheGroupSpec(["layer"], spec)]),
            structured_output_manager=self.grammars,
            block_size=BLOCK,
        )
        self.answer = [*self.grammars.tokenizer.encode(ANSWER, add_special_tokens=False), EOS]

    def add(self, said=(), count=None, max_tokens=99, min_tokens=0):
        """Add a request as the agent sends it, with the limits that are left."""
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams
        from vllm.utils.hashing import sha256
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
        from vllm.v1.request import Request

        sampling = SamplingParams(
            max_tokens=max_tokens - len(said),
            min_tokens=max(min_tokens - len(said), 0),
            stop_token_ids=[EOS],
            structured_outputs=StructuredOutputsParams(json=json.dumps(SCHEMA)),
            extra_args={GENERATED_KEY: len(said) if count is None else count},
        )
        sampling.structured_outputs._backend = "xgrammar"
        init_none_hash(sha256)
        hasher = get_request_block_hasher(BLOCK, sha256)
        self.request = request = Request("id", [*PROMPT, *said], sampling, None, block_hasher=hasher)
        self.grammars.grammar_init(request)
        self.scheduler.add_request(request)
        wait_for(lambda: request.structured_output_request.is_grammar_ready, "the grammar", interval=0.001)

    def step(self, token):
        """Return what the model runner is told of a new request, the mask, and the request's output."""
        from vllm.v1.outputs import ModelRunnerOutput

        plan = self.scheduler.schedule()
        masks = self.scheduler.get_grammar_bitmask(plan)
        ids = list(plan.num_scheduled_tokens)
        told = [
            (new.prompt_token_ids, list(new.prefill_token_ids or ()), new.sampling_params)
            for new in plan.scheduled_new_reqs
        ]
        sampled = ModelRunnerOutput(ids, dict.fromkeys(ids, 0), sampled_token_ids=[[token]] * len(ids))
        (output,) = self.scheduler.update_from_output(plan, sampled)[0].outputs
        return told, masks and hash(masks.grammar_bitmask.tobytes()), output

    def run(self, start=0, **limits):
        """Return the mask, the token and the finish reason of each step, until the request ends."""
        self.add(self.answer[:start], **limits)
        steps = []
        while self.scheduler.has_unfinished_requests():
            _, mask, output = self.step(self.answer[start + len(steps)])
            steps.append((mask, output.new_token_ids, str(output.finish_reason)))
        return steps


@pytest.fixture(scope="module")
def model_config():
    from vllm.config import ModelConfig

    return ModelConfig(SMALL_MODEL, max_model_len=256)


@pytest.fixture
def core(request, model_config, monkeypatch):
    from vllm.config import VllmConfig

    runner, scheduling = request.param.split("-")
    monkeypatch.setattr(VllmConfig, "use_v2_model_runner", runner == "v2")
    return Core(model_config, scheduling == "async")


def on(*kinds):
    return pytest.mark.parametrize("core", kinds, indirect=True)


@on("v1-sync", "v2-sync", "v2-async")
def test_from_every_cut_the_masks_and_the_end_are_those_of_an_undisturbed_request(core):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    assert isinstance(core.scheduler, AsyncScheduler) == core.config.scheduler_config.async_scheduling
    # The earlier output is in the prefix cache from the second run on.
    for max_tokens, reason in [(99, "stop"), (15, "length")]:
        whole = core.run(max_tokens=max_tokens)
        assert (len(whole), whole[-1][-1]) == (min(len(core.answer), max_tokens), reason)
        assert len({mask for mask, *_ in whole}) > 8
        for cut in range(1, len(whole)):
            assert core.run(cut, max_tokens=max_tokens) == whole[cut:]


@on("v2-async")
def test_model_runner_v2_is_told_what_it_is_told_after_a_preemption(core):
    """Its sampler takes the tokens beyond the prompt for output, so penalties and bad words go on."""

    def state():
        own = vars(core.request).items()
        fields = {name: value for name, value in own if isinstance(value, int | list)}
        # These say only where the request is in vLLM's line, and what it has been through.
        for name in ("status", "num_preemptions", "last_sched_seq", "next_decode_eligible_step"):
            del fields[name]
        ((prompt, prefill, sampling),), *_ = core.step(core.answer[15])
        core.scheduler.finish_requests("id", type(core.request.status).FINISHED_ABORTED)
        return fields, prompt, prefill, sampling.max_tokens, sampling.min_tokens

    core.add(min_tokens=18)
    for token in core.answer[:15]:
        core.step(token)
    core.scheduler._preempt_request(core.scheduler.running.pop(), 0)
    preempted = state()
    core.add(core.answer[:15], min_tokens=18)
    assert state() == preempted
    assert preempted[1:] == (PROMPT, PROMPT + core.answer[:15], 99, 18)


@on("v1-sync")
def test_model_runner_v1_gets_the_earlier_output_as_prompt(core):
    core.add(core.answer[:5])
    ((prompt, _, sampling),), *_ = core.step(core.answer[5])
    assert (prompt, sampling.max_tokens) == (PROMPT + core.answer[:5], 94)


@on("v2-async")
def test_bad_input_does_not_end_the_engine_core(core):
    core.add(core.answer[1:5])
    assert str(core.step(EOS)[-1].finish_reason) == "error"
    whole = core.run()
    for count in (-1, len(PROMPT), "3", 2.5, [3]):
        assert core.run(count=count) == whole
