"""Sets Faust up, and gives the rest of the pipeline what it needs of Faust's consumer and producer."""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import faust
from aiokafka import errors
from faust.exceptions import ConsumerNotStarted, ProducerSendError
from faust.transport.drivers import aiokafka as driver
from faust.types import TP

from tailrace_pipeline.faust import internals
from tailrace_runtime.clock import now_ms
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.chunks import Outgoing, RawRecord
from tailrace_runtime.kafka.clients import (
    BATCH_BYTES,
    MAX_IDLE_S,
    METADATA_AGE_S,
    REQUEST_TIMEOUT_S,
    TRANSIENT,
)
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.producer import Producer
from tailrace_runtime.kafka.reader import FETCH_BYTES, UNREADABLE
from tailrace_runtime.kafka.topics import Topic, group_id

# The shortest session that brokers allow by default.
SESSION_TIMEOUT_S = 6
# A request to join waits for the slowest member, so it needs longer than a rebalance may take.
REBALANCE_TIMEOUT_S = 10
GROUP_REQUEST_TIMEOUT_S = 15
STOP_TIMEOUT_S = 5
# This many frames may wait for the agent. Each is under a megabyte.
BUFFERED_FRAMES = 64
# A consumer raises these errors for a lane that a rebalance has just revoked.
_NOT_ASSIGNED = (AssertionError, AttributeError, errors.IllegalStateError, ConsumerNotStarted)


class _App(faust.App):  # type: ignore[misc]
    async def on_first_start(self) -> None:
        """Skip creating folders for tables. There are no tables, and the file system may be read-only."""

    async def on_start(self) -> None:
        await super().on_start()
        # The monitor keeps statistics of every record, for a web page that is switched off.
        self.sensors.remove(self.monitor)


class _Consumer(driver.Consumer):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # The offsets of seeks whose first record has not come yet.
        self._pending_seeks: dict[TP, int] = {}

    async def perform_seek(self) -> None:
        """Skip Faust's request for the commits after a rebalance. aiokafka starts each lane at its commit.

        If that request timed out in an outage, Faust would never read again, and would report no error.
        """
        for partition in self.assignment():
            internals.rewind(self, partition, 0)

    async def seek_wait(self, partitions: Mapping[TP, int]) -> None:
        self._pending_seeks.update(partitions)
        await super().seek_wait(partitions)

    async def getmany(self, timeout: float) -> AsyncIterator[Any]:
        try:
            async for partition, message in super().getmany(timeout):
                if partition in self._pending_seeks:
                    if message.offset > self._pending_seeks[partition]:
                        # This record was fetched before the seek.
                        continue
                    del self._pending_seeks[partition]
                    internals.rewind(self, partition, message.offset)
                yield partition, message
        except UNREADABLE:
            # A damaged batch would crash every worker that gets its lane. The lane's `Seeker` skips it.
            await asyncio.sleep(0.05)

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Skip Faust's check, which only logs slow lanes and crashes while a lane's offset is reset."""


def _create_app(cluster: Cluster, instance_id: str | None = None, topic: Topic = Topic.TOKENS) -> Any:
    """Create the app. A member that reuses an `instance_id` gets that id's lanes with no rebalance."""
    login = cluster.clients.login
    app = _App(
        group_id(cluster.settings, topic),
        loop=asyncio.get_running_loop(),
        broker=[f"kafka://{address}" for address in login["bootstrap_servers"]],
        broker_client_id=login["client_id"],
        broker_credentials=_credentials(login),
        # A member learns of a rebalance from its next heartbeat, and streams wait for those of `tokens`.
        broker_heartbeat_interval=0.5 if topic is Topic.TOKENS else 1.5,
        # A worker stops polling while it cannot write, and no other worker would do better with its lanes.
        broker_max_poll_interval=10 * 365 * 86400,
        broker_rebalance_timeout=REBALANCE_TIMEOUT_S,
        broker_request_timeout=GROUP_REQUEST_TIMEOUT_S,
        broker_session_timeout=SESSION_TIMEOUT_S,
        consumer_auto_offset_reset="earliest",
        consumer_connections_max_idle_ms=MAX_IDLE_S * 1000,
        consumer_group_instance_id=instance_id,
        consumer_max_fetch_size=FETCH_BYTES,
        # Only a metadata refresh shows the group that a deleted topic is back.
        consumer_metadata_max_age_ms=3000,
        datadir=tempfile.gettempdir(),
        producer_acks=-1,
        producer_connections_max_idle_ms=MAX_IDLE_S * 1000,
        producer_max_batch_size=BATCH_BYTES,
        producer_max_request_size=BATCH_BYTES,
        producer_metadata_max_age_ms=METADATA_AGE_S * 1000,
        producer_request_timeout=REQUEST_TIMEOUT_S,
        stream_buffer_maxsize=BUFFERED_FRAMES,
        stream_recovery_delay=0,
        stream_wait_empty=False,
        # With no standby replicas, Faust assigns the lanes round-robin.
        table_standby_replicas=0,
        topic_allow_declare=False,
        topic_disable_leader=True,
        # Faust's web server would listen on every interface.
        web_enabled=False,
    )
    app.transport.Consumer = _Consumer
    return app


def _credentials(login: dict[str, Any]) -> Any:
    context = login["ssl_context"]
    if provider := login.get("sasl_oauth_token_provider"):
        return faust.OAuthCredentials(oauth_cb=provider, ssl_context=context)
    if mechanism := login.get("sasl_mechanism"):
        return faust.SASLCredentials(
            username=login["sasl_plain_username"],
            password=login["sasl_plain_password"],
            mechanism=mechanism,
            ssl_context=context,
        )
    return faust.SSLCredentials(context) if context else None


def as_record(message: Any) -> RawRecord:
    """Convert a Faust message, whose timestamp is in seconds."""
    timestamp_ms = round(message.timestamp * 1000)
    return RawRecord(message.key or b"", message.value or b"", message.offset, timestamp_ms, message.headers)


class FaustApp:
    """The worker's only interface to Faust. An app reads one topic."""

    def __init__(self, cluster: Cluster, instance_id: str | None, topic: Topic = Topic.TOKENS) -> None:
        self._cluster, self._topic, self._app = cluster, topic, _create_app(cluster, instance_id, topic)
        self.producer: Producer = FaustProducer(self._app)
        # The topology declares its topics and agents with these two.
        self.topic, self.agent = self._app.topic, self._app.agent

    @property
    def is_rebalancing(self) -> bool:
        return bool(self._app.rebalancing)

    def lane(self, number: int) -> "FaustLane":
        return FaustLane(self._app, self._cluster.names[self._topic], number)

    async def run(
        self, on_revoked: Callable[[], Awaitable[None]], on_assigned: Callable[[set[int]], Awaitable[None]]
    ) -> None:
        """Join the consumer group, and raise once Faust has stopped working.

        Each rebalance first takes all lanes away, and then rewinds those that it assigns to their commits.
        """

        async def revoked(*_: Any, **__: Any) -> None:
            # This callback also runs before the first assignment, and so before the first fetch.
            if self._topic is Topic.TOKENS:
                internals.shorten_long_poll(self._app)
            await on_revoked()

        async def assigned(_: Any, partitions: Any, **__: Any) -> None:
            await on_assigned({partition.partition for partition in partitions})

        self._app.on_partitions_revoked.connect(revoked)
        self._app.on_partitions_assigned.connect(assigned)
        starting = asyncio.create_task(self._app.start())
        while True:
            await asyncio.sleep(1)
            if starting.done():
                starting.result()
            self._raise_if_failed()

    async def stop(self) -> None:
        """Leave the consumer group at once."""
        internals.leave_group_at_stop(self._app)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._app.stop(), STOP_TIMEOUT_S)

    def _raise_if_failed(self) -> None:
        """Raise if Faust has failed, since it would otherwise stay alive and do nothing."""
        error = self._app.crash_reason or internals.hidden_failure(self._app)
        if isinstance(error, errors.GroupAuthorizationFailedError | errors.TopicAuthorizationFailedError):
            raise UserError(f"Kafka refused the pipeline ({error}); `tailrace topics` prints what it needs.")
        if error:
            raise RuntimeError("Faust has stopped.") from error


class FaustProducer(Producer):
    def __init__(self, app: Any) -> None:
        self._app = app

    async def queue(self, topic: str, partition: int, record: Outgoing) -> asyncio.Future[Any]:
        try:
            receipt: asyncio.Future[Any] = await self._app.producer.send(
                topic, record.key, record.value, partition, now_ms() / 1000, record.headers
            )
        except ProducerSendError as error:
            # aiokafka raises the bare base class once its sender has died.
            if error.__cause__ is None or type(error.__cause__) is errors.KafkaError:
                raise
            raise error.__cause__ from None
        return receipt

    def reconnect(self) -> None:
        """Do nothing. Faust's producer lives as long as the app, and a worker that stays cut off exits."""


class FaustLane:
    """One partition in Faust's consumer. A rebalance may revoke it at any moment."""

    def __init__(self, app: Any, topic_name: str, lane: int) -> None:
        self._app, self._partition = app, TP(topic_name, lane)
        self._assigned_at = time.time()

    @property
    def end(self) -> int:
        """Return the lane's end offset as of the last fetch, or 0 if it is unknown."""
        try:
            return self._app.consumer.highwater(self._partition) or 0
        except _NOT_ASSIGNED:
            return 0

    @property
    def silent_s(self) -> float:
        """Return the seconds since a broker last answered a fetch."""
        answered_ms = None
        with contextlib.suppress(*_NOT_ASSIGNED):
            answered_ms = internals.last_fetch_ms(self._app, self._partition)
        return time.time() - (answered_ms / 1000 if answered_ms else self._assigned_at)

    async def seek(self, offset: int) -> None:
        with contextlib.suppress(*_NOT_ASSIGNED, TimeoutError):
            # Unlike `seek`, this runs on the consumer's own thread.
            await self._app.consumer.seek_wait({self._partition: offset})

    async def commit(self, offset: int, note: str) -> bool:
        """Commit the offset. Return False if another worker has the lane, or Kafka is unreachable."""
        try:
            async with asyncio.timeout(GROUP_REQUEST_TIMEOUT_S):
                await internals.commit(self._app, self._partition, offset, note)
        except (*_NOT_ASSIGNED, *TRANSIENT):
            return False
        return True
