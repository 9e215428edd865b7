"""`/v1/embeddings`."""

import asyncio
from array import array
from typing import cast

from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.api.common.sampling import check_token_ids
from tailrace_gateway.api.pooling.generation import Inputs, pooling_generation
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.types import Caller, GenerationRequest, ServedModel
from tailrace_schemas.api.pooling import EmbeddingRequest
from tailrace_schemas.records.job import Pooling


class EmbeddingRequests:
    def __init__(self, catalog: ModelCatalog) -> None:
        self._catalog = catalog

    async def create_embeddings(self, body: JsonBody, caller: Caller) -> GenerationRequest:
        """Turn texts into vectors."""
        asked = await body.parse(EmbeddingRequest)
        model = await self._catalog.model(asked.model, caller.allowed_models, "embed")
        pooling = Pooling(dimensions=_dimensions(asked, model))
        inputs = Inputs(asked, model, caller, may_cut=asked.truncate_prompt_tokens is not None)
        is_single = isinstance(asked.input, str) or not asked.input or isinstance(asked.input[0], int)
        opening = closing = array("I")
        if asked.add_special_tokens is not False:
            opening, closing = model.prompter.framing.opening, model.prompter.framing.closing
        prompts = []
        all_sent = cast(list[str | list[int]], [asked.input] if is_single else asked.input)
        for index, sent in enumerate(all_sent):
            param = "input" if is_single else f"input[{index}]"
            if isinstance(sent, str):
                text = inputs.cut(await inputs.tokens(sent, param), inputs.room(len(opening) + len(closing)))
                prompts.append(inputs.checked(opening + text + closing, param))
            else:
                await asyncio.sleep(0)
                check_token_ids(sent, model.card, param)
                prompts.append(inputs.checked(inputs.cut(array("I", sent), inputs.room()), param))
        generation = pooling_generation("embeddings", "embd-", asked, model, prompts, pooling)
        generation.weight += body.weight
        if asked.encoding_format == "base64":
            generation.view["base64"] = True
        return generation


def _dimensions(asked: EmbeddingRequest, model: ServedModel) -> int | None:
    pooler, wanted = model.card.pooler, asked.dimensions
    assert pooler
    if wanted is None or wanted == pooler.size:
        return None
    if pooler.dimensions is None:
        raise invalid(
            "dimensions", f"This model's embeddings have {pooler.size} dimensions, and cannot be cut."
        )
    if wanted not in (pooler.dimensions or range(pooler.size)):
        possible = ", ".join(map(str, pooler.dimensions)) or f"at most {pooler.size}"
        raise invalid("dimensions", f"For this model, `dimensions` must be {possible}.")
    return wanted
