"""The vocabularies and the guards that streams name by a hash, loaded from the `models` topic."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tailrace_pipeline.core.lane import LaneState
from tailrace_pipeline.text import Vocabulary
from tailrace_runtime.guards.rule_set import RuleSet
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.models.cards import Card, fetch_card
from tailrace_schemas.records.guards import GuardRules
from tailrace_schemas.records.heartbeats import Heartbeat
from tailrace_schemas.records.model_card import ModelCard
from tailrace_schemas.records.tokens import Opened

log = logging.getLogger("tailrace.pipeline")
UNUSED_S = 600
RETRY_S = 10
T = TypeVar("T")
Loading = asyncio.Task[Any]


def vocabulary_of(card: ModelCard) -> Vocabulary:
    if card.vocabulary_subset is not None:
        return Vocabulary.from_subset(card.vocabulary_subset)
    return Vocabulary(card.tokenizer_json, card.eos_token_ids)


class Published:
    def __init__(self, cluster: Cluster) -> None:
        self._vocabularies = _Cache(cluster, ModelCard, vocabulary_of)
        self._rules = _Cache(cluster, GuardRules, RuleSet)

    def new_lane(self) -> LaneState:
        return LaneState(self._vocabularies.get, self._rules.get)

    def on_heartbeat(self, beat: Heartbeat) -> None:
        """Load what a process announces, ahead of its first request."""
        self._prefetch(beat.model_hash, beat.rules_hash)

    def missing(self, entries: list[Any]) -> set[Loading]:
        """Return what these entries need that is still loading."""
        missing: set[Loading] = set()
        for entry in entries:
            if isinstance(entry, dict) and "model_hash" in entry and not entry.get("failure"):
                guarding = entry.get("guarding")
                rules_hash = guarding.get("rules_hash") if isinstance(guarding, dict) else None
                missing |= self._prefetch(entry["model_hash"], rules_hash)
        return missing

    async def load_for(self, opened: Opened) -> None:
        if missing := self._prefetch(opened.model_hash, opened.rules_hash):
            await asyncio.wait(missing)

    def _prefetch(self, model_hash: Any, rules_hash: Any) -> set[Loading]:
        wanted = ((self._vocabularies, model_hash), (self._rules, rules_hash))
        tasks = (cache.prefetch(name) for cache, name in wanted if name and isinstance(name, str))
        return {task for task in tasks if not task.done()}


class _Cache(Generic[Card, T]):
    def __init__(self, cluster: Cluster, kind: type[Card], build: Callable[[Card], T]) -> None:
        self._cluster = cluster
        self._kind: type[Card] = kind
        self._build: Callable[[Card], T] = build
        self._loading: dict[str, asyncio.Task[T | None]] = {}
        self._wanted_at: dict[str, float] = {}
        self._failed_at: dict[str, float] = {}

    def get(self, name: str) -> T | None:
        task = self._loading.get(name)
        return task.result() if task and task.done() else None

    def prefetch(self, name: str) -> Loading:
        now = self._wanted_at[name] = time.monotonic()
        if name not in self._loading or now - self._failed_at.get(name, now) > RETRY_S:
            self._failed_at.pop(name, None)
            for unused in [
                other for other, wanted_at in self._wanted_at.items() if now - wanted_at > UNUSED_S
            ]:
                del self._wanted_at[unused], self._loading[unused]
                self._failed_at.pop(unused, None)
            self._loading[name] = asyncio.create_task(self._load(name))
        return self._loading[name]

    async def _load(self, name: str) -> T | None:
        try:
            if card := await fetch_card(self._cluster, name, self._kind):
                return await asyncio.to_thread(self._build, card)
            log.error("The models topic has no model or guards with the hash %r", name)
        except Exception:
            log.exception("Cannot load %r from the models topic", name)
        self._failed_at[name] = time.monotonic()
        return None
