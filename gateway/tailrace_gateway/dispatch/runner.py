"""Produces exactly one answer for a line, whichever processes die along the way.

A stream's id is claimed in the database before the stream is written to Kafka. So a successor collects it,
and starts another only once it is certain that the first gave no answer and never will.
"""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, replace

from tailrace_gateway.api.common.errors import event_error
from tailrace_gateway.api.common.operations import Operation
from tailrace_gateway.api.guarding.input import InputGuard
from tailrace_gateway.dispatch.answers import Answer, failure, success
from tailrace_gateway.dispatch.launcher import DISPATCHER_FAILED, Launcher
from tailrace_gateway.dispatch.lease import Lease
from tailrace_gateway.dispatch.limiter import Permit
from tailrace_gateway.dispatch.lines import Line, read_line
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import offload, set_current_key
from tailrace_gateway.retries import is_retryable, pause_after, retry_forever
from tailrace_gateway.storage.stored_stream import StoredStream
from tailrace_gateway.streams.owned import OwnedStream
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_gateway.types import Caller, Queued
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.digests import users_in
from tailrace_runtime.encoding.event_log import EventLog
from tailrace_runtime.encoding.json_size import JsonSize
from tailrace_schemas.records.tokens import RECORDS_LOST

log = logging.getLogger("tailrace.dispatcher")
# A line gets at most this many streams if they keep failing through no fault of its own.
MAX_STREAMS = 5
_RETRYABLE_CODES = (RECORDS_LOST.code, "engine_lost", "model_unavailable", "parser_changed")


@dataclass(frozen=True, slots=True)
class QueuedRequest:
    # The name under which the request's streams are claimed.
    name: str
    caller: Caller
    size: int
    # This returns the request's line, or raises `FileNotFoundError` if the line is gone.
    load: Callable[[], Awaitable[bytes]]
    endpoint: str | None = None
    batch_id: str | None = None
    expires_ms: float = float("inf")


@dataclass(slots=True)
class Label:
    """The fields that an answer repeats from its line, as far as they could be read."""

    custom_id: str | None = None
    url: str = ""
    # The digests of its user's names.
    users: Collection[str] = ()


class RequestRunner:
    def __init__(
        self,
        launcher: Launcher,
        stored_streams: StoredStreams,
        operations: list[Operation],
        input_guard: InputGuard,
        max_body_bytes: int,
    ) -> None:
        self._launcher, self._stored_streams = launcher, stored_streams
        self._input_guard, self._max_body_bytes = input_guard, max_body_bytes
        self._routes = {path: one for one in operations if one.prepare for path in (one.path, *one.aliases)}

    async def answer(self, lease: Lease, request: QueuedRequest, permit: Permit) -> tuple[Label, Answer]:
        set_current_key(request.caller.key_name)
        label = Label()
        answer = await self._answer(lease, request, permit, label)
        if label.custom_id is None:
            async with self._launcher.body_slot(request.caller.key_name, request.size):
                with contextlib.suppress(ApiError):
                    await self._read(await request.load(), label)
        return label, answer

    async def _answer(self, lease: Lease, request: QueuedRequest, permit: Permit, label: Label) -> Answer:
        settled: set[str] = set()
        failures = 0
        while True:
            for stream_id in [one for one in lease.claims.get(request.name, ()) if one not in settled]:
                settled.add(stream_id)
                stored = await self._stored_streams.collect(stream_id, request.caller)
                if not stored and await retry_forever(self._stored_streams.is_deleted, stream_id):
                    return failure(ApiError(410, "The request has been erased.", code="erased"), stream_id)
                if not stored or _has_waited_too_long(stored):
                    continue
                answer = await offload(stored.size, answer_of, stored)
                failures += 1
                if not answer.error or not _should_retry(answer.error) or failures == MAX_STREAMS:
                    return answer
            await permit.take()
            try:
                return await self._try(lease, request, label)
            except ApiError as error:
                has_claim = len(lease.claims.get(request.name, ())) > len(settled)
                if error.code == "kafka_refused" or not (has_claim or is_retryable(error)):
                    return failure(error)
                if is_retryable(error):
                    await pause_after(error)
            except FileNotFoundError:
                raise
            except Exception:
                log.exception("Could not answer", extra={"fields": {"request": request.name}})
                return failure(ApiError.from_failure(DISPATCHER_FAILED))

    async def _try(self, lease: Lease, request: QueuedRequest, label: Label) -> Answer:
        """Run one stream. After the claim an error proves nothing: only the result shows how it ended."""
        async with self._launcher.body_slot(request.caller.key_name, request.size):
            stream = await self._start(lease, request, label)
        try:
            choices = await stream.gather()
            assert stream.feed.last is not None
            size = sum(stream.head_bytes + events.json_bytes for events in choices)
            return await offload(size, success, stream.head, choices, stream.feed.last.payload["usage"])
        finally:
            self._launcher.leave(stream)

    async def _read(self, text: bytes, label: Label) -> Line:
        line = await offload(len(text), read_line, text, self._max_body_bytes)
        label.custom_id, label.url = line.custom_id, str(line.fields.get("url"))[:64]
        label.users = users_in(line.fields.get("body"))
        return line

    async def _start(self, lease: Lease, request: QueuedRequest, label: Label) -> OwnedStream:
        caller = self._launcher.authorize(request.caller)
        text = await request.load()
        with self._launcher.hold_memory(caller.key_name) as memory:
            caller = replace(caller, arrived_ms=now_ms(), hold_memory=memory.grow)
            extent = await offload(len(text), JsonSize().add, text)
            memory.grow(extent.footprint)
            line = await self._read(text, label)
            operation, body = line.operation(self._routes, request.endpoint), line.body(extent)
            assert operation.prepare is not None
            self._launcher.check_model(line.model, caller)
            body, caller = await self._input_guard.check(operation, body, caller)
            generation = await operation.prepare(body, caller)
            generation.background = False
            generation.queued = Queued(
                request.expires_ms, batch_id=request.batch_id, custom_id=line.custom_id
            )
            return await self._launcher.start(generation, caller, lease, request.name)


def answer_of(stored: StoredStream) -> Answer:
    """Return the answer of a stream that has ended."""
    head, last = stored.start.head, stored.last
    assert last is not None and stored.events is not None
    if last.is_error:
        return failure(event_error(last.payload), head.id)
    choices = [EventLog() for _ in range(head.choices)]
    for event in stored.events:
        number, _, _ = event
        choices[number].add([event])
    return success(head, choices, last.payload["usage"])


def _has_waited_too_long(stored: StoredStream) -> bool:
    """Return whether a stream had to end before its records expired. Its line then gets a new stream."""
    assert stored.last is not None
    ending = stored.last.payload
    return bool(ending.get("code") == "deadline_exceeded" and ending["t"] >= stored.start.deadline)


def _should_retry(error: ApiError) -> bool:
    return is_retryable(error) or error.code in _RETRYABLE_CODES
