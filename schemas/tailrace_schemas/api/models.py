"""`/v1/models`."""

from typing import Literal

from pydantic import Field

from tailrace_schemas.api.base import Reply
from tailrace_schemas.records.model_card import Task


class ModelInfo(Reply):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    task: Task
    input_modalities: list[Literal["text", "image"]]
    parent: str | None = Field(description="The model that an adapter is for.")


class ModelList(Reply):
    object: Literal["list"]
    data: list[ModelInfo]
