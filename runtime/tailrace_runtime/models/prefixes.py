"""Hashes the prefixes of a prompt, in the same way in gateways and engines.

A prefix's hash is the CRC-32 of its token ids, so it can be extended from any token, whatever the size of a
back end's own blocks. The hash only guides routing: a collision can cost a cache miss, and nothing else.
"""

from bisect import bisect_left
from collections.abc import Container, Sequence
from hashlib import blake2b
from typing import NamedTuple
from zlib import crc32

from tailrace_runtime.encoding.records import encode
from tailrace_schemas.records.job import TokenIds

# Only prefixes whose length is a multiple of this have a hash.
BLOCK_TOKENS = 128
# Fewer prompt tokens than this delay nobody, and are not worth a report.
NOTICEABLE_TOKENS = 512


class Prefix(NamedTuple):
    checksum: int
    length: int

    @classmethod
    def empty(cls, adapter: str | None, cache_salt: str | None) -> "Prefix":
        """Return the empty prefix. Prompts with different adapters or salts share no prefix."""
        seed = blake2b(encode([adapter, cache_salt or None]), digest_size=4).digest()
        return cls(int.from_bytes(seed), 0)

    def extended(self, tokens: TokenIds) -> tuple["Prefix", list[int]]:
        """Return the longer prefix, and the hashes of the blocks that these tokens complete."""
        view, checksum, start, hashes = memoryview(tokens), self.checksum, 0, []
        for end in range(BLOCK_TOKENS - self.length % BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            checksum, start = crc32(view[start:end], checksum), end
            hashes.append(checksum)
        return Prefix(crc32(view[start:], checksum), self.length + len(tokens)), hashes


def prefix_hashes(prompt: TokenIds, adapter: str | None, cache_salt: str | None) -> list[int]:
    """Return the hashes of the blocks that a cache could serve. The last token is never served from cache."""
    if len(prompt) <= BLOCK_TOKENS:
        return []
    _, hashes = Prefix.empty(adapter, cache_salt).extended(prompt)
    return hashes[: (len(prompt) - 1) // BLOCK_TOKENS]


def held_tokens(hashes: Sequence[int], held: Container[int]) -> int:
    """Return how many tokens are cached. Caches evict a prompt from its end, so cached blocks come first."""
    return BLOCK_TOKENS * bisect_left(hashes, True, key=lambda one: one not in held)
