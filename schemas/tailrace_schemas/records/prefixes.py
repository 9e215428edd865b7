"""The `prefixes` topic: each engine's cached prefixes and unread prompt tokens, keyed by the engine's id."""

from pydantic import Field

from tailrace_schemas.base import Record


class CacheReport(Record):
    engine: str
    number: int = Field(description="The report's sequence number, which reveals a repeat or a gap.")
    whole: bool = Field(description="`added` is the whole cache, not a change since the last report.")
    added: str = Field(
        description="Hashes of prefixes, packed as prompts are. Each is the CRC-32 of a prompt's token ids "
        "up to a multiple of 128, begun from a hash of its adapter and its salt."
    )
    removed: str
    unread_tokens: int = Field(description="Uncached tokens of waiting prompts, excluding queued work.")
    requests_offset: int = Field(description="`unread_tokens` covers the `requests` lane before this offset.")
