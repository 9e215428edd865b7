"""The models that live engines serve, and their tokenizers and templates."""

import asyncio
import logging
import time
from collections.abc import Collection

from tailrace_gateway.errors import ApiError
from tailrace_gateway.models.routing import Router
from tailrace_gateway.prompting import Prompter
from tailrace_gateway.types import ServedModel
from tailrace_runtime.cards import fetch_card
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.roster import Roster
from tailrace_runtime.settings import StreamSettings
from tailrace_schemas.heartbeats import Heartbeat
from tailrace_schemas.model_card import ModelCard

log = logging.getLogger("tailrace.gateway")
# After this long without an engine, a model is unloaded and its name is unknown again.
FORGET_S = 3600
RELOAD_S = 10


class Catalog:
    def __init__(
        self, settings: StreamSettings, cluster: Cluster, roster: Roster, router: Router, wait_s: float
    ) -> None:
        self._settings, self._cluster, self._roster, self._router = settings, cluster, roster, router
        self._wait_s = wait_s
        self._loaded: dict[str, tuple[ModelCard, Prompter]] = {}
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._hash_seen_at: dict[str, float] = {}
        self._name_seen_at: dict[str, float] = {}

    def on_beat(self, beat: Heartbeat) -> None:
        now = time.monotonic()
        if model_hash := beat.model_hash:
            self._hash_seen_at[model_hash] = now
            self._name_seen_at.update(dict.fromkeys(beat.names, now))
            if model_hash not in self._loaded and model_hash not in self._loading:
                self._loading[model_hash] = asyncio.create_task(self._load(model_hash))
        for seen_at in (self._hash_seen_at, self._name_seen_at):
            for forgotten in [key for key, t in seen_at.items() if now - t > FORGET_S]:
                del seen_at[forgotten]
                self._loaded.pop(forgotten, None)

    def models(self, allowed: list[str] | None = None) -> list[ServedModel]:
        return [model for name in self._names(allowed) if (model := self._available(name))]

    def is_served(self, name: str) -> bool:
        return self._available(name) is not None

    async def model(self, name: str | None, allowed: list[str] | None) -> ServedModel:
        """Waits a while for a model whose engines have all gone, or whose tokenizer is still loading."""
        name = self.only_name(allowed) if name is None else name
        give_up_at = time.monotonic() + self._wait_s
        while name not in self._names(allowed) or not (model := self._available(name)):
            if not self._name_seen_at:
                raise ApiError(503, "No engine has joined yet, so no model is served.", code="no_engine")
            if name not in self._names(allowed):
                raise self.unknown(name, allowed)
            if time.monotonic() >= give_up_at:
                message = f"No engine for the model {name!r} came within {self._wait_s:g} s."
                raise ApiError(503, message, code="no_engine")
            await asyncio.sleep(0.1)
        return model

    def unknown(self, name: str, allowed: list[str] | None) -> ApiError:
        served = ", ".join(repr(model.name) for model in self.models(allowed)) or "none just now"
        message = f"The model {name[:200]!r} does not exist. Served models: {served}."
        return ApiError(404, message, param="model", code="model_not_found")

    def only_name(self, allowed: list[str] | None) -> str:
        """One model may have several names."""
        models = self.models(allowed)
        if len({model.hash for model in models}) > 1:
            message = "`model` is required unless just one is served."
            raise ApiError(400, message, param="model", code="missing_required_parameter")
        return models[0].name if models else next(iter(self._names(allowed)), "")

    def _names(self, allowed: list[str] | None) -> Collection[str]:
        if allowed is None:
            return self._name_seen_at
        return [name for name in self._name_seen_at if name in allowed]

    def _available(self, name: str) -> ServedModel | None:
        """During an upgrade one name can have two hashes. The least loaded engine's is used."""
        if not (engines := [beat for beat in self._roster.engines(name) if beat.model_hash in self._loaded]):
            return None
        model_hash = min(engines, key=self._router.load).model_hash
        assert model_hash is not None
        return ServedModel(name, model_hash, *self._loaded[model_hash])

    async def _load(self, model_hash: str) -> None:
        try:
            if not (card := await fetch_card(self._cluster, model_hash)):
                raise LookupError("It is not on the models topic.")
            trust = self._settings.trust_special_tokens
            self._loaded[model_hash] = (
                card,
                await asyncio.to_thread(Prompter, card, trust_special_tokens=trust),
            )
        except Exception:
            log.exception("Cannot load model %r", model_hash)
            await asyncio.sleep(RELOAD_S)
        finally:
            del self._loading[model_hash]
