"""The models that live engines serve, their tokenizers and templates, and the routes to them."""

import asyncio
import logging
import random
import secrets
import time
from collections.abc import Collection, Container
from contextvars import ContextVar
from dataclasses import replace

from tailrace_gateway.errors import ApiError
from tailrace_gateway.prompting import Prompter
from tailrace_gateway.routing.past_names import past_names
from tailrace_gateway.routing.routes import Routes
from tailrace_gateway.routing.versions import choose_by_weight, choose_variant
from tailrace_gateway.types import ServedModel, Target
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
# A mirror's task sets this, and then gets this model whatever name the request has.
MIRROR_MODEL: ContextVar[ServedModel | None] = ContextVar("mirror_model", default=None)


class ModelCatalog:
    def __init__(self, settings: StreamSettings, cluster: Cluster, roster: Roster, wait_s: float) -> None:
        """Raise `UserError` for a bad routes file."""
        self._settings, self._cluster, self._roster = settings, cluster, roster
        self._wait_s = wait_s
        self.routes = Routes(settings.routes_file)
        self._missed_targets: set[Target] = set()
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
        """Return a model for each name. That of a route is its heaviest target."""
        targets = {name: self._target(name, allowed, None) for name in self._names(allowed)}
        found = ((name, target and self.available(target)) for name, target in targets.items())
        return [self._under(name, model) for name, model in found if model]

    def is_served(self, name: str) -> bool:
        return any(beat.model_hash in self._loaded for beat in self.engines(name))

    def knows(self, name: str) -> bool:
        """Return whether a model or a route has this name, even if its engines are down just now."""
        return name in self._name_seen_at or name in self.routes.by_name

    def engines(self, name: str) -> list[Heartbeat]:
        """Return the engines of a model, or of all a route's targets."""
        return list({beat.id: beat for one in self.routes.targets(name) for beat in self._of(one)}.values())

    async def model(
        self,
        name: str | None,
        allowed: Container[str] | None,
        task: Task | None = "generate",
        conversation: str | None = None,
        *,
        opening: str | None = None,
        has_token_ids: bool = False,
    ) -> ServedModel:
        """Return a model. Wait a while if its engines have all gone, or its tokenizer is still loading.

        A route's target depends on `opening` too, for conversations that share a key. Token ids belong to
        one tokenizer, so a request that has them, or has no task, gets the heaviest target.
        """
        split_by = repr((conversation, opening)) if conversation else secrets.token_hex()
        model = MIRROR_MODEL.get() or await self._wait_for(
            name, allowed, task, conversation, None if has_token_ids or not task else split_by
        )
        if task not in (None, model.card.task):
            message = f"The model {model.asked_name!r} cannot do that. It {_ABILITIES[model.card.task]}."
            raise ApiError(400, message, param="model", code="unsupported_feature")
        return model

    def available(self, target: Target, conversation: str | None = None) -> ServedModel | None:
        if not (engines := [beat for beat in self._of(target) if beat.model_hash in self._loaded]):
            return None
        name, pinned = target
        model_hash, version = choose_variant(name, engines, conversation)
        assert model_hash is not None
        card, prompter = self._loaded[model_hash]
        sees_images = prompter.shows_images and bool(self._roster.engines(name, model_hash, [IMAGES], pinned))
        parent = next((engine.names[0] for engine in engines if name in engine.adapters), None)
        return ServedModel(name, model_hash, card, prompter, sees_images, parent, version, pinned)

    def load_problem(self, target: Target | None = None) -> str | None:
        """Return why a live engine's model cannot be loaded, such as a parser that is not installed."""
        engines = self._of(target) if target else self._roster.alive("engine")
        errors = (self._load_errors.get(engine.model_hash or "") for engine in engines)
        return next((str(error) for error in errors if error), None)

    def unknown(self, name: str, allowed: Container[str] | None) -> ApiError:
        served = ", ".join(repr(model.asked_name) for model in self.models(allowed)) or "none just now"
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
        return models[0].asked_name if models else next(iter(self._names(allowed)), "")

    async def _wait_for(
        self,
        asked_name: str | None,
        allowed: Container[str] | None,
        task: Task | None,
        conversation: str | None,
        split_by: str | None,
    ) -> ServedModel:
        give_up_at = time.monotonic() + self._wait_s
        while True:
            name = self.only_name(allowed, task) if asked_name is None else asked_name
            is_allowed = allowed is None or name in allowed
            target = self._target(name, allowed, split_by) if is_allowed else None
            if target and (model := self.available(target, conversation)):
                return self._under(name, model)
            if not self._name_seen_at:
                raise ApiError(503, "No engine has joined yet, so no model is served.", code="no_engine")
            if self._is_unknown(name, allowed):
                raise self.unknown(name, allowed)
            if not target and name in self.routes.by_name:
                message = f"This API key may use none of the models to which {name!r} leads."
                raise ApiError(404, message, param="model", code="model_not_found")
            if problem := self.load_problem(target or Target(name)):
                message = f"This gateway cannot load the model: {problem}"
                raise ApiError(500, message, code="model_unavailable")
            may_yet_appear = not self.knows(name) and self._roster.is_connected
            if time.monotonic() >= give_up_at and not may_yet_appear:
                message = f"No engine for the model {name!r} came within {self._wait_s:g} s."
                raise ApiError(503, message, code="no_engine")
            await asyncio.sleep(0.1)

    def _target(self, name: str, allowed: Container[str] | None, split_by: str | None) -> Target | None:
        """Choose among the allowed targets that have an engine, or return None if none is allowed."""
        if not (route := self.routes.by_name.get(name)):
            return Target(name)
        weights = {one: w for one, w in route.weights.items() if allowed is None or one.name in allowed}
        # A new gateway may lack heartbeats, and must not move conversations because of that.
        if self._roster.is_complete:
            weights = {one: w for one, w in weights.items() if self._is_usable(one)} or weights
        if not weights:
            return None
        return choose_by_weight(weights, split_by) if split_by else max(weights, key=weights.__getitem__)

    def _is_usable(self, target: Target) -> bool:
        if any(beat.model_hash not in self._load_errors for beat in self._of(target)):
            self._missed_targets.discard(target)
            return True
        if target not in self._missed_targets:
            self._missed_targets.add(target)
            log.warning("No engine serves %r, which is the target of a route", str(target))
        return False

    def _under(self, name: str, model: ServedModel) -> ServedModel:
        """Return the model as it is reached under a name, and draw whether this request is mirrored."""
        if not (route := self.routes.by_name.get(name)):
            return model
        mirror = route.mirror if random.random() < route.mirror_share else None
        is_itself = mirror and mirror.includes(model.name, model.version)
        return replace(model, route=name, mirror=None if is_itself else mirror)

    def _of(self, target: Target) -> list[Heartbeat]:
        return self._roster.engines(target.name, version=target.version)

    def _is_unknown(self, name: str, allowed: Container[str] | None) -> bool:
        """Return whether a 404 is certain. Clients do not retry it, and a new gateway may lack heartbeats."""
        if allowed is not None and name not in allowed:
            return True
        has_recalled = self._recalling is not None and self._recalling.done()
        return not self.knows(name) and self._roster.is_complete and has_recalled

    async def _recall_names(self) -> None:
        """Load past model names, so that a model whose engines are down gets a 503 on a new gateway too."""
        for name, t in (await past_names(self._cluster)).items():
            self._name_seen_at.setdefault(name, time.monotonic() - max(now_ms() - t, 0) / 1000)

    def _names(self, allowed: Container[str] | None) -> Collection[str]:
        names = self._name_seen_at | self.routes.by_name
        return names if allowed is None else [name for name in names if name in allowed]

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
