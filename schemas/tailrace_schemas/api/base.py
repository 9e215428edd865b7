"""The base classes, field types and limits that the bodies of every API share."""

from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_N = 128
MAX_CHOICES = 1024
MAX_TOOLS = 512
MAX_MESSAGES = 65536
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
# A model's engines set its own limit, which is usually 20.
MAX_LOGPROBS = 1024
MAX_LISTED_TOKENS = 1024
MAX_LABEL_LENGTH = 1024
MAX_SCHEMA_BYTES = 256 << 10
MAX_ALL_SCHEMAS_BYTES = 4 << 20
MAX_INT32 = 2**31 - 1
MAX_INT64 = 2**63 - 1


class Body(BaseModel):
    """Part of a request. Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(extra="ignore", strict=True, allow_inf_nan=False, protected_namespaces=())

    def model_post_init(self, context: Any, /) -> None:
        """Run Python code for each model, so a thread that validates a huge body lets the event loop run."""


class Reply(BaseModel):
    """Part of a response. These models only document the output: the renderers do not build them."""

    model_config = ConfigDict(protected_namespaces=(), defer_build=True)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def absent_means(value: Any, description: str | None = None) -> Any:
    """Return a field that is None when absent or null, and whose documented default is `value`."""
    return Field(default=None, description=description, json_schema_extra={"default": value})


def at_most(entries: int) -> BeforeValidator:
    """Limit an object's entries up front. pydantic checks only after making an error for each bad entry."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > entries:
            raise ValueError(f"Object should have at most {entries} entries, not {len(value)}")
        return value

    return BeforeValidator(check)


def _label_or_none(value: Any) -> Any:
    return value[:MAX_LABEL_LENGTH] if isinstance(value, str) else None


# JSON has one kind of number, and some clients write 256 as 256.0.
WHOLE = BeforeValidator(_whole)

T = TypeVar("T")
# Stopping at the first bad item keeps a million bad items from costing a million errors.
Items: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
JsonObject: TypeAlias = dict[str, Any]
JsonSchema: TypeAlias = dict[str, Any]
Name: TypeAlias = Annotated[str, Field(min_length=1, max_length=256)]
Label: TypeAlias = Annotated[str, Field(max_length=MAX_LABEL_LENGTH)]
# This label does not affect the answer, so an invalid value is truncated or dropped, and never refused.
LooseLabel: TypeAlias = Annotated[str | None, BeforeValidator(_label_or_none)]
TokenId: TypeAlias = Annotated[int, Field(ge=0, le=MAX_INT32), WHOLE]
TokenLimit: TypeAlias = Annotated[int, Field(ge=1, le=MAX_INT64), WHOLE]
TokenLimitOrZero: TypeAlias = Annotated[int, Field(ge=0, le=MAX_INT64), WHOLE]
LogprobCount: TypeAlias = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), WHOLE]
StopString: TypeAlias = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stop: TypeAlias = StopString | Annotated[Items[StopString], Field(max_length=MAX_STOPS)]


class UserFields(Body):
    """The fields in which a request may name its end user. `tailrace erase --user` finds each of them."""

    user: Label | None = None
    safety_identifier: LooseLabel = Field(default=None, description="Newer name of `user`.")
    metadata: Any = Field(default=None, description="`metadata.user_id` is another name for `user`.")

    @property
    def users(self) -> list[str]:
        metadata = dict(self.metadata) if isinstance(self.metadata, dict | BaseModel) else {}
        names = (self.user, self.safety_identifier, _label_or_none(metadata.get("user_id")))
        return list(dict.fromkeys(filter(None, names)))
