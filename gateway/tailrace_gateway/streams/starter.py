"""Starts streams: picks an engine for a generation request, admits it, and writes it to Kafka."""

import asyncio
from collections.abc import Callable

from tailrace_gateway import instruments
from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.allowance import Allowance
from tailrace_gateway.limits.guards import Guards
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.limits.pools import Hold
from tailrace_gateway.offload import offload
from tailrace_gateway.routing.loads import capacity
from tailrace_gateway.routing.router import Demand, Route, Router
from tailrace_gateway.routing.split import split_route
from tailrace_gateway.storage.stream_store import StreamStore
from tailrace_gateway.streams import spans
from tailrace_gateway.streams.chains import PromptChains
from tailrace_gateway.streams.feed import DEADLINE_MARGIN_S
from tailrace_gateway.streams.owned import Claim, OwnedStream
from tailrace_gateway.streams.receipts import Receipts
from tailrace_gateway.streams.records import OpeningRecords, opening_records
from tailrace_gateway.streams.transport import StreamTransport
from tailrace_gateway.teams.directory import Directory
from tailrace_gateway.types import Caller, GenerationRequest, Queued
from tailrace_runtime.clock import now_ms
from tailrace_runtime.formats.fingerprint import parser_fingerprint
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.retention import retention_of
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_runtime.models.prefixes import prefix_hashes
from tailrace_runtime.service import tracing
from tailrace_runtime.service.lifecycle import Service
from tailrace_schemas.records.heartbeats import Heartbeat
from tailrace_schemas.records.ids import StreamAddress, member_lane, new_stream_id
from tailrace_schemas.records.tokens import RECORDS_LOST, Failure, Opened

PROMPT_START_TOKENS = 64
# Routing hashes only this many of a request's prompts, and assumes that the rest are not cached.
ROUTED_PROMPTS = 16
METER_INTERVAL_S = 0.25
# A stream can rely on its records for this fraction of Kafka's own retention.
SAFE_RETENTION = 0.9
# A pipeline worker has all of a stored stream's events in memory, and in each of its snapshots.
MAX_STORED_TOKENS = 1 << 20
MAX_STORED_LOGPROBS = 1 << 22
SHUTTING_DOWN = Failure(code="shutting_down", message="The gateway is shutting down.", status=503)


class StreamStarter:
    def __init__(
        self,
        service: Service,
        transport: StreamTransport,
        presence: Presence,
        keyring: Keyring,
        router: Router,
        store: StreamStore,
        registry: Registry,
        guards: Guards,
        directory: Directory,
    ) -> None:
        self._service, self._transport, self._presence, self._keyring = service, transport, presence, keyring
        self._settings, self._router = transport.settings, router
        self._store, self._registry, self._guards, self._directory = store, registry, guards, directory
        self._receipts, self.chains = Receipts(transport), PromptChains(registry, presence.roster)
        self.owned: dict[OwnedStream, None] = {}
        self.on_start: Callable[[GenerationRequest, Caller, OwnedStream], None] = lambda *_: None

    @property
    def _backstop_s(self) -> float:
        return retention_of(self._registry).backstop_ms / 1000

    @property
    def _timeout_s(self) -> float:
        """A stream must end while Kafka still has its records, which an upgraded cluster may keep briefly."""
        timeout_s, backstop_s = self._settings.request_timeout, self._backstop_s
        return timeout_s if timeout_s < backstop_s else backstop_s / 2

    async def start(
        self, generation: GenerationRequest, caller: Caller, claim: Claim | None = None
    ) -> OwnedStream:
        """Start a stream, and return once an engine accepts it or, if nobody awaits it, Kafka has it.

        Afterwards, call `leave`.
        """
        spans.describe_generation(generation)
        _limit_stored_size(generation)
        if caller.user and caller.user != generation.user:
            generation.other_users = [*filter(None, [generation.user]), *generation.other_users]
            generation.user = caller.user
        if generation.is_stored:
            self._store.database.check_usable()
        allowance = self._allowance(caller.key_name)
        allowance.streams.check(1)
        guarding = self._guards.guarding(generation, caller)
        if guarding and guarding.changes_text:
            generation.view["guarded"] = True
        generation.required_features += self._available_preferences(generation)
        generation.cache_salt = self._keyring.cache_salt(caller.key_name, generation.cache_salt)
        demand = await offload(sum(map(len, generation.prompts)), _demand, generation)
        engines = self._engines(generation)
        allowance.check_width(generation.choices, sum(map(capacity, engines)))
        route = self._router.choose(engines, demand)
        least = self._settings.split_prefill_tokens
        route = split_route(route, generation, demand, self._router, self._presence.roster, least)
        opened = self._opened(generation, caller, route)
        opened.guarding = guarding
        self._directory.price_and_check(opened)
        # This is a little before the gateway gives up, so a last-moment acceptance still arrives in time.
        start_by = min(now_ms() + (self._transport.start_wait_s - DEADLINE_MARGIN_S) * 1000, opened.deadline)
        size = generation.weight + generation.image_bytes
        link = self.chains.link(generation, opened)
        try:
            records = await offload(size, opening_records, generation, opened, start_by, link)
            stream = self._admit(opened, records, engines)
        except BaseException:
            self.chains.release(opened.id, was_lost=False)
            raise
        self._router.note_sent(stream, route, demand)
        instruments.EXPECTED_CACHED.labels(opened.model).inc(route.cached_tokens)
        stream.events_per_token = _events_per_token(generation)
        try:
            in_background = generation.background or opened.queued
            await stream.submit(records, self._store, in_background=in_background, claim=claim)
        except BaseException as error:
            # A stream that the database did not take has never existed.
            if isinstance(error, ApiError) and stream.feed.last:
                error.stream_id = opened.id
            self.leave(stream)
            raise
        stream.client_knows_id = bool(
            generation.stream or generation.background or generation.idempotency_key
        )
        if link:
            self.chains.extend(link, opened)
        self.on_start(generation, caller, stream)
        return stream

    def leave(self, stream: OwnedStream) -> None:
        """Release a stream whose caller has finished with it or has disconnected."""
        spans.describe_end(stream)
        stream.leave()
        if stream.feed.last:
            self._close(stream)
        else:
            self._service.spawn(stream.wait_for_end()).add_done_callback(lambda _: self._close(stream))

    async def meter(self) -> None:
        """Charge API keys for output while it is being generated."""
        while True:
            await asyncio.sleep(METER_INTERVAL_S)
            for allowance in self._keyring.allowances.values():
                allowance.requests.catch_up()
                allowance.tokens.catch_up()
            if any(allowance.tokens.per_minute for allowance in self._keyring.allowances.values()):
                for stream in self.owned:
                    stream.meter()

    def abandon_all(self) -> None:
        """Fail the streams that need this gateway, after a drain. Detached streams only lose a reader."""
        for stream in self.owned:
            if not stream.opened.detached:
                stream.give_up(SHUTTING_DOWN)

    def _allowance(self, key_name: str | None) -> Allowance:
        return self._keyring.allowance(key_name)

    def _admit(self, opened: Opened, records: OpeningRecords, engines: list[Heartbeat]) -> OwnedStream:
        """Check the limits and count the stream. There is no `await`, so no request can get in between."""
        allowance = self._allowance(opened.key_name)
        allowance.streams.check(1)
        held_bytes = records.head_bytes + records.schema_bytes
        allowance.memory.check(held_bytes)
        allowance.check_choices(opened.model_hash, opened.choices, self._transport.loads.free(engines))
        allowance.pay_for_request(opened.prompt_tokens, records.size, records.image_bytes)
        stream = OwnedStream(
            self._transport, opened, records.head, allowance, Hold(allowance.memory, held_bytes)
        )
        self.owned[stream] = None
        return stream

    def _available_preferences(self, generation: GenerationRequest) -> list[str]:
        roster, model = self._presence.roster, generation.model
        return [
            feature
            for feature in generation.preferred_features
            if roster.engines(
                model.name, model.hash, [*generation.required_features, feature], model.pinned_version
            )
        ]

    def _engines(self, generation: GenerationRequest) -> list[Heartbeat]:
        roster, model = self._presence.roster, generation.model
        # Another version is used only if the chosen version has just left, or lacks a feature.
        for version in (model.version, model.pinned_version):
            if engines := roster.engines(model.name, model.hash, generation.required_features, version):
                return engines
        if roster.engines(model.name, model.hash, version=model.pinned_version):
            features = ", ".join(generation.required_features)
            message = f"No engine for this model has all that the request needs: {features}."
            raise ApiError(400, message, code="unsupported_feature")
        raise ApiError(503, "The last engine for this model has just left; try again.", code="no_engine")

    def _opened(self, generation: GenerationRequest, caller: Caller, route: Route) -> Opened:
        # The stream takes the lane of the engine that will write its tokens, so that frames stay full.
        engine, tokens_lane = route.engine, member_lane(route.decode_engine or route.engine.id)
        address = StreamAddress(int(now_ms()), tokens_lane, self._transport.inbox.lane)
        opened = Opened(
            t=caller.arrived_ms,
            id=new_stream_id(generation.id_prefix, address),
            api=generation.api,
            model=generation.model.name,
            model_hash=generation.model.hash,
            choices=generation.choices,
            prompt_tokens=sum(map(len, generation.prompts)),
            parsing=generation.parsing,
            needs=generation.required_features,
            deadline=caller.arrived_ms + self._timeout_s * 1000,
            engine=engine.id,
            decode_engine=route.decode_engine,
            model_version=engine.version_of(generation.model.name),
            gateway=self._presence.id,
            detached=generation.is_detached,
            keep=generation.is_stored,
            lists_tokens=generation.lists_tokens,
            view={name: True for name, value in generation.view.items() if value is True},
            key_name=caller.key_name,
            key_id=caller.key_id,
            user=generation.user,
            other_users=generation.other_users,
            earlier_users=sorted(generation.earlier_users),
            x_request_id=caller.request_id or generation.request_id,
            traceparent=caller.traceparent,
            response_id=generation.response_id,
            confirms_delivery=generation.queued is None,
            parser_fingerprint=parser_fingerprint(generation.parsing),
            span=tracing.present_traceparent(),
            weight=self._allowance(caller.key_name).limits.weight,
            route=generation.model.route,
            keeps_version=generation.model.pinned_version is not None,
            calls_salt=generation.calls_salt,
        )
        if generation.queued:
            self._mark_queued(opened, generation.queued)
        return opened

    def _mark_queued(self, opened: Opened, queued: Queued) -> None:
        """Mark a stream as queued. It may wait for long, so its timeout counts only from when it begins."""
        timeout_s = self._timeout_s
        opened.queued, opened.timeout_s = True, timeout_s
        opened.batch_id, opened.custom_id = queued.batch_id, queued.custom_id
        longest_s = max(self._backstop_s * SAFE_RETENTION, timeout_s)
        opened.deadline = min(queued.expires_ms + timeout_s * 1000, opened.t + longest_s * 1000)
        if queued.stream_id:
            opened.id, opened.renewed = queued.stream_id, now_ms()

    def _close(self, stream: OwnedStream) -> None:
        del self.owned[stream]
        self._router.forget(stream)
        last = stream.feed.last
        self.chains.release(
            stream.opened.id, was_lost=bool(last and last.payload.get("code") == RECORDS_LOST.code)
        )
        if stream.needs_receipt:
            self._receipts.add(stream.opened.id, stream.feed.address.tokens_lane)
        stream.close()


def _events_per_token(generation: GenerationRequest) -> int:
    if generation.pooling or generation.stops_after:
        return 0
    return 2 if generation.lists_tokens or generation.sampling.logprobs is not None else 1


def _demand(generation: GenerationRequest) -> Demand:
    adapter = generation.model.name if generation.model.parent else None
    routed = generation.prompts[:ROUTED_PROMPTS]
    return Demand(
        choices=generation.choices,
        prompt_tokens=sum(map(len, generation.prompts)),
        prefixes=[prefix_hashes(prompt, adapter, generation.cache_salt) for prompt in routed],
        conversation=(generation.conversation or "").encode() or routed[0][:PROMPT_START_TOKENS].tobytes(),
        is_anonymous=not generation.conversation,
    )


def _limit_stored_size(generation: GenerationRequest) -> None:
    """Lower a default `max_tokens` to fit a stored stream's limits. Refuse an explicit one that is too high.

    A single choice needs no limit, since the model's context bounds it.
    """
    sampling = generation.sampling
    if not generation.is_stored or generation.choices == 1:
        return
    limit = MAX_STORED_TOKENS // generation.choices
    if sampling.logprobs is not None:
        limit = min(limit, MAX_STORED_LOGPROBS // (generation.choices * (sampling.logprobs + 1)))
    if sampling.max_tokens <= limit:
        return
    if generation.has_max_tokens or sampling.min_tokens > limit:
        message = (
            f"A stored request of several choices may have {MAX_STORED_TOKENS} tokens and "
            f"{MAX_STORED_LOGPROBS} logprobs. Lower `max_tokens` to {limit}, or ask for fewer choices."
        )
        raise ApiError(400, message, param="max_tokens", code="invalid_value")
    sampling.max_tokens = limit
