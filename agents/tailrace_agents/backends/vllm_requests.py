"""Submits a choice to vLLM's AsyncLLM, with its images and its adapter."""

import asyncio
import hashlib
import itertools
from array import array
from typing import Any

from tailrace_agents.backends.base import RunningChoice
from tailrace_agents.backends.images import decode_image
from tailrace_agents.backends.vllm_jobs import extra_args, vllm_sampling
from tailrace_agents.backends.vllm_split import with_hand_over
from tailrace_agents.model_files.adapters import Adapter, adapter_mismatch_error
from tailrace_agents.model_files.folders import first_line
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.job import Job, Pooling, TokenIds, unpack_tokens
from tailrace_schemas.records.model_card import ModelCard

VLLM_TASKS = {"generate": "generate", "embed": "embed", "score": "classify", "classify": "classify"}


class VllmRequests:
    def __init__(self, engine: Any, card: ModelCard) -> None:
        self._engine, self._card = engine, card
        self._numbers = itertools.count()
        self._adapters: dict[str | None, Any] = {None: None}

    async def load_adapter(self, adapter: Adapter, settings: EngineSettings) -> None:
        """Load an adapter at startup, where a failure only raises. During a request it kills the engine."""
        from vllm.lora.request import LoRARequest

        request = LoRARequest(adapter.name, len(self._adapters), str(adapter.folder))
        try:
            await self._engine.add_lora(request)
        except Exception as error:
            raise adapter_mismatch_error(adapter, settings, first_line(error)) from None
        self._adapters[adapter.name] = request

    async def expanded(self, job: Job) -> TokenIds:
        # vLLM's multimodal cache would assume that the engine core has received these images.
        return array("I", (await self._with_images(job, skip_mm_cache=True))["prompt_token_ids"])

    async def submit(self, generation: RunningChoice, grammar: dict[str, str] | None) -> Any:
        """Submit the choice, and return vLLM's collector of its outputs."""
        from vllm.inputs import tokens_input

        job = generation.job
        if job.images:
            prompt = await self._with_images(job)
            prompt["prompt_token_ids"] = [*prompt["prompt_token_ids"], *generation.generated]
        else:
            prompt = tokens_input([*generation.prompt, *generation.generated], cache_salt=job.cache_salt)
        # A client's own priority is never passed to vLLM, where it would overtake other keys' work.
        has_priorities = self._engine.vllm_config.scheduler_config.policy == "priority"
        return await self._engine.add_request(
            f"{generation.stream_id}.{next(self._numbers)}",
            prompt,
            self._pooling(generation, job.pooling) if job.pooling else self._sampling(generation, grammar),
            lora_request=self._adapters[generation.adapter],
            priority=1 if has_priorities and generation.scheduling_class.is_queued else 0,
            # The grammar itself allows for reasoning, so vLLM must apply it from the first token.
            reasoning_ended=True,
        )

    async def _with_images(self, job: Job, *, skip_mm_cache: bool = False) -> Any:
        pictures = [await asyncio.to_thread(decode_image, image) for image in job.images]
        prompt = {
            "prompt_token_ids": unpack_tokens(job.prompts[0]).tolist(),
            "multi_modal_data": {"image": pictures},
            "multi_modal_uuids": {"image": await asyncio.to_thread(_image_cache_keys, job)},
            "cache_salt": job.cache_salt,
        }
        (rendered,) = await self._engine.renderer.render_cmpl_async([prompt], skip_mm_cache=skip_mm_cache)
        return rendered

    def _sampling(self, generation: RunningChoice, grammar: dict[str, str] | None) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        options = vllm_sampling(generation, self._card) | {"extra_args": extra_args(generation)}
        return SamplingParams(
            **with_hand_over(generation, options),
            prompt_logprobs=generation.prompt_logprobs,
            structured_outputs=StructuredOutputsParams(**grammar) if grammar else None,
            output_kind=RequestOutputKind.DELTA,
            detokenize=False,
            skip_clone=True,
        )

    def _pooling(self, generation: RunningChoice, pooling: Pooling) -> Any:
        from vllm.pooling_params import PoolingParams

        extra, length = None, len(generation.prompt)
        # Without the document's range, a cross-encoder silently gives a wrong score.
        has_types = getattr(self._engine.model_config.hf_config, "type_vocab_size", 0) > 1
        if has_types and pooling.document_starts:
            extra = {"compressed_token_type_ids": (pooling.document_starts[generation.choice], length)}
        return PoolingParams(
            task=VLLM_TASKS[self._card.task],
            dimensions=pooling.dimensions,
            use_activation=False if self._card.task == "classify" else pooling.use_activation,
            extra_kwargs=extra,
        )


def _image_cache_keys(job: Job) -> list[str]:
    """Hash each image with the salt, which vLLM's own keys for its processor and encoder caches leave out.

    vLLM treats images with the same key as the same image, so a key must never come from a client.
    """
    return [hashlib.sha256(f"{job.cache_salt}:{image.data}".encode()).hexdigest() for image in job.images]
