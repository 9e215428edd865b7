"""`/v1/models`."""

from typing import Literal

from tailrace_schemas.api.base import Reply


class ModelInfo(Reply):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(Reply):
    object: Literal["list"]
    data: list[ModelInfo]
