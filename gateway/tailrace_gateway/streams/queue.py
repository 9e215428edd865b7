"""Puts work into the queue, from which dispatchers start it."""

from collections import Counter
from typing import Literal

from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage.stream_store import StreamStore
from tailrace_gateway.storage.work import cancel_response
from tailrace_gateway.streams.transport import StreamTransport
from tailrace_gateway.types import Caller
from tailrace_runtime.clock import now_ms
from tailrace_runtime.kafka.topics import HOUR_MS, Topic
from tailrace_runtime.membership.roster import Roster
from tailrace_schemas.records.heartbeats import QUEUE, Heartbeat
from tailrace_schemas.records.ids import StreamAddress, member_lane, new_stream_id, stream_address
from tailrace_schemas.records.queue import QueueEntry
from tailrace_schemas.records.results import Start
from tailrace_schemas.records.tokens import Abandoned, Failure, Opened

LONGEST_WAIT_MS = 24 * HOUR_MS
# A dispatcher has each waiting response in memory. Lines of batches and submissions count too.
MAX_WAITING_PER_KEY = 1_000_000


class WorkQueue:
    def __init__(self, store: StreamStore, transport: StreamTransport, roster: Roster) -> None:
        self._store, self._transport, self._roster = store, transport, roster

    @property
    def dispatchers(self) -> list[Heartbeat]:
        return [beat for beat in self._roster.alive("dispatcher") if QUEUE in beat.features]

    @property
    def is_served(self) -> bool:
        return bool(self.dispatchers)

    def takes(self, model: str) -> bool:
        return any(model in beat.names for beat in self.dispatchers)

    def waiting(self, key_name: str | None) -> Counter[str]:
        """Count a key's unfinished queued requests, by model."""
        counts: Counter[str] = Counter()
        for beat in self.dispatchers:
            for backlog in beat.backlog:
                if backlog.key_name == key_name:
                    counts[backlog.model] += backlog.requests
        return counts

    def new_response_id(self, model: str) -> str:
        """Return an id in the least loaded engine's lane. Any engine can write there, but at more cost."""
        engines = self._roster.engines(model)
        lane = member_lane(min(engines, key=self._transport.loads.of).id) if engines else 0
        return new_stream_id("resp_", StreamAddress(int(now_ms()), lane, self._transport.inbox.lane))

    def check_room(self, key_name: str | None) -> None:
        if self.waiting(key_name).total() >= MAX_WAITING_PER_KEY:
            message = f"This API key has {MAX_WAITING_PER_KEY} requests waiting."
            raise ApiError(429, message, code="rate_limit_exceeded", retry_after=60)

    def cancel_unopened(self, start: Start, failure: Failure) -> None:
        """End a queued response, unless its stream has been opened."""
        address = stream_address(start.head.id)
        assert address is not None
        self._transport.append(address.tokens_lane, never_run_entry(start, failure))

    async def abandon(self, stream_id: str) -> None:
        """Ensure that the stream can never open, unless it has already. The order in its lane decides."""
        if address := stream_address(stream_id):
            self._transport.append(address.tokens_lane, Abandoned(t=now_ms(), id=stream_id))
            await self.flush()

    async def flush(self) -> None:
        """Wait until Kafka has every entry that was written to a stream's lane so far."""
        await self._transport.writer.flush(Topic.TOKENS)

    async def withdraw(self, start: Start) -> None:
        """Take a cancelled response off the queue, so that it stops counting as waiting."""
        await self._store.database.write(cancel_response, start)


def never_run_entry(start: Start, failure: Failure) -> Opened:
    """Return the entry that ends a queued response that never ran."""
    return Opened(
        t=now_ms(),
        id=start.head.id,
        api=start.head.api,
        model=start.head.model,
        model_hash="",
        prompt_tokens=0,
        deadline=start.deadline,
        detached=True,
        keep=True,
        key_name=start.key_name,
        queued=True,
        renewed=now_ms(),
        failure=failure,
    )


def queue_entry(
    kind: Literal["batch", "response"], work_id: str, caller: Caller, model: str = ""
) -> QueueEntry:
    return QueueEntry(
        kind=kind,
        id=work_id,
        key_name=caller.key_name,
        key_id=caller.key_id,
        user=caller.user,
        # A list of denied models is applied when the work starts.
        allowed_models=caller.allowed_models if isinstance(caller.allowed_models, list) else None,
        model=model,
        expires=caller.arrived_ms + LONGEST_WAIT_MS,
        x_request_id=caller.request_id,
        traceparent=caller.traceparent,
    )
