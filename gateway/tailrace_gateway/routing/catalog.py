"""The models that live engines serve, and their tokenizers and templates."""

import asyncio
import logging
import time
from collections.abc import Collection, Container

from tailrace_gateway.errors import ApiError
from tailrace_gateway.prompting import Prompter
from tailrace_gateway.routing.past_names import past_names
from tailrace_gateway.routing.versions import choose_variant
from tailrace_gateway.types import ServedModel
from tailrace_runtime.clock import now_ms
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.membership.roster import Roster
from tailrace_runtime.models.cards import fetch_card
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.records.heartbeats import IMAGES, Heartbeat
from tailrace_schemas.records.model_card import ModelCard, Task

log = logging.getLogger("tailrace.gateway")
# After this long without an engine, a model is unloaded and its name is unknown again.
FORGET_S = 3600
RELOAD_S = 10
_ABILITIES = {
    "generate": "generates text, at /v1/chat/completions, /v1/completions, /v1/responses and /v1/messages",
    "embed": "gives embeddings, at /v1/embeddings",
    "score": "scores documents against a query, at /v1/rerank and /v1/score",
    "classify": "classifies texts, at /classify and /v1/moderations",
}


class ModelCatalog:
    def __init__(self, settings: StreamSettings, cluster: Cluster, roster: Roster, wait_s: float) -> None:
        self._settings, self._cluster, self._roster = settings, cluster, roster
        self._wait_s = wait_s
        self._loaded: dict[str, tuple[ModelCard, Prompter]] = {}
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._hash_seen_at: dict[str, float] = {}
        self._name_seen_at: dict[str, float] = {}
        self._last_hash_of: dict[str, str] = {}
        self._recalling: asyncio.Task[None] | None = None
        # The load errors that only the operator can fix, by model hash.
        self._load_errors: dict[str, UserError] = {}

    def on_heartbeat(self, beat: Heartbeat) -> None:
        now = time.monotonic()
        self._recalling = self._recalling or asyncio.create_task(self._recall_names())
        if model_hash := beat.model_hash:
            self._hash_seen_at[model_hash] = now
            self._name_seen_at.update(dict.fromkeys(beat.names, now))
            self._last_hash_of.update(dict.fromkeys(beat.names, model_hash))
            if model_hash not in self._loaded and model_hash not in self._loading:
                self._loading[model_hash] = asyncio.create_task(self._load(model_hash))
        for seen_at in (self._hash_seen_at, self._name_seen_at):
            for forgotten in [key for key, t in seen_at.items() if now - t > FORGET_S]:
                del seen_at[forgotten]
                self._loaded.pop(forgotten, None)
                self._last_hash_of.pop(forgotten, None)
                self._load_errors.pop(forgotten, None)

    def models(self, allowed: Container[str] | None = None) -> list[ServedModel]:
        return [model for name in self._names(allowed) if (model := self._available(name))]

    def is_served(self, name: str) -> bool:
        return self._available(name) is not None

    def knows(self, name: str) -> bool:
        """Return whether a model has this name, even if its engines are down just now."""
        return name in self._name_seen_at

    async def model(
        self,
        name: str | None,
        allowed: Container[str] | None,
        task: Task | None = "generate",
        conversation: str | None = None,
    ) -> ServedModel:
        """Return a model. Wait a while if its engines have all gone, or its tokenizer is still loading."""
        asked_name, give_up_at = name, time.monotonic() + self._wait_s
        while True:
            name = self.only_name(allowed, task) if asked_name is None else asked_name
            if name in self._names(allowed) and (model := self._available(name, conversation)):
                break
            if not self._name_seen_at:
                raise ApiError(503, "No engine has joined yet, so no model is served.", code="no_engine")
            if self._is_unknown(name, allowed):
                raise self.unknown(name, allowed)
            if problem := self.load_problem(name):
                message = f"This gateway cannot load the model: {problem}"
                raise ApiError(500, message, code="model_unavailable")
            may_yet_appear = name not in self._name_seen_at and self._roster.is_connected
            if time.monotonic() >= give_up_at and not may_yet_appear:
                message = f"No engine for the model {name!r} came within {self._wait_s:g} s."
                raise ApiError(503, message, code="no_engine")
            await asyncio.sleep(0.1)
        if task not in (None, model.card.task):
            message = f"The model {name!r} cannot do that. It {_ABILITIES[model.card.task]}."
            raise ApiError(400, message, param="model", code="unsupported_feature")
        return model

    def load_problem(self, name: str | None = None) -> str | None:
        """Return why a live engine's model cannot be loaded, such as a parser that is not installed."""
        engines = self._roster.engines(name) if name else self._roster.alive("engine")
        errors = (self._load_errors.get(engine.model_hash or "") for engine in engines)
        return next((str(error) for error in errors if error), None)

    def unknown(self, name: str, allowed: Container[str] | None) -> ApiError:
        served = ", ".join(repr(model.name) for model in self.models(allowed)) or "none just now"
        message = f"The model {name[:200]!r} does not exist. Served models: {served}."
        return ApiError(404, message, param="model", code="model_not_found")

    def only_name(self, allowed: Container[str] | None, task: Task | None = "generate") -> str:
        """Return the model name for a request that gives none. Several names of one model count as one."""
        served = self.models(allowed)
        able = [model for model in served if model.card.task == task]
        if not able:
            # A model whose engines are restarting is worth the wait, since no other can do the task.
            for name in self._names(allowed):
                if (loaded := self._loaded.get(self._last_hash_of.get(name, ""))) and loaded[0].task == task:
                    return name
        models = able or served
        if len({model.hash for model in models}) > 1:
            message = "`model` is required unless just one is served."
            if task and not able:
                message = f"No served model {_ABILITIES[task]}."
            raise ApiError(400, message, param="model", code="missing_required_parameter")
        return models[0].name if models else next(iter(self._names(allowed)), "")

    def _is_unknown(self, name: str, allowed: Container[str] | None) -> bool:
        """Return whether a 404 is certain. Clients do not retry it, and a new gateway may lack heartbeats."""
        if allowed is not None and name not in allowed:
            return True
        has_recalled = self._recalling is not None and self._recalling.done()
        return name not in self._name_seen_at and self._roster.is_complete and has_recalled

    async def _recall_names(self) -> None:
        """Load past model names, so that a model whose engines are down gets a 503 on a new gateway too."""
        for name, t in (await past_names(self._cluster)).items():
            self._name_seen_at.setdefault(name, time.monotonic() - max(now_ms() - t, 0) / 1000)

    def _names(self, allowed: Container[str] | None) -> Collection[str]:
        if allowed is None:
            return self._name_seen_at
        return [name for name in self._name_seen_at if name in allowed]

    def _available(self, name: str, conversation: str | None = None) -> ServedModel | None:
        if not (engines := [beat for beat in self._roster.engines(name) if beat.model_hash in self._loaded]):
            return None
        model_hash, version = choose_variant(name, engines, conversation)
        assert model_hash is not None
        card, prompter = self._loaded[model_hash]
        sees_images = prompter.shows_images and bool(self._roster.engines(name, model_hash, [IMAGES]))
        parent = next((engine.names[0] for engine in engines if name in engine.adapters), None)
        return ServedModel(name, model_hash, card, prompter, sees_images, parent, version)

    async def _load(self, model_hash: str) -> None:
        try:
            if not (card := await fetch_card(self._cluster, model_hash, ModelCard)):
                raise LookupError("It is not on the models topic.")
            trust = self._settings.trust_special_tokens
            prompter = await asyncio.to_thread(Prompter, card, trust_special_tokens=trust)
            self._loaded[model_hash] = card, prompter
            self._load_errors.pop(model_hash, None)
        except UserError as error:
            log.error("Cannot load model %r: %s", model_hash, error)
            self._load_errors[model_hash] = error
            await asyncio.sleep(RELOAD_S)
        except Exception:
            log.exception("Cannot load model %r", model_hash)
            await asyncio.sleep(RELOAD_S)
        finally:
            del self._loading[model_hash]
