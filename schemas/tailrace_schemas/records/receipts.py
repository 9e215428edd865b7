"""The receipt that `tailrace erase` writes. It holds no text and no name."""

from typing import Literal

from pydantic import AwareDatetime, Field

from tailrace_schemas.base import Record


class Receipt(Record):
    format: Literal["tailrace-erasure"] = "tailrace-erasure"
    erased_at: AwareDatetime
    users: list[str] = Field(description="Digests of the users' names.")
    keys: list[str] = Field(description="Digests of the API keys' names.")
    ids: list[str] = Field(description="The streams, files and batches that were deleted.")
    changed: list[str] = Field(description="The files and batches that lost lines.")
    is_gone_from_log: bool = Field(
        default=False, description="No client of Kafka can read the text any more."
    )
    gone_from_disks_by: AwareDatetime | None = Field(default=None, description="For Kafka's brokers.")
    remains: list[str] = Field(description="What erasing does not reach.")
