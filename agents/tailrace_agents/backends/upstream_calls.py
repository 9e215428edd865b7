"""The `upstream` back end's requests for completions, embeddings, scores, classes and prompt logprobs."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import aiohttp
import orjson

from tailrace_agents.backends.base import Refusal, RunningChoice
from tailrace_agents.backends.common import class_probabilities, prompt_row
from tailrace_agents.backends.vllm_jobs import extra_args, vllm_sampling
from tailrace_runtime.encoding.json_values import dumps
from tailrace_schemas.records.job import Pooling, unpack_floats
from tailrace_schemas.records.model_card import ModelCard
from tailrace_schemas.records.tokens import PromptRow


class UpstreamCalls:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self._session, self._url, self._model = session, url, model

    def completion_body(
        self, generation: RunningChoice, card: ModelCard, grammar: dict[str, str] | None
    ) -> dict[str, Any]:
        return vllm_sampling(generation, card) | {
            "model": generation.adapter or self._model,
            "prompt": [*generation.prompt, *generation.generated],
            "structured_outputs": grammar,
            "vllm_xargs": extra_args(generation),
            "cache_salt": generation.job.cache_salt,
        }

    async def events(self, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        fixed = {"stream": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
        async with self._post("/v1/completions", {"model": self._model} | body | fixed) as answer:
            async for line in answer.content:
                if line.startswith(b"data: {"):
                    event = orjson.loads(line[6:])
                    if "choices" not in event:
                        raise _refusal_of(line[6:], 500)
                    yield event

    async def pooled(self, generation: RunningChoice, pooling: Pooling, card: ModelCard) -> list[float]:
        if card.pooler and card.task == "classify":
            prompt = generation.prompt.tolist()
            answer = await self._ask(
                "/classify", generation, input=prompt, add_special_tokens=False, use_activation=False
            )
            return class_probabilities(answer["data"][0]["probs"], card.pooler, pooling)
        options: dict[str, Any] = {"use_activation": pooling.use_activation}
        if pooling.pairs:
            # Token ids would not tell the server where the document begins.
            query, document = pooling.pairs[generation.choice]
            options["truncate_prompt_tokens"] = len(generation.prompt)
            answer = await self._ask("/v1/score", generation, queries=query, documents=document, **options)
            return [answer["data"][0]["score"]]
        answer = await self._ask(
            "/v1/embeddings",
            generation,
            input=generation.prompt.tolist(),
            add_special_tokens=False,
            dimensions=pooling.dimensions,
            encoding_format="base64",
            endianness="little",
            **options,
        )
        return list(unpack_floats(answer["data"][0]["embedding"]))

    async def prompt_rows(self, generation: RunningChoice) -> list[PromptRow]:
        """Fetch prompt logprobs in a separate request, because vLLM does not stream them."""
        prompt, count = generation.prompt.tolist(), generation.prompt_logprobs
        answer = await self._ask(
            "/v1/completions", generation, prompt=prompt, max_tokens=1, prompt_logprobs=count
        )
        return [
            prompt_row(token, {int(each): (one["logprob"], one["rank"]) for each, one in seen.items()})
            for token, seen in zip(prompt[1:], answer["choices"][0]["prompt_logprobs"][1:], strict=True)
        ]

    async def _ask(self, path: str, generation: RunningChoice, **fields: Any) -> Any:
        body = fields | {"model": generation.adapter or self._model, "cache_salt": generation.job.cache_salt}
        async with self._post(path, body) as answer:
            return orjson.loads(await answer.read())

    @contextlib.asynccontextmanager
    async def _post(self, path: str, body: dict[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._session.post(self._url + path, data=dumps(body), allow_redirects=False) as answer:
            if answer.status != 200:
                raise _refusal_of(await answer.content.read(1 << 16), answer.status)
            yield answer


def _refusal_of(body: bytes, status: int) -> Refusal:
    try:
        error = orjson.loads(body)
        error = error.get("error", error)
        message, param = str(error["message"])[:1000], error.get("param")
        status = error["code"] if isinstance(error.get("code"), int) else status
    except (ValueError, LookupError, TypeError, AttributeError):
        message, param = f"it answered {status}", None
    if status in (400, 422):
        return Refusal(message, param if isinstance(param, str) else None)
    if status in (429, 503):
        return Refusal(f"The upstream is busy: {message}", status=429, code="overloaded")
    # Other errors, such as a wrong key or model, are not the client's fault.
    return Refusal(message, status=502)
