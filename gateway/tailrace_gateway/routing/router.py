"""Picks the engine that would give a stream its first token soonest. Costs are in prompt tokens."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from hashlib import blake2b
from typing import NamedTuple, Protocol

from tailrace_gateway.errors import ApiError
from tailrace_gateway.routing.caches import Caches
from tailrace_gateway.routing.loads import Loads, capacity, slots
from tailrace_runtime.models.prefixes import BLOCK_TOKENS, NOTICEABLE_TOKENS, held_tokens
from tailrace_schemas.records.heartbeats import Heartbeat

# An uncached token also delays every later request, and evicts another token from the cache.
NEW_TOKEN_COST = 3
# An engine is crowded when its load exceeds the lowest load by this many choices and by this share.
SLACK_CHOICES = 8
SLACK_SHARE = 0.25
# These are the costs of each choice by which an engine is crowded, and of each that must wait for a slot.
CROWDING_COST = 1024
SLOT_COST = 4096
# A hit shorter than this may be a system prompt, which must not draw all conversations into one cache.
COMMON_START_TOKENS = 1024
# Costs count as equal within this share of the prompt's new tokens.
TIE_SHARE = 0.15
# See `_estimate_peer_tokens`.
FOREIGN_SHARE = 0.3
RIVAL_SHARE = 0.5


class Demand(NamedTuple):
    """What routing needs to know about a generation request."""

    choices: int
    prompt_tokens: int
    # The prefix hashes of each prompt.
    prefixes: list[list[int]]
    # This is the same for every turn of a conversation.
    conversation: bytes
    # Whether the client named no conversation. The prompt's start stands in, and many may share that.
    is_anonymous: bool


class Route(NamedTuple):
    # This engine reads the prompt.
    engine: Heartbeat
    cached_tokens: int
    # If `engine` is a prefill engine, it hands the stream over to the engine with this id.
    decode_engine: str | None = None


class Sent(Protocol):
    """A stream on its way to an engine."""

    @property
    def request_offset(self) -> int | None: ...

    @property
    def has_output(self) -> bool: ...


class Router:
    def __init__(
        self, policy: str, loads: Loads, caches: Caches, rank: Callable[[], tuple[int, int]]
    ) -> None:
        """`rank` returns this gateway's index among the gateways that have streams, and their number."""
        self._policy, self._loads, self._caches, self._rank = policy, loads, caches, rank
        # Prefill engines take turns of their own, since one request may pick an engine of each kind.
        self._turns: defaultdict[bool, Iterator[int]] = defaultdict(itertools.count)
        # The long prompts that no cache report includes yet, each with its engine and its uncached tokens.
        self._unreported: dict[Sent, tuple[Heartbeat, int]] = {}

    def with_room(self, engines: list[Heartbeat], demand: Demand) -> list[Heartbeat]:
        loads = ((engine, self._loads.of(engine)) for engine in engines)
        return [engine for engine, load in loads if not load or load + demand.choices <= capacity(engine)]

    def choose(self, engines: list[Heartbeat], demand: Demand) -> Route:
        if not (engines := self.with_room(engines, demand)):
            raise ApiError(429, "Every engine for this model is full; try again shortly.", code="overloaded")
        loads = {engine.id: self._loads.of(engine) for engine in engines}
        engines.sort(key=lambda engine: engine.id)
        cached = {engine.id: self._cached_tokens(engine, demand) for engine in engines}
        key = demand.conversation
        if self._policy == "round-robin":
            engines = [engines[next(self._turns[engines[0].engine_role == "prefill"]) % len(engines)]]
        elif self._policy == "soonest" and any(map(self._caches.of, engines)):
            engines = self._soonest(engines, demand, loads, cached)
            if demand.is_anonymous and demand.prefixes[0]:
                key = demand.prefixes[0][-1].to_bytes(4)
        else:
            crowding = self._crowding(engines, loads)
            engines = [engine for engine in engines if not crowding[engine.id]]
        engine = _pick_by_hash(engines, key)
        return Route(engine, cached[engine.id])

    def note_sent(self, stream: Sent, route: Route, demand: Demand) -> None:
        """Count a long prompt against its engine until a report includes it. Call `forget` at the end."""
        if (new_tokens := demand.prompt_tokens - route.cached_tokens) >= NOTICEABLE_TOKENS:
            self._unreported[stream] = route.engine, new_tokens

    def forget(self, stream: Sent) -> None:
        self._unreported.pop(stream, None)

    def _cached_tokens(self, engine: Heartbeat, demand: Demand) -> int:
        cache = self._caches.of(engine)
        return sum(held_tokens(hashes, cache.held) for hashes in demand.prefixes) if cache else 0

    def _soonest(
        self, engines: list[Heartbeat], demand: Demand, loads: dict[str, int], cached: dict[str, int]
    ) -> list[Heartbeat]:
        """Return the engines that tie for the lowest cost."""
        # Only its cache hit keeps a short anonymous conversation on one engine, so that hit counts.
        is_short = demand.is_anonymous and demand.prompt_tokens < 2 * max(cached.values())
        if max(cached.values()) < COMMON_START_TOKENS and not is_short:
            cached = dict.fromkeys(cached, 0)
        crowding, fewest_new = self._crowding(engines, loads), demand.prompt_tokens - max(cached.values())
        costs = {one.id: NEW_TOKEN_COST * (demand.prompt_tokens - cached[one.id]) for one in engines}
        if self._loads.for_queued_work:
            # Nobody awaits queued work's first token, and no slot should stay empty for the sake of a cache.
            engines = [engine for engine in engines if not crowding[engine.id]]
        else:
            unreported = self._unreported_tokens()
            peer_tokens = self._estimate_peer_tokens(len(engines), fewest_new, unreported.total())
            for engine, others_tokens in zip(engines, peer_tokens, strict=True):
                cache = self._caches.of(engine)
                waiting_for_slots = max(loads[engine.id] + 1 - engine.slots, 0) if engine.slots else 0
                costs[engine.id] += (
                    (cache.unread_tokens if cache else 0)
                    + unreported[engine.id]
                    + others_tokens
                    + CROWDING_COST * crowding[engine.id]
                    + SLOT_COST * waiting_for_slots
                )
        tie = max(TIE_SHARE * fewest_new, NEW_TOKEN_COST * BLOCK_TOKENS)
        limit = min(costs[engine.id] for engine in engines) + tie
        return [engine for engine in engines if costs[engine.id] < limit]

    def _estimate_peer_tokens(self, engines: int, new_tokens: int, unreported: int) -> list[int]:
        """Estimate, for each engine, the prompt tokens that other gateways have just sent it.

        In a burst, gateways do not know of each other's prompts, and would all pick the same idle engines.
        So each gateway prefers its own share of the engines, more strongly the more it has just sent itself.
        """
        if new_tokens < COMMON_START_TOKENS:
            return [0] * engines
        gateway, gateways = self._rank()
        shares = min(engines, gateways)
        guess = int(FOREIGN_SHARE * new_tokens + RIVAL_SHARE * unreported * shares / engines)
        return [0 if engine % shares == gateway % shares else guess for engine in range(engines)]

    def _crowding(self, engines: list[Heartbeat], loads: dict[str, int]) -> dict[str, int]:
        """Return the number of choices by which each engine exceeds the slack."""
        if self._loads.for_queued_work:
            loads = {engine.id: loads[engine.id] - slots(engine) for engine in engines}
        least = min(loads[engine.id] for engine in engines)
        limit = least + max(SLACK_CHOICES, int(SLACK_SHARE * least))
        return {engine.id: max(loads[engine.id] + 1 - limit, 0) for engine in engines}

    def _unreported_tokens(self) -> Counter[str]:
        tokens: Counter[str] = Counter()
        for stream, (engine, new_tokens) in list(self._unreported.items()):
            cache, offset = self._caches.of(engine), stream.request_offset
            if stream.has_output or (cache and offset is not None and offset < cache.requests_offset):
                del self._unreported[stream]
            else:
                tokens[engine.id] += new_tokens
        return tokens


def _pick_by_hash(engines: list[Heartbeat], key: bytes) -> Heartbeat:
    """Pick an engine by rendezvous hashing, so that every gateway picks the same one for a conversation."""
    if len(engines) == 1:
        return engines[0]
    key = blake2b(key).digest()
    return max(engines, key=lambda engine: blake2b(engine.id.encode(), key=key, digest_size=8).digest())
