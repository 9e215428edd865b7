"""Starts aiokafka's clients, and makes sure that each is stopped."""

import asyncio
import contextlib
import logging
import ssl
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient

from tailrace_runtime.kafka.login import login_options
from tailrace_runtime.service.settings import KafkaSettings

REQUEST_TIMEOUT_S = 10
# Load balancers and firewalls drop idle connections silently, some after four minutes. The next request on
# such a connection would wait out its timeout.
MAX_IDLE_S = 60
METADATA_AGE_S = 30
# This exceeds any batch that a writer makes, so aiokafka never splits a batch.
BATCH_BYTES = 1 << 20
CLOSE_TIMEOUT_S = 1
# A broker that is down, restarting or changing leaders causes these errors.
TRANSIENT = (errors.KafkaError, OSError, EOFError)
_DAY_MS = 86_400_000


class Clients:
    def __init__(self, settings: KafkaSettings) -> None:
        self.login = login_options(settings)
        self._open: set[Any] = set()
        self._stopping: set[asyncio.Task[None]] = set()
        logging.getLogger("asyncio").addFilter(_should_log)

    async def admin(self) -> Any:
        # The client's periodic refresh would ask for every topic of the cluster, so make it rare.
        return await self._start(AIOKafkaAdminClient, metadata_max_age_ms=_DAY_MS)

    async def producer(self, timeout_s: float) -> Any:
        """Start a producer. Idempotence is off: it cannot survive sequence errors, and readers dedupe."""
        return await self._start(
            AIOKafkaProducer, acks="all", max_batch_size=BATCH_BYTES, request_timeout_ms=int(timeout_s * 1000)
        )

    async def consumer(self, *, wait_ms: int, fetch_bytes: int, isolation: str = "read_uncommitted") -> Any:
        """Start a consumer in no group. An offset out of range is an error, and is not reset silently."""
        return await self._start(
            AIOKafkaConsumer,
            auto_offset_reset="none",
            enable_auto_commit=False,
            fetch_max_wait_ms=wait_ms,
            max_partition_fetch_bytes=fetch_bytes,
            # This sets how often the consumer's idle fetcher wakes.
            consumer_timeout_ms=5000,
            isolation_level=isolation,
        )

    def retire(self, client: Any) -> None:
        """Stop a client in the background, since stopping can take as long as a request."""
        if client in self._open:
            self._open.remove(client)
            task = asyncio.create_task(_stop(client))
            self._stopping.add(task)
            task.add_done_callback(self._stopping.discard)

    async def close(self) -> None:
        for client in list(self._open):
            self.retire(client)
        if self._stopping:
            await asyncio.wait(self._stopping, timeout=CLOSE_TIMEOUT_S)

    async def _start(self, kind: Any, **options: Any) -> Any:
        defaults = {
            "request_timeout_ms": REQUEST_TIMEOUT_S * 1000,
            "connections_max_idle_ms": MAX_IDLE_S * 1000,
            "metadata_max_age_ms": METADATA_AGE_S * 1000,
            "retry_backoff_ms": 50,
        }
        client = kind(**self.login, **defaults | options)
        self._open.add(client)
        try:
            await client.start()
        except BaseException:
            self.retire(client)
            raise
        return client


def pause_at(consumer: Any, partition: TopicPartition, offset: int = 0) -> None:
    """Pause a consumer at an offset, with no fetch in flight. It fetches from there once it is resumed."""
    consumer.assign([partition])
    consumer.seek(partition, offset)
    consumer.pause(partition)


def _should_log(record: logging.LogRecord) -> bool:
    """Filter out asyncio's second report of a broken connection's error, made at garbage collection."""
    error = record.exc_info[1] if record.exc_info else None
    unread = record.getMessage().startswith("Future exception was never retrieved")
    return not (unread and isinstance(error, ConnectionError | ssl.SSLError))


async def _stop(client: Any) -> None:
    with contextlib.suppress(*TRANSIENT):
        if isinstance(client, AIOKafkaAdminClient):
            await client.close()
            return
        if isinstance(client, AIOKafkaConsumer):
            # A consumer stopped while a fetch awaits a retry raises CancelledError and leaks connections.
            for partition in client.assignment():
                pause_at(client, partition)
            await asyncio.sleep(0.01)
        await client.stop()
