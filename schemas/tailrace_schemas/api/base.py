"""What the bodies of every API have in common, and the limits on them."""

from typing import Annotated, Any, TypeAlias, TypeVar

import orjson
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

MAX_N = 128
MAX_CHOICES = 1024
MAX_TOOLS = 512
MAX_MESSAGES = 65536
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024
MAX_SCHEMA_BYTES = 256 << 10
MAX_INT32 = 2**31 - 1
MAX_INT64 = 2**63 - 1


class Body(BaseModel):
    """Part of a request. Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(extra="ignore", strict=True, allow_inf_nan=False, protected_namespaces=())


class Reply(BaseModel):
    """Part of an answer. It describes what the renderers write, which build no models themselves."""

    model_config = ConfigDict(protected_namespaces=(), defer_build=True)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _writable(value: dict[str, Any]) -> dict[str, Any]:
    try:
        orjson.dumps(value)
    except orjson.JSONEncodeError as error:
        raise ValueError(str(error)) from None
    return value


def _writable_schema(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        return _writable(schema)
    except ValueError:
        return _writable(_rounded(schema))


def _rounded(value: Any) -> Any:
    """Schema generators write bounds beyond 64 bits for unsigned integers. Exact values are never rounded."""
    if isinstance(value, dict):
        return {key: item if key in ("const", "enum") else _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(value) if isinstance(value, int) and MAX_INT64 < abs(value) < 1e308 else value


# JSON has one kind of number, and some clients write 256 as 256.0.
WHOLE = BeforeValidator(_whole)

T = TypeVar("T")
# Stopping at the first bad item keeps a million bad items from costing a million errors.
Items: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
# These two go into Kafka records, where integers have 64 bits.
JsonObject: TypeAlias = Annotated[dict[str, Any], AfterValidator(_writable)]
JsonSchema: TypeAlias = Annotated[dict[str, Any], AfterValidator(_writable_schema)]
Name: TypeAlias = Annotated[str, Field(min_length=1, max_length=256)]
Label: TypeAlias = Annotated[str, Field(max_length=1024)]
TokenId: TypeAlias = Annotated[int, Field(ge=0, le=MAX_INT32)]
TokenLimit: TypeAlias = Annotated[int, Field(ge=1, le=MAX_INT64), WHOLE]
LogprobCount: TypeAlias = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), WHOLE]
StopString: TypeAlias = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stop: TypeAlias = StopString | Annotated[Items[StopString], Field(max_length=MAX_STOPS)]
