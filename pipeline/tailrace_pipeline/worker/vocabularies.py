"""The vocabularies of the models in use, loaded from the `models` topic."""

import asyncio
import logging
import time
from typing import Any

from tailrace_pipeline.text import Vocabulary
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.models.cards import fetch_card
from tailrace_schemas.records.model_card import ModelCard

log = logging.getLogger("tailrace.pipeline")
UNUSED_S = 600
RETRY_S = 10


def vocabulary_of(card: ModelCard) -> Vocabulary:
    if card.vocabulary_subset is not None:
        return Vocabulary.from_subset(card.vocabulary_subset)
    return Vocabulary(card.tokenizer_json, card.eos_token_ids)


class Vocabularies:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._loading: dict[str, asyncio.Task[Vocabulary | None]] = {}
        self._wanted_at: dict[str, float] = {}
        self._failed_at: dict[str, float] = {}

    def get(self, model_hash: str) -> Vocabulary | None:
        task = self._loading.get(model_hash)
        return task.result() if task and task.done() else None

    def prefetch(self, model_hash: str) -> asyncio.Task[Vocabulary | None]:
        """Start loading a vocabulary, if needed. Heartbeats trigger this ahead of the first request."""
        now = self._wanted_at[model_hash] = time.monotonic()
        if model_hash not in self._loading or now - self._failed_at.get(model_hash, now) > RETRY_S:
            self._failed_at.pop(model_hash, None)
            for unused in [name for name, wanted_at in self._wanted_at.items() if now - wanted_at > UNUSED_S]:
                del self._wanted_at[unused], self._loading[unused]
                self._failed_at.pop(unused, None)
            self._loading[model_hash] = asyncio.create_task(self._load(model_hash))
        return self._loading[model_hash]

    def missing(self, entries: list[Any]) -> set[str]:
        """Return the hashes of the models that these entries name and that are still loading."""
        named = [
            entry.get("model_hash")
            for entry in entries
            if isinstance(entry, dict) and not entry.get("failure")
        ]
        return {name for name in named if isinstance(name, str) and not self.prefetch(name).done()}

    async def ensure_loaded(self, model_hash: str) -> None:
        if not (task := self.prefetch(model_hash)).done():
            await asyncio.shield(task)

    async def _load(self, model_hash: str) -> Vocabulary | None:
        try:
            if card := await fetch_card(self._cluster, model_hash):
                return await asyncio.to_thread(vocabulary_of, card)
            log.error("The models topic has no model %r", model_hash)
        except Exception:
            log.exception("Cannot load the vocabulary of model %r", model_hash)
        self._failed_at[model_hash] = time.monotonic()
        return None
