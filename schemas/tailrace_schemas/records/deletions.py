"""The `deletions` topic: a copy of the deletions in `results`, so lookups need not read all of `results`.

A record whose key is a stream id holds a `Deleted`. The key `coverage` holds a `Coverage`.
"""

from pydantic import Field

from tailrace_schemas.base import Record


class Coverage(Record):
    """A gateway writes this once it has filled a new topic from `results`. The latest one counts."""

    complete: bool = Field(description="Every deletion in `results` is in this topic too.")
