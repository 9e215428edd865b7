"""Embeddings, reranking and scores. Each input is a choice of one stream, and gives no token."""

from tailrace_gateway.api.common.operations import Inquiry, Operation
from tailrace_gateway.api.pooling.embeddings import prepare_embeddings
from tailrace_gateway.api.pooling.pairs import prepare_rerank, prepare_score
from tailrace_gateway.types import Order
from tailrace_schemas.api.pooling import (
    EmbeddingRequest,
    Embeddings,
    Ranking,
    RerankRequest,
    ScoreRequest,
    Scores,
)


async def create_embeddings(inquiry: Inquiry) -> Order:
    """Turn texts into vectors."""
    return await prepare_embeddings(inquiry.body, inquiry.caller, inquiry.hub)


async def rerank(inquiry: Inquiry) -> Order:
    """Order documents by how well they answer a query."""
    return await prepare_rerank(inquiry.body, inquiry.caller, inquiry.hub)


async def score(inquiry: Inquiry) -> Order:
    """Score pairs of a query and a document."""
    return await prepare_score(inquiry.body, inquiry.caller, inquiry.hub)


OPERATIONS = [
    Operation("POST", "/v1/embeddings", create_embeddings, Embeddings, (EmbeddingRequest,)),
    Operation("POST", "/v1/rerank", rerank, Ranking, (RerankRequest,), aliases=("/v2/rerank", "/rerank")),
    Operation("POST", "/v1/score", score, Scores, (ScoreRequest,), aliases=("/score",)),
]

__all__ = ["OPERATIONS", "prepare_embeddings", "prepare_rerank", "prepare_score"]
