"""Chooses among the versions that are served under one model name."""

import math
import secrets
from collections import Counter
from hashlib import blake2b
from typing import NamedTuple

from tailrace_schemas.records.heartbeats import Heartbeat


class Variant(NamedTuple):
    """Engines of one variant give the same answers, so routing may pick any of them."""

    model_hash: str | None
    version: str | None


def choose_variant(name: str, engines: list[Heartbeat], conversation: str | None) -> Variant:
    """Give each variant conversations in proportion to its engines.

    This is weighted rendezvous hashing, so every gateway chooses alike. When a variant gains an engine,
    conversations move only towards it. A request that belongs to no conversation is placed at random.
    """
    counts = Counter(Variant(engine.model_hash, engine.version_of(name)) for engine in engines)
    if len(counts) == 1:
        return next(iter(counts))
    key = conversation or secrets.token_hex()

    def score(variant: Variant) -> float:
        digest = blake2b(repr((key, *variant)).encode(), digest_size=6).digest()
        uniform = (int.from_bytes(digest) + 0.5) / 2**48
        return counts[variant] / -math.log(uniform)

    return max(counts, key=score)
