"""What is handed to vLLM for a job, and what is kept from it. These tests need no vLLM."""

import asyncio
import base64
from array import array
from types import SimpleNamespace

import pytest

from tailrace_agents.backends.base import Refusal, RunningChoice
from tailrace_agents.backends.vllm_jobs import check_for_vllm
from tailrace_agents.backends.vllm_requests import VllmRequests
from tailrace_schemas.records.job import Image, Job, Sampling, pack_tokens
from tailrace_schemas.records.model_card import ModelCard
from tests.integration.kinds.samples import circle

CARD = ModelCard(tokenizer_json="{}", eos_token_ids=[2], vocab_size=100, max_model_len=100)
PROMPT = array("I", [1, 5])


def job(**fields):
    return Job(prompts=[pack_tokens(PROMPT)], sampling=Sampling(max_tokens=4), **fields)


def check(options):
    check_for_vllm([RunningChoice("id", 0, 0, job(engine_options=options), PROMPT)], CARD)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tailrace_generated_tokens", 1),
        ("kv_cache_report_mode", "full"),
        ("kv_transfer_params", {"do_remote_decode": True}),
        ("ec_transfer_params", {}),
        ("diffusion_canvas_length", 10**6),
        ("diffusion_seed_canvas", [1]),
        ("diffusion_pinned", [10**6]),
        ("whitelist_token_ids", [[1]]),
    ],
)
def test_engine_options_that_would_harm_other_callers_are_refused(key, value):
    others = {"ngram_size": 30, "whitelist_token_ids": [7, 8], "for_my_plug_in": {"any": ["thing"]}}
    check(others)
    with pytest.raises(Refusal, match=f"engine_options.{key}") as refused:
        check(others | {key: value})
    assert (refused.value.failure.status, refused.value.failure.param) == (400, "engine_options")


def test_vllm_caches_an_image_under_its_content_and_the_salt():
    def cache_keys(salt, *colours):
        prompts = []

        async def render(given, skip_mm_cache):
            prompts.extend(given)
            return given

        images = [Image(data=base64.b64encode(circle(colour)).decode(), param="image") for colour in colours]
        requests = VllmRequests(SimpleNamespace(renderer=SimpleNamespace(render_cmpl_async=render)), CARD)
        asyncio.run(requests.expanded(job(images=images, cache_salt=salt)))
        assert prompts[0]["cache_salt"] == salt
        return prompts[0]["multi_modal_uuids"]["image"]

    red, blue = cache_keys("ours", "red", "blue")
    assert cache_keys("ours", "blue", "red") == [blue, red]
    assert len({red, blue, *cache_keys("theirs", "red", "blue")}) == 4
