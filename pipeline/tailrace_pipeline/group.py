"""The Faust app, and every use of Faust's private attributes.

Faust owns the consumer group and runs the agent. It would spend four tasks and two thread crossings on each
record that it fetched, so its own fetching is switched off, and the lanes' readers hand it batches instead.
"""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import faust
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError
from aiokafka.structs import OffsetAndMetadata
from faust.transport.drivers import aiokafka as driver

from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.cluster import bootstrap_addresses, ssl_context
from tailrace_runtime.kafka.topics import Topic, group_id, topic_name
from tailrace_runtime.settings import PipelineSettings

# The shortest session that brokers allow by default.
SESSION_TIMEOUT_S = 6


class Commit(NamedTuple):
    offset: int
    note: str


class _ConsumerThread(driver.AIOKafkaConsumerThread):  # type: ignore[misc]
    async def on_start(self) -> None:
        await super().on_start()
        await self._consumer._fetcher.close()

    async def seek_to_committed(self) -> dict[Any, int]:
        return {}

    async def getmany(self, active_partitions: Any, timeout: float) -> dict[Any, Any]:
        await asyncio.sleep(timeout)
        return {}

    def verify_event_path(self, now: float, tp: Any) -> None:
        """Would complain that nothing is fetched."""


class _Consumer(driver.Consumer):  # type: ignore[misc]
    def _new_consumer_thread(self) -> _ConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)


class _Boot(faust.App.BootStrategy):  # type: ignore[misc]
    enable_kafka_producer = False
    enable_sensors = False


class _App(faust.App):  # type: ignore[misc]
    BootStrategy = _Boot


class Group:
    def __init__(
        self,
        settings: PipelineSettings,
        process: Callable[[Any], None],
        revoked: Callable[[], Awaitable[None]],
        assigned: Callable[[set[int]], Awaitable[None]],
    ) -> None:
        self._name = topic_name(settings, Topic.TOKENS)
        self._group = group_id(settings)
        self._app = app = _create_app(settings)
        app.transport.Consumer = _Consumer
        topic = app.topic(self._name, acks=False, value_serializer="raw", key_serializer="raw")

        async def process_batches(batches: Any) -> None:
            # Faust would empty this queue at moments of its own, and a lane would wait for ever.
            app.flow_control._queues.discard(batches.channel.queue)
            self._queue = batches.channel.queue
            async for batch in batches:
                process(batch)

        async def on_revoked(*_: Any, **__: Any) -> None:
            await revoked()

        async def on_assigned(_: Any, partitions: Any, **__: Any) -> None:
            await assigned({partition.partition for partition in partitions})

        app.agent(topic, name="tailrace.process_batches")(process_batches)
        app.on_partitions_revoked.connect(on_revoked)
        app.on_partitions_assigned.connect(on_assigned)

    async def start(self) -> None:
        await self._app.start()

    async def stop(self) -> None:
        await self._app.stop()

    def hand_over(self, batch: Any) -> None:
        """Queues a batch for the agent. No lane is assigned before the agent runs."""
        self._queue.put_nowait(batch)

    async def committed(self, lane: int) -> Commit | None:
        partition = TopicPartition(self._name, lane)
        found = await self._in_thread(self._consumer._coordinator.fetch_committed_offsets, [partition])
        commit = found.get(partition)
        return Commit(commit.offset, commit.metadata) if commit and commit.offset >= 0 else None

    async def commit(self, lane: int, commit: Commit) -> None:
        """Faust's own commits would pass records whose output is not safe yet."""
        await self._in_thread(
            self._consumer.commit, {TopicPartition(self._name, lane): OffsetAndMetadata(*commit)}
        )

    async def watch(self) -> None:
        """Raises once the group has failed. Faust never checks, and would live on doing nothing."""
        while True:
            await asyncio.sleep(1)
            if reason := self._app._crash_reason:
                raise RuntimeError("Faust has crashed.") from reason
            coordinator = self._consumer and self._consumer._coordinator
            if not hasattr(coordinator, "_coordination_task"):
                continue
            if error := coordinator._pending_exception:
                raise UserError(f"Kafka refused the consumer group {self._group}: {error!r}.")
            if coordinator._coordination_task.done():
                raise RuntimeError("The consumer group's coordinator has stopped.")

    @property
    def _consumer(self) -> Any:
        return self._app.consumer._thread._consumer

    async def _in_thread(self, function: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        """Faust's own queue for this runs one call at a time, and a rebalance would wait behind it."""
        loop = self._app.consumer._thread.thread_loop

        async def call() -> Any:
            return await function(*args)

        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(), loop))
        except AssertionError as error:
            raise KafkaError("The assignment has changed.") from error


def _create_app(settings: PipelineSettings) -> Any:
    context = ssl_context(settings)
    credentials = faust.SSLCredentials(context) if context else None
    if settings.kafka_security_protocol.startswith("SASL"):
        assert settings.kafka_password is not None
        credentials = faust.SASLCredentials(
            username=settings.kafka_username,
            password=settings.kafka_password.get_secret_value(),
            mechanism=settings.kafka_sasl_mechanism,
            ssl_context=context,
        )
    hosts = [
        (f"[{host}]" if ":" in host else host, port) for host, port in bootstrap_addresses(settings.kafka)
    ]
    app = _App(
        group_id(settings),
        loop=asyncio.get_running_loop(),
        broker=[f"kafka://{host}:{port}" for host, port in hosts],
        broker_credentials=credentials,
        broker_client_id="tailrace",
        broker_session_timeout=SESSION_TIMEOUT_S,
        broker_heartbeat_interval=0.5,
        broker_rebalance_timeout=10,
        broker_request_timeout=15,
        # aiokafka leaves the group when it is not polled for this long, and nothing polls it.
        broker_max_poll_interval=10 * 365 * 86400,
        broker_commit_interval=3600,
        datadir=tempfile.gettempdir(),
        stream_wait_empty=False,
        stream_recovery_delay=0,
        table_standby_replicas=0,
        topic_allow_declare=False,
        topic_disable_leader=True,
        web_enabled=False,
    )
    # There are no tables, so there is nothing to keep on disk.
    app._create_directories = lambda: None
    return app
