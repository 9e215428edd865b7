"""Lets a request name the previous one of its conversation, so that only its new tokens go to Kafka.

Such requests form a chain in one engine's lane, which begins with a whole prompt. A stream that moves needs
all of its chain, so this process's heartbeats keep those records from being trimmed.
"""

import time
from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass

from cachetools import LRUCache

from tailrace_gateway.types import GenerationRequest
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.retention import retention_of
from tailrace_runtime.membership.roster import Roster
from tailrace_schemas.records.cluster import TRIM_REQUEST_PREFIX
from tailrace_schemas.records.job import TokenIds
from tailrace_schemas.records.requests import PromptPrefix
from tailrace_schemas.records.tokens import Opened, Pointer

# A shorter prefix saves less than it would cost to read after a move.
SHORTEST_PREFIX = 1024
# A chain ends at this age, or at half of the retention, and with this many requests.
LONGEST_S, MOST_REQUESTS = 600, 512
REMEMBERED_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class _Chain:
    # This is the record with the whole prompt.
    first: Pointer
    ends_at: float
    requests: int
    # Once later requests have added as many tokens as the first had, the prompt is written whole again.
    tokens_left: int
    last_id: str
    last_offset: int
    last_prompt: bytes


@dataclass(frozen=True, slots=True)
class Link:
    """A request's place in a chain. Without a prefix, it begins one."""

    key: Hashable
    prompt: TokenIds
    chain: _Chain | None = None
    prefix: PromptPrefix | None = None


class PromptChains:
    def __init__(self, registry: Registry, roster: Roster) -> None:
        self._registry, self._roster = registry, roster
        self._chains: LRUCache[Hashable, _Chain] = LRUCache(
            REMEMBERED_BYTES, lambda one: len(one.last_prompt)
        )
        # The open streams that have named a prefix, by id.
        self._links: dict[str, Link] = {}

    def link(self, generation: GenerationRequest, opened: Opened) -> Link | None:
        """Return None for a request that joins no chain. Otherwise, call `release` when its stream ends."""
        prompt = generation.prompts[0]
        fits = (
            len(generation.prompts) == 1
            and SHORTEST_PREFIX <= len(prompt) <= REMEMBERED_BYTES // prompt.itemsize
        )
        # A detached stream may outlive this process, and then nothing would keep its chain.
        if not fits or opened.detached or generation.pooling or not self._may_name_prefixes():
            return None
        users = (opened.user, *opened.other_users, *opened.earlier_users)
        key = (opened.engine, opened.key_name, users, generation.cache_salt, generation.conversation)
        chain = self._chains.get(key)
        if not chain or time.monotonic() > chain.ends_at or chain.requests >= MOST_REQUESTS:
            return Link(key, prompt)
        shared = _shared_tokens(chain.last_prompt, prompt)
        if shared < SHORTEST_PREFIX or len(prompt) - shared > chain.tokens_left:
            return Link(key, prompt)
        link = Link(
            key, prompt, chain, PromptPrefix(id=chain.last_id, offset=chain.last_offset, tokens=shared)
        )
        self._links[opened.id] = link
        return link

    def extend(self, link: Link, opened: Opened) -> None:
        """Let later requests name one that its engine has accepted."""
        request, chain, prompt = opened.request, link.chain, link.prompt
        if not (request and self._may_name_prefixes()):
            return
        last = opened.id, request.offset, prompt.tobytes()
        if chain and link.prefix:
            tokens_left = chain.tokens_left - (len(prompt) - link.prefix.tokens)
            self._chains[link.key] = _Chain(
                chain.first, chain.ends_at, chain.requests + 1, tokens_left, *last
            )
        else:
            lasts_s = min(LONGEST_S, retention_of(self._registry).retention_ms / 2000)
            self._chains[link.key] = _Chain(request, time.monotonic() + lasts_s, 1, len(prompt), *last)

    def release(self, stream_id: str, *, was_lost: bool) -> None:
        if (link := self._links.pop(stream_id, None)) and was_lost:
            self._chains.pop(link.key, None)

    def needed_offsets(self) -> dict[str, int]:
        """Return the oldest record of each lane that an open stream needs, or that a new one may."""
        self._may_name_prefixes()
        now = time.monotonic()
        for key in [key for key, chain in self._chains.items() if now > chain.ends_at]:
            del self._chains[key]
        chains = [*self._chains.values(), *(link.chain for link in self._links.values() if link.chain)]
        firsts = sorted((chain.first for chain in chains), key=lambda first: -first.offset)
        return {str(first.lane): first.offset for first in firsts}

    def _may_name_prefixes(self) -> bool:
        """End all chains while the log is to be trimmed at once, or while this process may go unheard."""
        registry = self._registry
        if (
            retention_of(registry).retention_ms
            and self._roster.is_connected
            and not registry.keys(TRIM_REQUEST_PREFIX)
        ):
            return True
        self._chains.clear()
        return False


def _shared_tokens(earlier: bytes, prompt: TokenIds) -> int:
    """Return how many tokens the two have in common at their start."""
    view = memoryview(prompt)
    lengths = range(1, min(len(prompt), len(earlier) // prompt.itemsize) + 1)
    return bisect_left(lengths, True, key=lambda length: not earlier.startswith(view[:length]))
