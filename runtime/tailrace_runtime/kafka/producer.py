"""Hands a batch to a producer: aiokafka's, or in the pipeline Faust's."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any

from aiokafka import errors

from tailrace_runtime.clock import now_ms
from tailrace_runtime.kafka.chunks import Outgoing
from tailrace_runtime.kafka.clients import REQUEST_TIMEOUT_S, Clients

# This exceeds aiokafka's timeouts. aiokafka has none for a send that awaits metadata on a stopped producer.
LONGEST_WAIT_S = 4 * REQUEST_TIMEOUT_S
_LOG_APPEND_TIME = 1


class Producer(ABC):
    # The time that the broker gave the last record, if its topic has `LogAppendTime`.
    broker_time_ms: int | None = None

    async def send(self, topic: str, partition: int, records: list[Outgoing]) -> list[int]:
        """Send the records, and return their offsets once they are acknowledged.

        Once aiokafka knows the topic, queueing does not yield. So the records make one batch, which Kafka
        takes or refuses whole, and a retry cannot change their order.
        """
        async with asyncio.timeout(LONGEST_WAIT_S):
            try:
                receipts = [await self.queue(topic, partition, record) for record in records]
            except AssertionError:
                # aiokafka fails an assertion when its metadata, which may be stale, lacks the partition.
                raise errors.UnknownTopicOrPartitionError from None
            answers = [await receipts[0]] if len(receipts) == 1 else await asyncio.gather(*receipts)
        self.broker_time_ms = (
            answers[-1].timestamp if answers[-1].timestamp_type == _LOG_APPEND_TIME else None
        )
        return [answer.offset for answer in answers]

    @abstractmethod
    async def queue(self, topic: str, partition: int, record: Outgoing) -> asyncio.Future[Any]:
        """Queue a record, and return a future for its metadata. Either step may raise aiokafka's errors."""

    @abstractmethod
    def reconnect(self) -> None:
        """Reconnect if possible. The outbox calls this when batches keep failing."""


class KafkaProducer(Producer):
    """An aiokafka producer that connects on first use."""

    def __init__(self, clients: Clients, timeout_s: float = REQUEST_TIMEOUT_S) -> None:
        self._clients, self._timeout_s = clients, timeout_s
        self._producer: Any = None
        self._starting = asyncio.Lock()

    async def queue(self, topic: str, partition: int, record: Outgoing) -> asyncio.Future[Any]:
        if self._producer is None:
            async with self._starting:
                self._producer = self._producer or await self._clients.producer(self._timeout_s)
        receipt: asyncio.Future[Any] = await self._producer.send(
            topic, record.value, record.key, partition, int(now_ms()), list(record.headers)
        )
        return receipt

    def reconnect(self) -> None:
        """Drop the producer. It asks only the brokers that it last knew, while a new one asks `--kafka`."""
        self._clients.retire(self._producer)
        self._producer = None
