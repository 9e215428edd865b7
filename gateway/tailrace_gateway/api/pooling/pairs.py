"""`/v1/rerank` and `/v1/score`: a cross-encoder reads each query together with its document."""

from typing import NamedTuple

from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.generation import strings
from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.api.pooling.generation import Inputs, pooling_generation
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.types import Caller, GenerationRequest
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.api.pooling import PairRequest, RerankRequest, ScoreRequest
from tailrace_schemas.records.job import Pooling, TokenIds


class _Text(NamedTuple):
    text: str
    # `length` counts the whole text's tokens. `tokens` is truncated to the request's own limit.
    length: int
    tokens: TokenIds


class PairRequests:
    def __init__(self, settings: StreamSettings, catalog: ModelCatalog) -> None:
        self._settings = settings
        self._catalog = catalog

    async def rerank(self, body: JsonBody, caller: Caller) -> GenerationRequest:
        """Order documents by how well they answer a query."""
        asked = await body.parse(RerankRequest)
        sent = [asked.documents] if isinstance(asked.documents, str) else asked.documents
        documents = [one if isinstance(one, str) else one.text for one in sent]
        generation = await self._generation("rerank", asked, [asked.query], documents, caller)
        generation.view = {"top_n": asked.top_n or 0}
        if asked.return_documents is not False:
            generation.view["documents"] = documents
        generation.weight += body.weight
        return generation

    async def score(self, body: JsonBody, caller: Caller) -> GenerationRequest:
        """Score pairs of a query and a document."""
        asked = await body.parse(ScoreRequest)
        queries, documents = strings(asked.queries), strings(asked.documents)
        if len(queries) not in (1, len(documents)):
            message = (
                f"There are {len(queries)} queries for {len(documents)} documents. Give one, or one for each."
            )
            raise invalid("queries", message)
        generation = await self._generation("score", asked, queries, documents, caller)
        generation.weight += body.weight
        return generation

    async def _generation(
        self, api: str, asked: PairRequest, queries: list[str], documents: list[str], caller: Caller
    ) -> GenerationRequest:
        model = await self._catalog.model(asked.model, caller.allowed_models, "score")
        inputs, framing = Inputs(asked, model, caller, may_cut=True), model.prompter.framing
        limit, pooling, prompts, text_size = inputs.room(framing.pair_length, texts=2), Pooling(), [], 0

        async def read(text: str, param: str, most: int | None) -> _Text:
            tokens = await inputs.tokens(text, param)
            return _Text(text, len(tokens), tokens[: most or None])

        async def cut(whole: _Text, length: int) -> tuple[str, TokenIds]:
            """Return the truncated text as well as its tokens, since some engines take pairs only as text."""
            kept = inputs.cut(whole.tokens, length)
            return whole.text if len(kept) == whole.length else await model.prompter.decode(kept), kept

        for index, text in enumerate(documents):
            if index < len(queries):
                query = await read(queries[index], "query", asked.max_tokens_per_query)
            document = await read(text, param := f"documents[{index}]", asked.max_tokens_per_doc)
            query_limit = _query_limit(len(query.tokens), len(document.tokens), limit)
            query_text, query_tokens = await cut(query, query_limit)
            document_text, document_tokens = await cut(document, limit - query_limit)
            prompt, document_start = framing.pair(query_tokens, document_tokens)
            prompts.append(inputs.checked(prompt, param))
            pooling.document_starts.append(document_start)
            pooling.pairs.append((query_text, document_text))
            text_size += len(query_text) + len(document_text)
            if text_size > (most := self._settings.max_body_bytes):
                raise invalid(param, f"With their queries, the documents are over {most} characters.")
        generation = pooling_generation(api, f"{api}-", asked, model, prompts, pooling)
        generation.weight += text_size
        return generation


def _query_limit(query: int, document: int, limit: int) -> int:
    """Return the query's token limit. As in transformers, the shorter text gets up to half of the total."""
    return min(query, limit // 2) if query <= document else limit - min(document, limit // 2)
