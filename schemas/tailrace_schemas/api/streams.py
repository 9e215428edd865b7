"""`/v1/streams`."""

from typing import Literal

from pydantic import Field

from tailrace_schemas.api.base import Reply


class EndedStream(Reply):
    id: str
    object: Literal["stream"]
    status: Literal["cancelled", "completed", "failed"] = Field(description="The stream's final status.")
