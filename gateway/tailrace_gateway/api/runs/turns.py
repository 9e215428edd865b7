"""Runs one turn of the model as a stream, exactly once, whichever processes die along the way."""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any

from tailrace_gateway.api.common.errors import event_error
from tailrace_gateway.api.runs.journal import Journal
from tailrace_gateway.api.runs.shutdown import Shutdown
from tailrace_gateway.errors import ApiError
from tailrace_gateway.retries import is_retryable, retry_forever
from tailrace_gateway.streams.run_reader import Relay
from tailrace_gateway.streams.starter import StreamStarter
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_gateway.types import Caller, GenerationRequest
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.event_log import EventLog
from tailrace_runtime.events import error_event
from tailrace_schemas.records.clean import Event, Usage
from tailrace_schemas.records.tokens import NOT_STARTED, RECORDS_LOST, Failure


@dataclass(frozen=True)
class EndedTurn:
    events: list[Event]
    view: dict[str, Any]
    is_summary: bool

    @property
    def usage(self) -> Usage:
        return Usage.model_validate(self.events[-1][2]["usage"])

    @property
    def error(self) -> Failure | None:
        _, kind, payload = self.events[-1]
        return event_error(payload).as_failure() if kind == "error" else None

    def payloads(self, kind: str) -> list[Any]:
        return [payload for _, its_kind, payload in self.events if its_kind == kind]


@dataclass(frozen=True)
class Turns:
    starter: StreamStarter
    stored_streams: StoredStreams
    shutdown: Shutdown

    async def run(
        self, journal: Journal, generation: GenerationRequest, caller: Caller, *, is_summary: bool
    ) -> EndedTurn:
        """Raise `ApiError` if the turn has written nothing, so that it may be tried again."""
        try:
            if ended := await self._follow(journal, generation, caller, is_summary):
                return await _unless_refused(journal, ended)
            refusal = ApiError.from_failure(NOT_STARTED)
        except ApiError as error:
            if not journal.open_turn:
                raise
            refusal = error
        # After the claim an error proves nothing: only the stored result shows how the stream has ended.
        if ended := await self.resume(journal, caller):
            return ended
        raise refusal

    async def resume(self, journal: Journal, caller: Caller) -> EndedTurn | None:
        """Wait for the turn that the journal has claimed. Return None if it has written nothing."""
        if ended := await self._collect(journal, caller):
            with contextlib.suppress(ApiError):
                return await _unless_refused(journal, ended)
        else:
            await journal.save()
        return None

    async def cancel(self, journal: Journal, caller: Caller) -> EndedTurn | None:
        """Stop the turn that the journal has claimed, if there is one, and return what it has written."""
        if not (journal.open_turn and journal.open_turn.stream_id):
            return None
        await self.stored_streams.cancel_claimed(journal.open_turn.stream_id)
        return await self._collect(journal, caller)

    async def _follow(
        self, journal: Journal, generation: GenerationRequest, caller: Caller, is_summary: bool
    ) -> EndedTurn | None:
        """Start the stream and relay its text. Return None if only the database knows its real end."""
        claim = partial(journal.claim, is_shown=not is_summary) if journal.is_stored else None
        async with self.shutdown.postponed():
            stream = await self.starter.start(generation, caller, claim)
        # A successor finds the id in the journal, so a detached stream goes on if this process leaves.
        stream.client_knows_id = True
        log, relay = EventLog(), Relay(journal.feed, journal.event_count)

        def take(events: list[Event]) -> None:
            stream.feed.hold(log.add(events))
            if not is_summary:
                relay.take(events)

        try:
            await stream.subscription.read_all(take)
        finally:
            self.starter.leave(stream)
        return (
            None if stream.feed.failed_here and claim else EndedTurn(list(log), stream.head.view, is_summary)
        )

    async def _collect(self, journal: Journal, caller: Caller) -> EndedTurn | None:
        step = journal.open_turn
        assert step and step.stream_id
        if (stored := await self.stored_streams.collect(step.stream_id, caller)) and stored.events:
            return EndedTurn(list(stored.events), stored.start.head.view, not step.is_shown)
        stored = await retry_forever(self.stored_streams.find, step.stream_id, caller)
        # If it had begun, Kafka has lost it. Readers may have some of its text, so it cannot be replaced.
        is_lost = stored is not None and stored.has_begun
        return EndedTurn([error_event(RECORDS_LOST, now_ms())], {}, not step.is_shown) if is_lost else None


async def _unless_refused(journal: Journal, ended: EndedTurn) -> EndedTurn:
    if not (failure := ended.error) or any(kind not in ("start", "error") for _, kind, _ in ended.events):
        return ended
    refusal = ApiError.from_failure(NOT_STARTED if failure.code == "engine_lost" else failure)
    if not is_retryable(refusal):
        return ended
    await journal.save()
    raise refusal
