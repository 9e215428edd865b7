"""The request bodies that the API reference offers. None names a model, so each works on any cluster
that serves one model of its task."""

from typing import Any

from pydantic import BaseModel

from tailrace_schemas.api import (
    batches,
    chat,
    completions,
    conversations,
    messages,
    pooling,
    responses,
    teams,
    tokenize,
)

EXAMPLE_TEAM = "example-team"
_QUESTION = "What is a tailrace?"
_TEXTS = ["A weir is a low dam.", "A tailrace carries water away from a wheel."]
_CONVERSATION = {"messages": [{"role": "user", "content": _QUESTION}]}
_MESSAGE = {**_CONVERSATION, "max_tokens": 200}

EXAMPLES: dict[type[BaseModel], dict[str, Any]] = {
    chat.ChatRequest: {**_CONVERSATION, "max_completion_tokens": 200, "stream": False},
    completions.CompletionRequest: {"prompt": "A tailrace is", "max_tokens": 50},
    responses.ResponseRequest: {"input": _QUESTION, "max_output_tokens": 200},
    # The specification demands a model here, so a reader must fill it in.
    responses.CompactRequest: {"model": "a name from GET /v1/models", "input": _QUESTION},
    conversations.ConversationRequest: {"items": _CONVERSATION["messages"]},
    conversations.ConversationUpdate: {"metadata": {"topic": "mills"}},
    conversations.NewItems: {"items": _CONVERSATION["messages"]},
    messages.MessagesRequest: _MESSAGE,
    messages.CountTokensRequest: _CONVERSATION,
    pooling.EmbeddingRequest: {"input": _TEXTS},
    pooling.RerankRequest: {"query": _QUESTION, "documents": _TEXTS},
    pooling.ScoreRequest: {"queries": _QUESTION, "documents": _TEXTS},
    pooling.ClassifyRequest: {"input": _TEXTS},
    pooling.ModerationRequest: {"input": _QUESTION},
    tokenize.TokenizeText: {"prompt": _QUESTION, "return_token_strs": True},
    tokenize.DetokenizeRequest: {"tokens": [40, 41, 42]},
    # No id can be known in advance, so a reader must fill it in.
    batches.BatchRequest: {"input_file_id": "the id from POST /v1/files", "endpoint": "/v1/chat/completions"},
    batches.MessageBatchRequest: {"requests": [{"custom_id": "first", "params": _MESSAGE}]},
    teams.ProjectRequest: {"name": EXAMPLE_TEAM, "settings": {"requests_per_minute": 600}},
    teams.ProjectUpdate: {"settings": {"tokens_per_month": 50_000_000}},
    teams.RateLimitUpdate: {"max_requests_per_1_minute": 600, "max_tokens_per_1_minute": 200_000},
    teams.ModelPermissionsUpdate: {"mode": "deny_list", "model_ids": ["example-model"]},
    teams.SpendLimitUpdate: {"threshold_amount": 10_000, "currency": "USD", "interval": "month"},
    teams.ServiceAccountRequest: {"name": "example-app"},
    teams.ServiceAccountUpdate: {"name": "renamed-app"},
    teams.KeyRequest: {"name": "example-key", "expires_in_seconds": 90 * 86_400},
}
