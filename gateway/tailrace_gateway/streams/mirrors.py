"""Runs copies of requests on a route's candidate, as queued work whose answers nobody reads.

A copy has limits of its own, and is dropped when it meets one. So it takes nothing from any client.
"""

import asyncio
import contextvars
import logging
from dataclasses import replace
from functools import cached_property

from tailrace_gateway import instruments
from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.allowance import Allowance, Pools
from tailrace_gateway.limits.guards import Guards
from tailrace_gateway.limits.pools import Hold
from tailrace_gateway.offload import TEXT_SPEEDUP, set_current_key
from tailrace_gateway.routing.catalog import MIRROR_MODEL, ModelCatalog
from tailrace_gateway.routing.loads import slots
from tailrace_gateway.routing.router import Route
from tailrace_gateway.streams.owned import OwnedStream
from tailrace_gateway.streams.starter import StreamStarter
from tailrace_gateway.types import Caller, GenerationRequest, ServedModel
from tailrace_runtime.clock import now_ms
from tailrace_runtime.service.lifecycle import Service
from tailrace_schemas.api.teams import TeamSettings
from tailrace_schemas.records.clean import CANCELLED
from tailrace_schemas.records.heartbeats import Heartbeat
from tailrace_schemas.records.ids import StreamAddress, new_stream_id
from tailrace_schemas.records.tokens import Failure, Opened

log = logging.getLogger("tailrace.gateway")
# A process has at most this many copies, which hold at most this much memory.
MAX_COPIES, MAX_HELD_BYTES = 512, 256 << 20
# No copy is made while more than this waits for Kafka.
MAX_BACKLOG_BYTES = 1 << 20
# An engine gets no copy once it has this many choices for each slot.
CHOICES_PER_SLOT = 2
# An open stream keeps the log from being trimmed, and `tailrace erase` waiting.
LIFETIME_S = 600
POLL_INTERVAL_S = 0.05
# No team has this name, so a copy's work in threads counts against none.
_OFFLOAD_KEY = "\0mirrors"


class MirrorStarter(StreamStarter):
    """Starts streams that belong to no team. The caller's team still decides their guards and cache salt."""

    @cached_property
    def allowance(self) -> Allowance:
        bounds = {"max_concurrent_requests": MAX_COPIES, "max_held_bytes": MAX_HELD_BYTES}
        return Allowance(None, TeamSettings(), Pools(self._settings.model_copy(update=bounds)))

    def record_refusal(self, original: Opened, candidate: ServedModel, failure: Failure) -> None:
        """Record a copy that the candidate cannot take, since a client would get the same error."""
        t, lane = now_ms(), self._transport.inbox.lane
        opened = Opened(
            t=t,
            id=new_stream_id("mirror_", StreamAddress(int(t), 0, lane)),
            api=original.api,
            model=candidate.name,
            model_hash="",
            model_version=candidate.version,
            prompt_tokens=0,
            deadline=t,
            queued=True,
            route=original.route,
            mirror_of=original.id,
            failure=failure,
        )
        self._transport.append(0, opened)

    def _allowance(self, key_name: str | None) -> Allowance:
        return self.allowance

    def _engines(self, generation: GenerationRequest) -> list[Heartbeat]:
        loads = self._transport.loads
        engines = [
            one for one in super()._engines(generation) if loads.of(one) < CHOICES_PER_SLOT * slots(one)
        ]
        if not engines or self._transport.backlog > MAX_BACKLOG_BYTES:
            raise ApiError(429, "The candidate is behind.", code="overloaded")
        return engines

    def _opened(self, generation: GenerationRequest, caller: Caller, route: Route) -> Opened:
        opened = super()._opened(generation, caller, route)
        opened.mirror_of, opened.key_name, opened.key_id = generation.mirror_of, None, None
        # The names stay in the log, where erasing looks for them, but out of the metrics record.
        opened.user, opened.other_users = None, [*filter(None, [opened.user]), *opened.other_users]
        opened.queued, opened.detached, opened.confirms_delivery = True, True, False
        opened.deadline = min(opened.deadline, opened.t + LIFETIME_S * 1000)
        return opened


class Mirrors:
    def __init__(
        self, service: Service, catalog: ModelCatalog, guards: Guards, starter: MirrorStarter
    ) -> None:
        self._service, self._catalog, self._guards, self._starter = service, catalog, guards, starter
        self._copies = 0

    def on_start(self, generation: GenerationRequest, caller: Caller, stream: OwnedStream) -> None:
        """Mirror a client's request, if it was drawn for that. This neither waits nor raises."""
        if generation.origin:
            # A new context keeps the copy out of the client's trace.
            contextvars.Context().run(self._service.spawn, self._mirror(generation, caller, stream))

    async def _mirror(self, generation: GenerationRequest, caller: Caller, stream: OwnedStream) -> None:
        self._copies += 1
        try:
            outcome = await self._run(generation, caller, stream) if self._copies <= MAX_COPIES else "busy"
        except ApiError as error:
            outcome = "no_engine" if error.code == "no_engine" else "busy"
        except Exception:
            log.exception("Could not mirror a request", extra={"fields": {"request_id": stream.opened.id}})
            outcome = "error"
        finally:
            self._copies -= 1
        instruments.MIRRORS.labels(generation.model.route, outcome).inc()

    async def _run(self, original: GenerationRequest, caller: Caller, stream: OwnedStream) -> str:
        """Run the copy to its end. Return `mirrored`, or why it was not made."""
        assert original.model.mirror
        with Hold(self._starter.allowance.memory, original.weight * TEXT_SPEEDUP) as memory:
            # Even preparing the copy could delay the client's first token.
            while not (stream.has_output or stream.feed.last):
                await asyncio.sleep(POLL_INTERVAL_S)
            # It may have been cancelled by `tailrace erase`.
            if (last := stream.feed.last) and last.is_error and last.payload.get("code") == CANCELLED:
                return "cancelled"
            if not (candidate := self._catalog.available(original.model.mirror, original.conversation)):
                return "no_engine"
            if obstacle := self._obstacle(original, caller, candidate):
                return obstacle
            caller = replace(
                caller,
                arrived_ms=now_ms(),
                hold_memory=memory.grow,
                request_id=None,
                traceparent=None,
                input_hits={},
            )
            try:
                copy = await self._start(original, caller, stream.opened, candidate)
            except ApiError as error:
                if error.status in (429, 503):
                    raise
                if not error.stream_id:
                    self._starter.record_refusal(stream.opened, candidate, error.as_failure())
                return "mirrored"
            try:
                copy.subscription.skip_all()
                await copy.wait_for_end()
            finally:
                self._starter.leave(copy)
        return "mirrored"

    def _obstacle(self, original: GenerationRequest, caller: Caller, candidate: ServedModel) -> str | None:
        assert original.origin and original.model.route
        if caller.allowed_models is not None and candidate.name not in caller.allowed_models:
            return "not_allowed"
        rules, team, route = self._guards.rules, caller.key_name, original.model.route
        applied = rules.applying("input", team, route, *self._catalog.routes.served_names(route))
        if any(rule not in applied for rule in rules.applying("input", team, candidate.name)):
            return "unguarded"
        if (
            original.origin.has_token_ids
            and candidate.card.tokenizer_json != original.model.card.tokenizer_json
        ):
            return "token_ids"
        return None

    async def _start(
        self, original: GenerationRequest, caller: Caller, opened: Opened, candidate: ServedModel
    ) -> OwnedStream:
        assert original.origin
        set_current_key(_OFFLOAD_KEY)
        MIRROR_MODEL.set(replace(candidate, route=opened.route))
        copy = await original.origin.prepare(caller)
        copy.id_prefix, copy.mirror_of, copy.calls_salt = "mirror_", opened.id, original.calls_salt
        copy.stream = copy.store = copy.background = False
        # The request's own `moderation` would run a classifier at the team's cost.
        copy.moderation = None
        return await self._starter.start(copy, caller)
