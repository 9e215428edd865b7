"""The `models` topic: all that a gateway or pipeline needs to know about a model."""

import hashlib
from typing import Any, Literal, TypeAlias

import orjson
from pydantic import Field

from tailrace_schemas.base import Model, Record

Task: TypeAlias = Literal["generate", "embed", "score", "classify"]
# These fields are hashed even at their defaults. Never add to the set, as that changes stored cards' hashes.
_ALWAYS_HASHED = {
    *("v", "tokenizer_json", "chat_templates", "special_tokens", "eos_token_ids", "vocab_size"),
    *("max_model_len", "tool_parser", "reasoning_parser", "sampling_defaults", "vocabulary_subset"),
}


class Pooler(Model):
    """The properties of a model that gives a text a vector, a score or classes, and generates nothing."""

    task: Literal["embed", "score", "classify"]
    size: int = Field(description="The length of the model's result.")
    method: str | None = Field(default=None, description="Pooling: `mean`, `cls`, `last` or `max`.")
    activates: bool = Field(description="Whether embeddings are normalised, or logits become probabilities.")
    dimensions: list[int] | None = Field(
        default=None, description="The sizes to which an embedding may be cut. Empty for any; null for none."
    )
    lowercases: bool = Field(default=False, description="Whether input texts must be lower-cased first.")
    labels: list[str] = Field(default=[], description="A classifier's labels, in the order of its result.")
    is_multi_label: bool = Field(default=False, description="Whether a sigmoid replaces the softmax.")
    harmless_labels: list[str] = Field(default=[], description="The labels that never flag a text.")


class ModelCard(Record):
    """A model's description, published under its content hash. Served names are in heartbeats instead."""

    tokenizer_json: str = Field(description="The text of the model's tokenizer.json.")
    chat_templates: dict[str, str] = Field(
        default={}, description="Jinja sources by name: `default`, and `tool_use` where the model has one."
    )
    special_tokens: dict[str, str] = Field(
        default={}, description="Template variables such as `bos_token` and `eos_token`."
    )
    eos_token_ids: list[int]
    vocab_size: int = Field(description="Valid token ids are below this.")
    max_model_len: int
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    sampling_defaults: dict[str, Any] = Field(
        default={}, description="Defaults from generation_config.json, under the names of request fields."
    )
    template_defaults: dict[str, Any] = Field(
        default={}, description="Variables of the chat template, for requests that do not set them."
    )
    max_tokens_ceiling: int | None = Field(default=None, description="The cap on every answer's tokens.")
    max_logprobs: int = Field(default=20, description="The most alternatives for one token.")
    vocabulary_subset: dict[str, Any] | None = Field(
        default=None, description="A substitute for the tokenizer, in the card of a replayed recording."
    )
    pooler: Pooler | None = None

    @property
    def task(self) -> Task:
        return self.pooler.task if self.pooler else "generate"

    def content_hash(self) -> str:
        """Return the card's hash. Streams move only between engines with one hash, so upgrades must keep it.

        A field outside `_ALWAYS_HASHED` therefore counts only if it differs from its default.
        """
        fields = self.model_dump(exclude_defaults=True) | self.model_dump(include=_ALWAYS_HASHED)
        return hashlib.sha256(orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def too_long(length: int, most: int, card: ModelCard) -> str:
    """Return the error for a long prompt. Agents match these Anthropic and OpenAI phrases to trim history."""
    return (
        f"The prompt is too long: {length} tokens > {most} maximum. "
        f"This model's maximum context length is {card.max_model_len} tokens, the answer included."
    )
