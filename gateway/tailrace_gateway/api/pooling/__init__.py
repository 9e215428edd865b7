"""Embeddings, scores and classes. Each input is one choice of a single stream, and generates no tokens."""

from tailrace_gateway.api.common.operations import Operation, queueable
from tailrace_gateway.api.pooling.classifying import ClassifierRequests
from tailrace_gateway.api.pooling.embeddings import EmbeddingRequests
from tailrace_gateway.api.pooling.pairs import PairRequests
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.api.pooling import (
    Classifications,
    ClassifyRequest,
    EmbeddingRequest,
    Embeddings,
    ModerationRequest,
    Moderations,
    Ranking,
    RerankRequest,
    ScoreRequest,
    Scores,
)


class PoolingApi:
    def __init__(self, settings: StreamSettings, catalog: ModelCatalog) -> None:
        self._embeddings, self._pairs = EmbeddingRequests(catalog), PairRequests(settings, catalog)
        self._classes = ClassifierRequests(catalog)

    def operations(self) -> list[Operation]:
        embeddings, pairs, classes = self._embeddings, self._pairs, self._classes
        return [
            queueable("/v1/embeddings", embeddings.create_embeddings, Embeddings, EmbeddingRequest),
            queueable("/v1/rerank", pairs.rerank, Ranking, RerankRequest, aliases=("/v2/rerank", "/rerank")),
            queueable("/v1/score", pairs.score, Scores, ScoreRequest, aliases=("/score",)),
            queueable("/classify", classes.classify, Classifications, ClassifyRequest),
            queueable("/v1/moderations", classes.create_moderation, Moderations, ModerationRequest),
        ]
