"""Starts streams: picks an order's engine, admits it, and writes it to Kafka."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from tailrace_gateway import instruments
from tailrace_gateway.admission.keys import Keyring
from tailrace_gateway.admission.pools import Hold
from tailrace_gateway.errors import ApiError
from tailrace_gateway.models.loads import capacity
from tailrace_gateway.models.routing import Demand, Router
from tailrace_gateway.offload import offload
from tailrace_gateway.streams import spans
from tailrace_gateway.streams.feed import DEADLINE_MARGIN_S
from tailrace_gateway.streams.flight import Flight
from tailrace_gateway.streams.receipts import Receipts
from tailrace_gateway.streams.records import OpeningRecords, head_of, opening_records
from tailrace_gateway.streams.wiring import Wiring
from tailrace_gateway.types import Caller, Order, Queued
from tailrace_runtime import tracing
from tailrace_runtime.clock import now_ms
from tailrace_runtime.formats.fingerprint import parser_fingerprint
from tailrace_runtime.prefixes import prefix_hashes
from tailrace_runtime.presence import Presence
from tailrace_runtime.service import Service
from tailrace_schemas.heartbeats import LISTS_TOKENS, PROMPT_ENTRIES, Heartbeat
from tailrace_schemas.ids import StreamAddress, member_lane, new_stream_id
from tailrace_schemas.results import Head
from tailrace_schemas.tokens import Failure, Opened

PROMPT_START_TOKENS = 64
# Of a request with more, the others count as not cached.
ROUTED_PROMPTS = 16
METER_INTERVAL_S = 0.25
# Of `--retention-hours`: for how long a stream can count on its records.
SAFE_RETENTION = 0.9
# A pipeline worker has all of a kept stream's events in memory, and in each of its snapshots.
MAX_KEPT_TOKENS = 1 << 20
MAX_KEPT_LOGPROBS = 1 << 22
_SHUTTING_DOWN = Failure(code="shutting_down", message="The gateway is shutting down.", status=503)


class Streams:
    def __init__(
        self, service: Service, wiring: Wiring, presence: Presence, keyring: Keyring, router: Router
    ) -> None:
        self._service, self._wiring, self._presence, self._keyring = service, wiring, presence, keyring
        self._settings, self._router = wiring.settings, router
        self._receipts = Receipts(wiring)
        self.flights: set[Flight] = set()

    async def start(
        self, order: Order, caller: Caller, claim: Callable[[str], Awaitable[None]] | None = None
    ) -> Flight:
        """Returns once an engine has accepted the job, or the log has one that nobody awaits. Then `leave`.

        `claim` gets the stream's id before Kafka hears of the stream.
        """
        spans.describe_order(order)
        _limit_kept_size(order)
        allowance = self._keyring.allowance(caller.key_name)
        allowance.streams.check(1)
        self._check_pipelines(order)
        order.needs += self._granted_wishes(order)
        order.cache_salt = self._keyring.cache_salt(caller.key_name, order.cache_salt)
        demand = await offload(sum(map(len, order.prompts)), _demand, order)
        engines = self._engines(order)
        allowance.check_width(order.choices, sum(map(capacity, engines)))
        route = self._router.choose(engines, demand)
        opened = self._opened(order, caller, route.engine)
        head = head_of(order, opened)
        # A little before this gateway gives up, so that an engine that is just in time is also heard.
        start_by = min(now_ms() + (self._wiring.start_wait_s - DEADLINE_MARGIN_S) * 1000, opened.deadline)
        max_start_bytes = self._wiring.max_start_bytes
        records = await offload(
            order.weight + order.image_bytes, opening_records, order, opened, head, start_by, max_start_bytes
        )
        flight = self._admit(opened, head, records, engines)
        self._router.note_sent(flight, route, demand)
        instruments.EXPECTED_CACHED.labels(opened.model).inc(route.cached_tokens)
        flight.lists_tokens = order.lists_tokens or order.sampling.logprobs is not None
        flight.makes_tokens = not (order.pooling or order.stops_after)
        try:
            in_background = order.background or opened.queued
            await flight.submit(
                records, in_background=in_background, claim=partial(claim, opened.id) if claim else None
            )
        except BaseException as error:
            self.leave(flight)
            if isinstance(error, ApiError):
                error.stream_id = opened.id
            raise
        flight.introduced = order.stream or order.background
        return flight

    def leave(self, flight: Flight) -> None:
        """Its caller has what it wants, or has gone."""
        spans.describe_end(flight)
        flight.leave()
        if flight.feed.last:
            self._close(flight)
        else:
            self._service.spawn(flight.see_out()).add_done_callback(lambda _: self._close(flight))

    async def meter(self) -> None:
        """Charges keys for output as it is made."""
        while True:
            await asyncio.sleep(METER_INTERVAL_S)
            for allowance in self._keyring.allowances.values():
                allowance.requests.catch_up()
                allowance.tokens.catch_up()
            if any(allowance.tokens.per_minute for allowance in self._keyring.allowances.values()):
                for flight in self.flights:
                    flight.meter()

    def abandon_all(self) -> None:
        """At the end of a drain. Streams that need this gateway fail; others only lose a reader."""
        for flight in self.flights:
            if not flight.opened.detached:
                flight.give_up(_SHUTTING_DOWN)

    def _admit(self, opened: Opened, head: Head, records: OpeningRecords, engines: list[Heartbeat]) -> Flight:
        """Nothing waits between the checks and the counts, so no other order gets in between."""
        allowance = self._keyring.allowance(opened.key_name)
        allowance.streams.check(1)
        remembered = records.head_bytes + records.schema_bytes
        allowance.memory.check(remembered)
        allowance.check_choices(opened.model_hash, opened.choices, self._wiring.loads.free(engines))
        allowance.pay_for_request(opened.prompt_tokens, records.size, records.image_bytes)
        flight = Flight(self._wiring, opened, head, allowance, Hold(allowance.memory, remembered))
        self.flights.add(flight)
        return flight

    def _check_pipelines(self, order: Order) -> None:
        needed = {}
        if order.lists_tokens:
            needed[LISTS_TOKENS] = "Token ids and continuous usage"
        if order.images or order.pooling or order.prompt_logprobs is not None:
            needed[PROMPT_ENTRIES] = "Images, embeddings, scores and prompt logprobs"
        for feature, what in needed.items():
            if any(feature not in beat.features for beat in self._presence.roster.alive("pipeline")):
                message = f"{what} need a newer release of every pipeline worker."
                raise ApiError(400, message, code="unsupported_feature")

    def _granted_wishes(self, order: Order) -> list[str]:
        roster, model = self._presence.roster, order.model
        return [wish for wish in order.wishes if roster.engines(model.name, model.hash, [*order.needs, wish])]

    def _engines(self, order: Order) -> list[Heartbeat]:
        roster, model = self._presence.roster, order.model
        # Another version serves only if the chosen one has just left, or lacks a feature.
        for version in (model.version, None):
            if engines := roster.engines(model.name, model.hash, order.needs, version):
                return engines
        if roster.engines(model.name, model.hash):
            message = f"No engine for this model has all that the request needs: {', '.join(order.needs)}."
            raise ApiError(400, message, code="unsupported_feature")
        raise ApiError(503, "The last engine for this model has just left; try again.", code="no_engine")

    def _opened(self, order: Order, caller: Caller, engine: Heartbeat) -> Opened:
        address = StreamAddress(int(now_ms()), member_lane(engine.id), self._wiring.inbox.lane)
        opened = Opened(
            t=caller.arrived_ms,
            id=new_stream_id(order.id_prefix, address),
            api=order.api,
            model=order.model.name,
            model_hash=order.model.hash,
            choices=order.choices,
            prompt_tokens=sum(map(len, order.prompts)),
            parsing=order.parsing,
            needs=order.needs,
            deadline=caller.arrived_ms + self._settings.request_timeout * 1000,
            engine=engine.id,
            model_version=engine.version_of(order.model.name),
            gateway=self._presence.id,
            detached=order.is_detached,
            keep=order.is_kept,
            lists_tokens=order.lists_tokens,
            view={name: True for name, value in order.view.items() if value is True},
            key_name=caller.key_name,
            user=order.user,
            other_users=order.other_users,
            x_request_id=caller.request_id or order.request_id,
            traceparent=caller.traceparent,
            confirms_delivery=order.queued is None,
            parser_fingerprint=parser_fingerprint(order.parsing),
            span=tracing.present_traceparent(),
            weight=self._keyring.allowance(caller.key_name).limits.weight,
        )
        if order.queued:
            self._mark_queued(opened, order.queued)
        return opened

    def _mark_queued(self, opened: Opened, queued: Queued) -> None:
        """It may wait in an engine, or for one, and its time counts only from when it begins."""
        settings = self._settings
        opened.queued, opened.timeout_s = True, settings.request_timeout
        opened.batch_id, opened.custom_id = queued.batch_id, queued.custom_id
        longest_s = max(settings.retention_hours * 3600 * SAFE_RETENTION, settings.request_timeout)
        opened.deadline = min(
            queued.expires_ms + settings.request_timeout * 1000, opened.t + longest_s * 1000
        )
        if queued.stream_id:
            opened.id, opened.renewed = queued.stream_id, now_ms()

    def _close(self, flight: Flight) -> None:
        self.flights.remove(flight)
        self._router.forget(flight)
        if flight.needs_receipt:
            self._receipts.add(flight.opened.id, flight.feed.address.tokens_lane)
        flight.close()


def _demand(order: Order) -> Demand:
    adapter = order.model.name if order.model.parent else None
    return Demand(
        choices=order.choices,
        prompt_tokens=sum(map(len, order.prompts)),
        prefixes=[
            prefix_hashes(prompt, adapter, order.cache_salt) for prompt in order.prompts[:ROUTED_PROMPTS]
        ],
        conversation=(order.conversation or "").encode() or order.prompts[0][:PROMPT_START_TOKENS].tobytes(),
        is_anonymous=not order.conversation,
    )


def _limit_kept_size(order: Order) -> None:
    """Lowers a default `max_tokens` to fit, and refuses the client's own.

    A single choice needs no limit, since the model's context bounds it.
    """
    sampling = order.sampling
    if not order.is_kept or order.choices == 1:
        return
    most = MAX_KEPT_TOKENS // order.choices
    if sampling.logprobs is not None:
        most = min(most, MAX_KEPT_LOGPROBS // (order.choices * (sampling.logprobs + 1)))
    if sampling.max_tokens <= most:
        return
    if order.has_max_tokens or sampling.min_tokens > most:
        message = (
            f"A resumable or queued request of several choices may have {MAX_KEPT_TOKENS} tokens and "
            f"{MAX_KEPT_LOGPROBS} logprobs. Lower `max_tokens` to {most}, or ask for fewer choices."
        )
        raise ApiError(400, message, param="max_tokens", code="invalid_value")
    sampling.max_tokens = most
