"""Gets a line its one answer, whatever has died on the way.

A stream's id is claimed in the journal before Kafka hears of the stream. So a successor collects that stream,
and starts another only once it is certain that the first gave no answer and never will.
"""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from tailrace_gateway.admission.pools import Hold
from tailrace_gateway.api import PREPARERS
from tailrace_gateway.api.common.errors import event_error, quoted
from tailrace_gateway.dispatch.answers import Answer, failure, success
from tailrace_gateway.dispatch.journal import Journal
from tailrace_gateway.dispatch.lines import Line, read_line
from tailrace_gateway.dispatch.names import ModelNames
from tailrace_gateway.dispatch.room import Place
from tailrace_gateway.dispatch.waiting import may_pass, patiently, pause_after
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import LARGE_BYTES, offload, work_for
from tailrace_gateway.streams.event_log import EventLog
from tailrace_gateway.streams.flight import Flight
from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.streams.results.stored import Stored
from tailrace_gateway.types import Caller, Queued
from tailrace_runtime.clock import now_ms
from tailrace_runtime.json.extent import Extent
from tailrace_schemas.queue import Claim
from tailrace_schemas.tokens import ABANDONED, RECORDS_LOST

log = logging.getLogger("tailrace.dispatcher")
# Streams of one line that may fail through no fault of the line's.
MAX_STREAMS = 5
_NOT_ITS_FAULT = (RECORDS_LOST.code, "engine_lost", "model_unavailable", "parser_changed")
# Of each key: the lines that are in memory at once, which they are only until their streams have started.
SMALL_LINES, LARGE_LINES = 64, 1


@dataclass(frozen=True, slots=True)
class Request:
    # In the journal.
    name: str
    caller: Caller
    size: int
    # Gives its line. Raises `FileNotFoundError` if that is gone.
    load: Callable[[], Awaitable[bytes]]
    endpoint: str | None = None
    batch_id: str | None = None
    expires_ms: float = float("inf")


@dataclass(slots=True)
class Label:
    """What an answer repeats of its line, as far as that could be read."""

    custom_id: str | None = None
    url: str = ""


class Runner:
    def __init__(self, hub: Hub, names: ModelNames) -> None:
        self._hub, self._names = hub, names
        self._small: defaultdict[str | None, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(SMALL_LINES)
        )
        self._large: defaultdict[str | None, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(LARGE_LINES)
        )

    def turn(self, key_name: str | None, size: int) -> asyncio.Semaphore:
        """To have a request's body in memory."""
        return (self._large if size > LARGE_BYTES else self._small)[key_name]

    async def answer(self, journal: Journal, request: Request, place: Place) -> tuple[Label, Answer]:
        work_for(request.caller.key_name)
        label = Label()
        answer = await self._answer(journal, request, place, label)
        if label.custom_id is None:
            async with self.turn(request.caller.key_name, request.size):
                with contextlib.suppress(ApiError):
                    await self._read(await request.load(), label)
        return label, answer

    async def _answer(self, journal: Journal, request: Request, place: Place, label: Label) -> Answer:
        settled: set[str] = set()
        failures = 0
        while True:
            for stream_id in [one for one in journal.claims.get(request.name, ()) if one not in settled]:
                settled.add(stream_id)
                stored = await self.collect(stream_id, request.caller)
                if not stored and await patiently(self._hub.kept.is_deleted, stream_id):
                    return failure(ApiError(410, "The request has been erased.", code="erased"), stream_id)
                if not stored or _has_waited_too_long(stored):
                    continue
                answer = await offload(stored.size, answer_of, stored)
                failures += 1
                if not answer.error or not _deserves_another_try(answer.error) or failures == MAX_STREAMS:
                    return answer
            await place.take()
            try:
                return await self._try(journal, request, label)
            except ApiError as error:
                has_claim = len(journal.claims.get(request.name, ())) > len(settled)
                if error.code == "kafka_refused" or not (has_claim or may_pass(error)):
                    return failure(error)
                if may_pass(error):
                    await pause_after(error)
            except FileNotFoundError:
                raise
            except Exception:
                log.exception("Could not answer", extra={"fields": {"request": request.name}})
                return failure(
                    ApiError(500, "The dispatcher failed; its log has the cause.", code="server_error")
                )

    async def collect(self, stream_id: str, caller: Caller) -> Stored | None:
        """Waits for the end of a claimed stream. None if it has not run, and then it never will."""
        hub = self._hub
        stored = await patiently(hub.kept.find, stream_id, caller)
        if not (stored and stored.last):
            await hub.queue.abandon(stream_id)
            stored = await patiently(hub.kept.outcome, stream_id, caller, opens_by_ms=0)
        if stored and stored.last and stored.last.payload.get("code") != ABANDONED.code:
            return stored
        return None

    async def call_off(self, stream_id: str) -> None:
        """A claimed stream. In this order, since one that opened between the two would go on."""
        await self._hub.queue.abandon(stream_id)
        self._hub.kept.call_off(stream_id)

    async def _try(self, journal: Journal, request: Request, label: Label) -> Answer:
        """An error after the claim proves nothing. Only the stream's result tells how it has ended."""
        async with self.turn(request.caller.key_name, request.size):
            flight = await self._start(journal, request, label)
        try:
            choices = await flight.gather()
            assert flight.feed.last is not None
            size = sum(flight.head_bytes + events.json_bytes for events in choices)
            return await offload(size, success, flight.head, choices, flight.feed.last.payload["usage"])
        finally:
            self._hub.streams.leave(flight)

    async def _read(self, text: bytes, label: Label) -> Line:
        line = await offload(len(text), read_line, text, self._hub.settings.max_body_bytes)
        label.custom_id, label.url = line.custom_id, str(line.fields.get("url"))[:64]
        return line

    async def _start(self, journal: Journal, request: Request, label: Label) -> Flight:
        hub, caller = self._hub, self.authorize(request.caller)
        text = await request.load()
        with Hold(hub.keyring.allowance(caller.key_name).memory) as memory:
            caller = replace(caller, arrived_ms=now_ms(), hold_memory=memory.grow)
            extent = await offload(len(text), Extent().add, text)
            memory.grow(extent.footprint)
            line = await self._read(text, label)
            prepare, body = PREPARERS[line.url(request.endpoint)], line.body(extent)
            self.check_model(line.model, caller)
            order = await prepare(body, caller, hub)
            order.background = False
            order.queued = Queued(request.expires_ms, batch_id=request.batch_id, custom_id=line.custom_id)
            return await hub.streams.start(order, caller, partial(claim, journal, hub, request.name))

    def authorize(self, caller: Caller) -> Caller:
        """Return the caller with only the models that its team may still use.

        A request that holds a place when its team loses its key gets a 503, and so tries again later.
        """
        if self._hub.keyring.lacks_key(caller.key_name):
            raise ApiError(503, "The team has no API key on this dispatcher.", code="unavailable")
        models = self._hub.keyring.allowance(caller.key_name).limits.models
        if models is None:
            return caller
        earlier = models if caller.allowed_models is None else caller.allowed_models
        return replace(caller, allowed_models=[model for model in earlier if model in models])

    def knows(self, model: str | None, allowed: list[str] | None) -> bool:
        return model in self._names.known and (allowed is None or model in allowed)

    def check_model(self, model: str | None, caller: Caller) -> None:
        """The catalog would call a model unknown whose engines have been away for long."""
        if model is None:
            return
        if not self.knows(model, caller.allowed_models):
            message = (
                f"The model {quoted(model)} does not exist: no engine has served it to this API key, "
                "and --queued-models does not name it."
            )
            raise ApiError(404, message, param="model", code="model_not_found")
        if not self._hub.catalog.is_served(model):
            raise ApiError(503, "No engine serves the model just now.", code="no_engine")


async def claim(journal: Journal, hub: Hub, name: str, stream_id: str) -> None:
    await journal.claim(name, stream_id, Claim(opens_by=now_ms() + hub.wiring.start_wait_s * 1000))


def answer_of(stored: Stored) -> Answer:
    """Of a stream that has ended."""
    head, last = stored.start.head, stored.last
    assert last is not None and stored.events is not None
    if last.is_error:
        return failure(event_error(last.payload), head.id)
    choices = [EventLog() for _ in range(head.choices)]
    for event in stored.events:
        number, _, _ = event
        choices[number].add([event])
    return success(head, choices, last.payload["usage"])


def _has_waited_too_long(stored: Stored) -> bool:
    """A stream must end before its records expire. Its line can wait for longer, so it gets a new one."""
    assert stored.last is not None
    ending = stored.last.payload
    return bool(ending.get("code") == "deadline_exceeded" and ending["t"] >= stored.start.deadline)


def _deserves_another_try(error: ApiError) -> bool:
    return may_pass(error) or error.code in _NOT_ITS_FAULT
