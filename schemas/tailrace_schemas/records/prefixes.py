"""The `prefixes` topic: what engines hold in their caches, and have yet to read. The key is the engine."""

from pydantic import Field

from tailrace_schemas.base import Record


class CacheReport(Record):
    engine: str
    number: int = Field(description="Counts the engine's reports, so that a repeat or a gap shows.")
    whole: bool = Field(description="`added` is all that it holds, and not a change to the last report.")
    added: str = Field(description="Hashes of prefixes, packed as prompts are.")
    removed: str
    unread_tokens: int = Field(description="Of the prompts that wait, less what is cached and queued work.")
    requests_offset: int = Field(description="Those count the records of its `requests` lane before this.")
