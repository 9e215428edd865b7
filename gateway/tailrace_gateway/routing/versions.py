"""Splits conversations by weight: among a route's targets, and among the versions of one model name."""

import math
import secrets
from collections import Counter
from collections.abc import Mapping
from hashlib import blake2b
from typing import NamedTuple, TypeVar

from tailrace_schemas.records.heartbeats import Heartbeat

Side = TypeVar("Side", bound=tuple[str | None, ...])


class Variant(NamedTuple):
    """Engines of one variant give the same answers, so routing may pick any of them."""

    model_hash: str | None
    version: str | None


def choose_variant(name: str, engines: list[Heartbeat], conversation: str | None) -> Variant:
    """Give each variant conversations in proportion to its engines."""
    counts = Counter(Variant(engine.model_hash, engine.version_of(name)) for engine in engines)
    return choose_by_weight(counts, conversation)


def choose_by_weight(weights: Mapping[Side, float], conversation: str | None) -> Side:
    """Choose by weighted rendezvous hashing, so that every gateway chooses alike.

    When a side gains weight, conversations move only towards it. A request that belongs to no conversation
    is placed at random.
    """
    if len(weights) == 1:
        return next(iter(weights))
    key = conversation or secrets.token_hex()

    def score(side: Side) -> float:
        digest = blake2b(repr((key, *side)).encode(), digest_size=6).digest()
        uniform = (int.from_bytes(digest) + 0.5) / 2**48
        return weights[side] / -math.log(uniform)

    return max(weights, key=score)
