"""Puts work into the queue, from which dispatchers start it."""

import asyncio
import logging
from collections import Counter
from typing import Literal
from zlib import crc32

from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.allowance import Allowance
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.offload import offload
from tailrace_gateway.streams.records import start_record
from tailrace_gateway.streams.results.stored import StoredStream
from tailrace_gateway.streams.transport import StreamTransport
from tailrace_gateway.types import Caller
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.outbox import Refused
from tailrace_runtime.kafka.topics import HOUR_MS, Topic
from tailrace_runtime.membership.roster import Roster
from tailrace_schemas.records.heartbeats import QUEUE, Heartbeat
from tailrace_schemas.records.ids import StreamAddress, member_lane, new_stream_id, stream_address
from tailrace_schemas.records.queue import ENTRIES, QueueEntry
from tailrace_schemas.records.results import Start, result_key
from tailrace_schemas.records.tokens import NOT_STARTED, Abandoned, Failure, Opened

log = logging.getLogger("tailrace.gateway")
LONGEST_WAIT_MS = 24 * HOUR_MS
# A dispatcher has each waiting response in memory. Lines of batches and submissions count too.
MAX_WAITING_PER_KEY = 1_000_000


class WorkQueue:
    def __init__(
        self, cluster: Cluster, transport: StreamTransport, roster: Roster, keyring: Keyring
    ) -> None:
        self._cluster, self._transport, self._roster, self._keyring = cluster, transport, roster, keyring

    @property
    def dispatchers(self) -> list[Heartbeat]:
        return [beat for beat in self._roster.alive("dispatcher") if QUEUE in beat.features]

    @property
    def is_served(self) -> bool:
        return bool(self.dispatchers) and not self._cluster.problem(Topic.QUEUE)

    def check_usable(self) -> None:
        if problem := self._cluster.problem(Topic.QUEUE):
            message = f"No batch can start, as {problem}. `tailrace topics --create` creates it."
            raise ApiError(503, message, code="queue_unavailable")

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

    async def add_response(self, start: Start, weight: int, image_bytes: int, caller: Caller) -> StoredStream:
        """Queue a background response. Afterwards it can be looked up, and runs even if processes die."""
        transport, head, allowance = self._transport, start.head, self._keyring.allowance(caller.key_name)
        if self.waiting(caller.key_name).total() >= MAX_WAITING_PER_KEY:
            message = f"This API key has {MAX_WAITING_PER_KEY} requests waiting."
            raise ApiError(429, message, code="rate_limit_exceeded", retry_after=60)
        record = await offload(weight, start_record, start, transport.max_start_bytes)
        allowance.pay_for_request(head.prompt_tokens, len(record), image_bytes)
        key = result_key(head.id, "start")
        await self._write(Topic.RESULTS, transport.inbox.lane, record, key, allowance)
        await self.add(queue_entry("response", head.id, caller, head.model))
        return StoredStream(start, int(now_ms()), len(record))

    async def add(self, entry: QueueEntry) -> None:
        """Write a queue entry, which replaces any earlier entry with the same id."""
        lane = self._lane(entry.id if entry.kind == "batch" else f"{entry.key_name} {entry.model}")
        allowance = self._keyring.allowance(entry.key_name)
        await self._write(Topic.QUEUE, lane, encode(entry), f"{ENTRIES}{entry.id}".encode(), allowance)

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

    def withdraw(self, start: Start) -> None:
        """Remove a cancelled response's queue entry, so that it stops counting as waiting."""
        lane = self._lane(f"{start.key_name} {start.head.model}")
        self._transport.writer.send(Topic.QUEUE, lane, None, f"{ENTRIES}{start.head.id}".encode())

    def _lane(self, name: str) -> int:
        """Hash a name to a lane. A key's responses for one model share a lane, and so start in order."""
        return crc32(name.encode()) % self._cluster.partitions(Topic.QUEUE)

    async def _write(self, topic: Topic, lane: int, value: bytes, key: bytes, allowance: Allowance) -> None:
        if not (writer := self._transport.writer_for(len(value), allowance)):
            raise ApiError(503, "Too much is waiting to be written to Kafka; try again.", code="unavailable")
        allowance.unsent_bytes += len(value)
        try:
            await asyncio.wait_for(writer.write(topic, lane, value, key), self._transport.start_wait_s)
        except TimeoutError:
            raise ApiError.from_failure(NOT_STARTED) from None
        except Refused as refusal:
            log.error("%s", refusal)
            raise ApiError(500, "Kafka refused; the gateway's log says why.", code="kafka_refused") from None
        finally:
            allowance.unsent_bytes -= len(value)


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
        allowed_models=caller.allowed_models,
        model=model,
        expires=caller.arrived_ms + LONGEST_WAIT_MS,
        x_request_id=caller.request_id,
        traceparent=caller.traceparent,
    )
