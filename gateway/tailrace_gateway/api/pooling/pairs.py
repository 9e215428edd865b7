"""`/v1/rerank` and `/v1/score`: a cross-encoder reads each query together with its document."""

from itertools import cycle
from typing import NamedTuple

from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.api.common.orders import strings
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.pooling.orders import Inputs, pooling_order
from tailrace_gateway.offload import offload
from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.types import Caller, Order, ServedModel
from tailrace_schemas.api.pooling import PairRequest, RerankRequest, ScoreRequest
from tailrace_schemas.job import Pooling, TokenIds


class _Text(NamedTuple):
    text: str
    tokens: TokenIds


async def prepare_rerank(body: JsonBody, caller: Caller, hub: Hub) -> Order:
    asked = await offload(body.weight, parse, RerankRequest, body.fields)
    sent = [asked.documents] if isinstance(asked.documents, str) else asked.documents
    documents = [one if isinstance(one, str) else one.text for one in sent]
    order = await _order("rerank", asked, [asked.query], documents, caller, hub)
    order.view = {"top_n": asked.top_n or 0}
    if asked.return_documents is not False:
        order.view["documents"] = documents
    order.weight += body.weight
    return order


async def prepare_score(body: JsonBody, caller: Caller, hub: Hub) -> Order:
    asked = await offload(body.weight, parse, ScoreRequest, body.fields)
    queries, documents = strings(asked.queries), strings(asked.documents)
    if len(queries) not in (1, len(documents)):
        message = (
            f"There are {len(queries)} queries for {len(documents)} documents. Give one, or one for each."
        )
        raise invalid("queries", message)
    order = await _order("score", asked, queries, documents, caller, hub)
    order.weight += body.weight
    return order


async def _order(
    api: str, asked: PairRequest, queries: list[str], documents: list[str], caller: Caller, hub: Hub
) -> Order:
    model = await hub.catalog.model(asked.model, caller.allowed_models, "score")
    inputs, framing, pooling, prompts = Inputs(asked, model, caller), model.prompter.framing, Pooling(), []
    room, text_size = inputs.most - framing.pair_length, 0
    read_queries = []
    for text in queries:
        tokens = await inputs.tokens(text, "query")
        # One that must be cut leaves half of the room to its documents.
        kept = tokens[: asked.max_tokens_per_query or None]
        read_queries.append(
            await _text(model, text, tokens, kept if len(kept) < room else inputs.cut(kept, room // 2))
        )
    for index, (query, text) in enumerate(zip(cycle(read_queries), documents)):
        param = f"documents[{index}]"
        tokens = await inputs.tokens(text, param)
        kept = inputs.cut(tokens[: asked.max_tokens_per_doc or None], room - len(query.tokens))
        prompt, document_start = framing.pair(query.tokens, kept)
        prompts.append(inputs.checked(prompt, param))
        document = await _text(model, text, tokens, kept)
        pooling.document_starts.append(document_start)
        pooling.pairs.append((query.text, document.text))
        if (text_size := text_size + len(query.text) + len(document.text)) > hub.settings.max_body_bytes:
            raise invalid(
                param,
                f"With their queries, the documents are over {hub.settings.max_body_bytes} characters.",
            )
    order = pooling_order(api, f"{api}-", asked, model, prompts, pooling)
    order.weight += text_size
    return order


async def _text(model: ServedModel, text: str, tokens: TokenIds, kept: TokenIds) -> _Text:
    return _Text(text if len(kept) == len(tokens) else await model.prompter.decode(kept), kept)
