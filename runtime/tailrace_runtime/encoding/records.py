"""Encodes, decodes and validates Kafka records."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tailrace_runtime.encoding.json_values import dumps, loads
from tailrace_schemas.base import VERSION

M = TypeVar("M", bound=BaseModel)


class BadRecord(Exception):
    """A record that this release cannot read."""


def encode(value: Any) -> bytes:
    return dumps(value.model_dump() if isinstance(value, BaseModel) else value)


def decode(value: bytes) -> dict[str, Any]:
    try:
        record = loads(value)
    except ValueError as error:
        raise BadRecord(f"not JSON: {error}") from None
    if not isinstance(record, dict):
        raise BadRecord("not a JSON object")
    if record.get("v") != VERSION:
        raise BadRecord(f"unknown version {record.get('v')!r:.40}")
    return record


def decode_frame(value: bytes, field: str) -> list[Any]:
    items = decode(value).get(field)
    if not isinstance(items, list):
        raise BadRecord(f"no list of {field}")
    return items


def validate(model: type[M], record: Any) -> M:
    try:
        return model.model_validate(record)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadRecord(f"{model.__name__}.{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
