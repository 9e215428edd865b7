"""A pool of consumers for short reads. They are reused because a new one costs about six round trips."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from aiokafka import TopicPartition, errors

from tailrace_runtime.kafka.clients import MAX_IDLE_S, Clients, pause_at

MAX_IDLE_CONSUMERS = 32
# Readers fetch only what they know to be there, so this wait is rare.
WAIT_MS = 50


@dataclass(frozen=True)
class _Idle:
    consumer: Any
    partition: TopicPartition
    fetch_bytes: int
    since: float


class ConsumerPool:
    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._idle: list[_Idle] = []

    @contextlib.asynccontextmanager
    async def borrow(self, partition: TopicPartition, offset: int, fetch_bytes: int) -> AsyncIterator[Any]:
        """Yield a consumer that is paused at the offset."""
        consumer = self._take(partition.topic, fetch_bytes) or await self._clients.consumer(
            wait_ms=WAIT_MS, fetch_bytes=fetch_bytes
        )
        reusable = False
        try:
            pause_at(consumer, partition, offset)
            yield consumer
            reusable = True
        except errors.OffsetOutOfRangeError:
            reusable = True
            raise
        finally:
            if reusable and len(self._idle) < MAX_IDLE_CONSUMERS:
                # Pause at once, or the consumer would prefetch the next records.
                consumer.pause(partition)
                self._idle.append(_Idle(consumer, partition, fetch_bytes, time.monotonic()))
            else:
                self._clients.retire(consumer)

    def prune(self, is_usable: Callable[[TopicPartition], bool]) -> None:
        """Stop stale consumers. Even when paused, they poll metadata nonstop for a leaderless partition."""
        for idle in list(self._idle):
            if time.monotonic() - idle.since > MAX_IDLE_S or not is_usable(idle.partition):
                self._idle.remove(idle)
                self._clients.retire(idle.consumer)

    def _take(self, topic: str, fetch_bytes: int) -> Any:
        """Take an idle consumer of the same topic, since it already knows the topic's leaders."""
        for idle in reversed(self._idle):
            if (idle.partition.topic, idle.fetch_bytes) == (topic, fetch_bytes):
                self._idle.remove(idle)
                return idle.consumer
        return None
