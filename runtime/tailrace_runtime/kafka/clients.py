"""Starts aiokafka's clients, and sees to it that each is stopped."""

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
# Load balancers and firewalls drop idle connections without a word, some after four minutes. The next
# request on such a connection would wait out its timeout.
MAX_IDLE_S = 60
METADATA_AGE_S = 30
# Above any batch that a writer makes, so that aiokafka never cuts one in two.
BATCH_BYTES = 1 << 20
CLOSE_TIMEOUT_S = 1
# What a broker that is down, restarting or changing leaders causes.
TRANSIENT = (errors.KafkaError, OSError, EOFError)
_DAY_MS = 86_400_000


class Clients:
    def __init__(self, settings: KafkaSettings) -> None:
        self.login = login_options(settings)
        self._open: set[Any] = set()
        self._stopping: set[asyncio.Task[None]] = set()
        logging.getLogger("asyncio").addFilter(_is_news)

    async def admin(self) -> Any:
        # Its own refresh would ask for every topic of the cluster.
        return await self._start(AIOKafkaAdminClient, metadata_max_age_ms=_DAY_MS)

    async def producer(self, timeout_s: float) -> Any:
        """Not idempotent: that producer never recovers from a sequence error, and readers drop repeats."""
        return await self._start(
            AIOKafkaProducer, acks="all", max_batch_size=BATCH_BYTES, request_timeout_ms=int(timeout_s * 1000)
        )

    async def consumer(self, *, wait_ms: int, fetch_bytes: int, isolation: str = "read_uncommitted") -> Any:
        """In no group. An offset that the lane does not have is an error, and is not reset silently."""
        return await self._start(
            AIOKafkaConsumer,
            auto_offset_reset="none",
            enable_auto_commit=False,
            fetch_max_wait_ms=wait_ms,
            max_partition_fetch_bytes=fetch_bytes,
            # How often its fetcher wakes with nothing to do.
            consumer_timeout_ms=5000,
            isolation_level=isolation,
        )

    async def member(self, group: str, session_timeout_ms: int) -> Any:
        """Of a consumer group. It commits nothing."""
        return await self._start(
            AIOKafkaConsumer,
            group_id=group,
            enable_auto_commit=False,
            session_timeout_ms=session_timeout_ms,
            heartbeat_interval_ms=session_timeout_ms // 6,
            consumer_timeout_ms=5000,
        )

    def retire(self, client: Any) -> None:
        """Stops it in the background, since that can take as long as a request."""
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


def park(consumer: Any, partition: TopicPartition, offset: int = 0) -> None:
    """Puts a consumer at an offset, with nothing in flight. It fetches from there once it is resumed."""
    consumer.assign([partition])
    consumer.seek(partition, offset)
    consumer.pause(partition)


def _is_news(record: logging.LogRecord) -> bool:
    """asyncio may log a broken connection's error once more, when it collects the connection as garbage."""
    error = record.exc_info[1] if record.exc_info else None
    unread = record.getMessage().startswith("Future exception was never retrieved")
    return not (unread and isinstance(error, ConnectionError | ssl.SSLError))


async def _stop(client: Any) -> None:
    with contextlib.suppress(*TRANSIENT):
        if isinstance(client, AIOKafkaAdminClient):
            await client.close()
            return
        if isinstance(client, AIOKafkaConsumer):
            # Stopped while a fetch waits to be retried, it raises CancelledError and keeps its connections.
            for partition in () if client.subscription() else client.assignment():
                park(client, partition)
            await asyncio.sleep(0.01)
        await client.stop()
