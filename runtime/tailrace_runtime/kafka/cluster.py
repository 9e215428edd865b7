"""One process's connection to Kafka: its clients and the metadata of its topics."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple

from aiokafka import TopicPartition, errors

from tailrace_runtime.concurrency import SharedCall
from tailrace_runtime.kafka.chunks import CHUNK_BYTES
from tailrace_runtime.kafka.clients import TRANSIENT, Clients
from tailrace_runtime.kafka.pool import ConsumerPool
from tailrace_runtime.kafka.topics import LANED, AnyTopic, RetiredTopic, Topic, topic_name
from tailrace_runtime.service.settings import KafkaSettings

log = logging.getLogger("tailrace.kafka")
WATCH_INTERVAL_S = 4
RETRY_INTERVAL_S = 0.25
# `/ready` reports a lane that has been unreachable for this long. A change of leader takes less time.
STUCK_AFTER_S = 5
WARNING_INTERVAL_S = 30
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)


class Partition(NamedTuple):
    leader: int
    replicas: int
    in_sync: int


class Cluster:
    def __init__(self, settings: KafkaSettings, topics: Iterable[Topic] = Topic) -> None:
        self.settings = settings
        self.names: dict[AnyTopic, str] = {topic: topic_name(settings, topic) for topic in topics}
        self.clients = Clients(settings)
        self.pool = ConsumerPool(self.clients)
        self.brokers = 0
        # This is Kafka's own id for the cluster.
        self.kafka_id = ""
        # The topics that show that an earlier release has run under this prefix.
        self.retired: set[RetiredTopic] = set()
        # The topics that Kafka showed when it last answered, with their partitions.
        self.found: dict[AnyTopic, dict[int, Partition]] = {}
        # The most bytes to put in a batch. Writers lower it when a topic refuses one.
        self.batch_limits = dict.fromkeys(self.names, CHUNK_BYTES)
        self._most_partitions: dict[AnyTopic, int] = {}
        self._admin: Any = None
        self._starting_admin = asyncio.Lock()
        self._refresh = SharedCall(self._try_refresh)
        self._warned_at: dict[AnyTopic, float] = {}

    async def __aenter__(self) -> "Cluster":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._refresh.cancel()
        await self.clients.close()

    @property
    def lanes(self) -> int:
        """Return the number of lanes that the topics really have, which may differ from the settings."""
        return min(self.partitions(topic) for topic in LANED if topic in self.names)

    @property
    def name(self) -> str:
        """Return a name that tells this deployment from any other, on this Kafka or another."""
        return f"{self.settings.prefix}@{self.kafka_id}"

    @property
    def is_local(self) -> bool:
        """Return whether every broker's address is on this machine."""
        return all(_LOOPBACK.fullmatch(address.strip()) for address in self.settings.kafka.split(","))

    def add_topic(self, topic: AnyTopic) -> None:
        """Add a topic for the next `discover` to look for."""
        self.names[topic] = topic_name(self.settings, topic)
        self.batch_limits.setdefault(topic, CHUNK_BYTES)

    def partitions(self, topic: AnyTopic) -> int:
        """Return the most partitions that the topic has had, as streams keep their lanes while it is gone."""
        return self._most_partitions.get(topic, 0)

    def problem(self, topic: AnyTopic, lane: int | None = None) -> str | None:
        """Return why a topic, or one of its lanes, cannot be used, or None."""
        name = self.names[topic]
        if topic not in self.found:
            return f"the topic {name} is missing, or the ACLs hide it"
        if lane is None:
            return None
        if lane not in self.found[topic]:
            return f"the topic {name} has no partition {lane}"
        if self.found[topic][lane].leader < 0:
            return f"partition {lane} of the topic {name} has no leader"
        return None

    async def until_usable(self, topic: AnyTopic, lane: int | None = None) -> None:
        """Wait until a topic or lane is usable. aiokafka's own wait requests metadata in a busy loop."""
        while self.problem(topic, lane):
            await asyncio.sleep(RETRY_INTERVAL_S)
            await self._refresh()

    async def back_off(self, topic: AnyTopic, error: BaseException, failures: int) -> None:
        """Sleep before a retry. Warn only after several failures, as new topics and elections settle soon."""
        now = time.monotonic()
        if failures > 3 and now - self._warned_at.get(topic, float("-inf")) > WARNING_INTERVAL_S:
            self._warned_at[topic] = now
            log.warning("Cannot use %s; trying again: %s", self.names[topic], describe(error))
        await asyncio.sleep(min(0.05 * 2 ** min(failures, 5), 1))

    @contextlib.asynccontextmanager
    async def admin(self) -> AsyncIterator[Any]:
        """Yield the shared admin client. After a failure, a new client bootstraps from `--kafka` again."""
        async with self._starting_admin:
            admin = self._admin = self._admin or await self.clients.admin()
        try:
            yield admin
        except TRANSIENT:
            self.clients.retire(admin)
            if self._admin is admin:
                self._admin = None
            raise

    async def discover(self) -> None:
        """List all topics, because asking for a missing one by name may make the broker create it."""
        async with self.admin() as admin:
            about = await admin.describe_cluster()
            if not about["brokers"]:
                raise errors.StaleMetadata("it lists no broker")
            described = await admin.describe_topics()
        self._update_topics(described)
        self.brokers, self.kafka_id = len(about["brokers"]), about.get("cluster_id") or ""
        names = {one["topic"] for one in described}
        self.retired = {topic for topic in RetiredTopic if topic_name(self.settings, topic) in names}

    async def watch(self) -> None:
        """Keep `found` up to date for as long as a service runs."""
        while True:
            await asyncio.sleep(WATCH_INTERVAL_S)
            await self._refresh()

    async def _try_refresh(self) -> None:
        before = {topic: self._summary(topic) for topic in self._most_partitions}
        try:
            async with self.admin() as admin:
                described = await admin.describe_topics([self.names[topic] for topic in before])
                if not described:
                    raise errors.KafkaConnectionError("the broker's answer was empty")
        except TRANSIENT as error:
            log.debug("No metadata: %r", error)
            return
        self._update_topics(described)
        for topic, summary in before.items():
            if self._summary(topic) != summary:
                log.warning("The topic %s %s", self.names[topic], self._summary(topic))
        self.pool.prune(self._is_usable)

    def _summary(self, topic: AnyTopic) -> str:
        if topic not in self.found:
            return "is missing, or the ACLs hide it; `tailrace topics --create` creates it"
        return f"is there, with {len(self.found[topic])} of its {self.partitions(topic)} partitions"

    def _is_usable(self, partition: TopicPartition) -> bool:
        topic = next(topic for topic, name in self.names.items() if name == partition.topic)
        return not self.problem(topic, partition.partition)

    def _update_topics(self, described: list[dict[str, Any]]) -> None:
        by_name = {one["topic"]: one["partitions"] for one in described}
        self.found = {}
        for topic, name in self.names.items():
            if partitions := by_name.get(name):
                self.found[topic] = {
                    one["partition"]: Partition(one["leader"], len(one["replicas"]), len(one["isr"]))
                    for one in partitions
                }
                self._most_partitions[topic] = max(self.partitions(topic), len(partitions))


def describe(error: BaseException) -> str:
    """Return Kafka's own name for an error if there is one, or else the error's text."""
    return getattr(error, "message", None) or str(error) or type(error).__name__
