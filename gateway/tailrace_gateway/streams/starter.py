"""Starts streams: admits an order, picks its engine, and writes it to Kafka."""

from tailrace_gateway.admission.keys import Keyring
from tailrace_gateway.errors import ApiError
from tailrace_gateway.streams.flight import Flight, Wiring
from tailrace_gateway.types import Caller, Order
from tailrace_runtime.clock import now_ms
from tailrace_runtime.presence import Presence
from tailrace_runtime.service import Service
from tailrace_schemas.heartbeats import Heartbeat
from tailrace_schemas.ids import StreamAddress, member_lane, new_stream_id
from tailrace_schemas.results import Head, Start
from tailrace_schemas.tokens import Failure, Opened

PROMPT_START_TOKENS = 64
_SHUTTING_DOWN = Failure(code="shutting_down", message="The gateway is shutting down.", status=503)


class Streams:
    def __init__(self, service: Service, wiring: Wiring, presence: Presence, keyring: Keyring) -> None:
        self._service, self._wiring, self._presence, self._keyring = service, wiring, presence, keyring
        self._settings = wiring.settings
        self.flights: set[Flight] = set()

    async def start(self, order: Order, caller: Caller) -> Flight:
        """Returns once an engine has accepted the job, or the log holds a background one. Then `leave`."""
        if len(self.flights) >= self._settings.max_concurrent_requests:
            raise ApiError(429, "The gateway is full; try again shortly.", code="overloaded")
        engine = self._route(order)
        address = StreamAddress(int(now_ms()), member_lane(engine.id), self._wiring.inbox.lane)
        opened = self._opened(order, caller, new_stream_id(order.id_prefix, address), engine)
        head = _head(order, opened)
        flight = Flight(self._wiring, opened, head, self._keyring.allowance(caller.key_name))
        self.flights.add(flight)
        try:
            start = _start(order, opened, head) if opened.keep else None
            await flight.submit(order.job(), start, in_background=order.background)
        except BaseException as error:
            self.leave(flight)
            if isinstance(error, ApiError):
                error.stream_id = opened.id
            raise
        flight.introduced = order.stream or order.background
        return flight

    def leave(self, flight: Flight) -> None:
        """Its caller has what it wants, or has gone."""
        flight.leave()
        if flight.subscription.last:
            self._close(flight)
        else:
            self._service.spawn(flight.see_out()).add_done_callback(lambda _: self._close(flight))

    def abandon_all(self) -> None:
        """At the end of a drain. Streams that need this gateway fail; others only lose a reader."""
        for flight in self.flights:
            if not flight.opened.detached:
                flight.give_up(_SHUTTING_DOWN)

    def _opened(self, order: Order, caller: Caller, stream_id: str, engine: Heartbeat) -> Opened:
        return Opened(
            t=caller.arrived_ms,
            id=stream_id,
            api=order.api,
            model=order.model.name,
            model_hash=order.model.hash,
            choices=order.choices,
            prompt_tokens=sum(map(len, order.prompts)),
            parsing=order.parsing,
            needs=order.needs,
            deadline=caller.arrived_ms + self._settings.request_timeout * 1000,
            engine=engine.id,
            gateway=self._presence.id,
            detached=order.is_detached,
            keep=order.is_kept,
            view={name: True for name, value in order.view.items() if value is True},
            key_name=caller.key_name,
            user=order.user,
            x_request_id=caller.request_id,
            traceparent=caller.traceparent,
        )

    def _route(self, order: Order) -> Heartbeat:
        roster, model = self._presence.roster, order.model
        engines = roster.engines(model.name, model.hash, order.needs)
        if not engines and roster.engines(model.name, model.hash):
            message = f"No engine for this model has all that the request needs: {', '.join(order.needs)}."
            raise ApiError(400, message, code="unsupported_feature")
        if not engines:
            raise ApiError(503, "The last engine for this model has just left; try again.", code="no_engine")
        key = (
            order.conversation.encode()
            if order.conversation
            else order.prompts[0][:PROMPT_START_TOKENS].tobytes()
        )
        return self._wiring.router.choose(engines, key, order.choices)

    def _close(self, flight: Flight) -> None:
        self.flights.remove(flight)
        flight.close()


def _head(order: Order, opened: Opened) -> Head:
    return Head(
        id=opened.id,
        api=order.api,
        model=opened.model,
        created=int(opened.t / 1000),
        prompt_tokens=opened.prompt_tokens,
        choices=opened.choices,
        view=order.view,
    )


def _start(order: Order, opened: Opened, head: Head) -> Start:
    return Start(
        head=head,
        deadline=opened.deadline,
        key_name=opened.key_name,
        resumable=order.resumable,
        background=order.background,
        context=order.context,
    )
