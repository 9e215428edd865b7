"""`/console/cluster`: the processes whose heartbeats this gateway receives, and how old those are."""

import time
from collections.abc import Container
from typing import Any

from cachetools import LRUCache

from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.streams.readiness import Readiness
from tailrace_gateway.types import Caller
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_schemas.records.heartbeats import Heartbeat

MAX_MEMBERS = 16_384
_ROLES = ("engine", "pipeline", "gateway", "dispatcher")
_SHOWN = {"id", "role", "state", "lanes", "waiting", "backend", "engine_role", "capacity"}
# A reason is another process's free text, and may be about any model.
_WITHHELD_REASON = "only a key for all models is told why"


class ClusterView:
    def __init__(
        self, cluster: Cluster, presence: Presence, catalog: ModelCatalog, readiness: Readiness
    ) -> None:
        self._cluster, self._presence, self._catalog, self._readiness = cluster, presence, catalog, readiness
        # The roster ignores silence during and just after an outage, so the true times are tracked here.
        self._heartbeat_at: LRUCache[str, float] = LRUCache(MAX_MEMBERS)
        self._created_at = time.monotonic()
        presence.listeners.append(self._on_heartbeat)

    def describe(self, caller: Caller) -> dict[str, Any]:
        roster = self._presence.roster
        beats = [beat for role in _ROLES for beat in sorted(roster.alive(role), key=lambda beat: beat.id)]
        allowed = caller.allowed_models
        models = self._catalog.models(allowed)
        members = (self._shown(beat, allowed) for beat in beats)
        return {
            "key_name": caller.key_name,
            "is_operator": caller.is_operator,
            "hearing": roster.is_connected,
            "age_s": self._heartbeat_age(self._presence.id),
            "problem": self._problem(allowed),
            "lanes": self._cluster.lanes,
            "models": sorted(model.asked_name for model in models),
            "chat_models": {model.asked_name: model.sees_images for model in models if not model.card.pooler},
            "members": [one for one in members if allowed is None or one["role"] != "engine" or one["names"]],
        }

    def _problem(self, allowed_models: Container[str] | None) -> str | None:
        problem = self._readiness.why_not_ready()
        if problem is None or allowed_models is None:
            return problem
        return self._readiness.why_unavailable() or f"not ready: {_WITHHELD_REASON}"

    def _on_heartbeat(self, beat: Heartbeat) -> None:
        self._heartbeat_at[beat.id] = time.monotonic()

    def _heartbeat_age(self, member_id: str) -> float:
        return round(time.monotonic() - self._heartbeat_at.get(member_id, self._created_at), 1)

    def _shown(self, beat: Heartbeat, allowed_models: Container[str] | None) -> dict[str, Any]:
        names = [name for name in beat.names if allowed_models is None or name in allowed_models]
        age = self._heartbeat_age(beat.id)
        is_late = age > self._presence.timeout_s / 2
        return beat.model_dump(include=_SHOWN) | {
            "names": names,
            "model_version": beat.version_of(names[0]) if names else beat.model_version,
            "streams": beat.streams - beat.waiting,
            "stuck": _WITHHELD_REASON if beat.stuck and allowed_models is not None else beat.stuck,
            "silent_s": age if is_late else None,
        }
