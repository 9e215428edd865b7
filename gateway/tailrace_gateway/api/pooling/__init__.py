"""Embeddings, reranking and scores. Each input is one choice of a single stream, and generates no tokens."""

from functools import partial

from tailrace_gateway.api.common.operations import ApiRequest, Operation
from tailrace_gateway.api.pooling.embeddings import prepare_embeddings
from tailrace_gateway.api.pooling.pairs import PairRequests
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.types import GenerationRequest
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.api.pooling import (
    EmbeddingRequest,
    Embeddings,
    Ranking,
    RerankRequest,
    ScoreRequest,
    Scores,
)


class PoolingApi:
    def __init__(self, settings: StreamSettings, catalog: ModelCatalog) -> None:
        self._prepare_embeddings = partial(prepare_embeddings, catalog=catalog)
        pairs = PairRequests(settings, catalog)
        self._prepare_rerank, self._prepare_score = pairs.prepare_rerank, pairs.prepare_score

    def operations(self) -> list[Operation]:
        return [
            Operation(
                "POST",
                "/v1/embeddings",
                self.create_embeddings,
                Embeddings,
                (EmbeddingRequest,),
                prepare=self._prepare_embeddings,
            ),
            Operation(
                "POST",
                "/v1/rerank",
                self.rerank,
                Ranking,
                (RerankRequest,),
                aliases=("/v2/rerank", "/rerank"),
                prepare=self._prepare_rerank,
            ),
            Operation(
                "POST",
                "/v1/score",
                self.score,
                Scores,
                (ScoreRequest,),
                aliases=("/score",),
                prepare=self._prepare_score,
            ),
        ]

    async def create_embeddings(self, request: ApiRequest) -> GenerationRequest:
        """Turn texts into vectors."""
        return await self._prepare_embeddings(request.body, request.caller)

    async def rerank(self, request: ApiRequest) -> GenerationRequest:
        """Order documents by how well they answer a query."""
        return await self._prepare_rerank(request.body, request.caller)

    async def score(self, request: ApiRequest) -> GenerationRequest:
        """Score pairs of a query and a document."""
        return await self._prepare_score(request.body, request.caller)
