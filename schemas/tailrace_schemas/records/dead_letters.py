"""The `dead-letters` topic: records that a service could not read."""

from pydantic import Field

from tailrace_schemas.base import Record


class DeadLetter(Record):
    topic: str
    lane: int
    offset: int
    error: str
    size: int = Field(description="Bytes in the original value.")
    value: str = Field(
        description="The first 256 KiB of the original value, in base 64. Empty if it was corrupt."
    )
