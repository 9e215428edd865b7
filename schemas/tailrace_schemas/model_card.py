"""The `models` topic: all that a gateway or pipeline needs to know about a model."""

import hashlib
from typing import Any

import orjson
from pydantic import Field

from tailrace_schemas.base import Record

# The fields that cards had from the start. Never add to this.
_ALWAYS_HASHED = {
    *("v", "tokenizer_json", "chat_templates", "special_tokens", "eos_token_ids", "vocab_size"),
    *("max_model_len", "tool_parser", "reasoning_parser", "sampling_defaults", "vocabulary_subset"),
}


class ModelCard(Record):
    """Published by an engine under its content hash. It holds no served name: heartbeats carry those."""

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
    max_tokens_ceiling: int | None = Field(default=None, description="No answer is longer, whatever it asks.")
    max_logprobs: int = Field(default=20, description="The most alternatives for one token.")
    vocabulary_subset: dict[str, Any] | None = Field(
        default=None, description="Stands in for the tokenizer in the card of a replayed recording."
    )

    def content_hash(self) -> str:
        """Streams move only between engines with one hash, so an upgrade must not change it.

        A field that a later release adds therefore counts only where it differs from its default.
        """
        fields = self.model_dump(exclude_defaults=True) | self.model_dump(include=_ALWAYS_HASHED)
        return hashlib.sha256(orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]
