"""Creates each key's topics for submissions and answers, or finds them when an administrator has."""

import asyncio
import contextlib
import logging
import re
import time

from tailrace_gateway.dispatch.submissions import topics_for
from tailrace_gateway.limits.keys import Keyring
from tailrace_runtime.kafka.clients import TRANSIENT
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.creation import create_topic
from tailrace_runtime.kafka.topics import AnyTopic, Topic

log = logging.getLogger("tailrace.dispatcher")
POLL_INTERVAL_S = 0.5
# A search lists all the topics of the cluster.
SEARCH_INTERVAL_S = 10
_VALID_IN_TOPIC_NAME = re.compile(r"[A-Za-z0-9._-]{1,128}")


class QueueTopics:
    def __init__(self, cluster: Cluster, keyring: Keyring) -> None:
        self._cluster, self._keyring = cluster, keyring
        # Each topic's creation is tried only once, since an administrator may create it or may not want it.
        self._tried: set[AnyTopic] = set(cluster.names)

    def submitters(self) -> list[str | None]:
        """Return the keys that have both their topics."""
        return [name for name in self._names() if all(map(self._cluster.partitions, topics_for(name)))]

    async def run(self) -> None:
        search_at = 0.0
        checked_names = None
        while True:
            with contextlib.suppress(*TRANSIENT):
                if checked_names != (names := self._keyring.names):
                    await self._warn_of_unread_topics()
                    checked_names = names
                wanted = [topic for name in self._names() for topic in topics_for(name)]
                for topic in [topic for topic in wanted if topic not in self._tried]:
                    await self._create(topic)
                    search_at = 0
                is_missing = not all(map(self._cluster.partitions, wanted))
                if is_missing and time.monotonic() >= search_at:
                    await asyncio.sleep(POLL_INTERVAL_S)
                    await self._cluster.discover()
                    search_at = time.monotonic() + SEARCH_INTERVAL_S
            await asyncio.sleep(POLL_INTERVAL_S)

    async def _warn_of_unread_topics(self) -> None:
        async with self._cluster.admin() as admin:
            topics = await admin.list_topics()
        start = f"{self._cluster.names[Topic.SUBMISSIONS]}."
        for topic in topics:
            if topic.startswith(start) and self._keyring.lacks_key(topic.removeprefix(start)):
                log.warning("Not reading %s, since this dispatcher has no API key of that name", topic)

    def _names(self) -> list[str | None]:
        return [None, *filter(_VALID_IN_TOPIC_NAME.fullmatch, self._keyring.names)]

    async def _create(self, topic: AnyTopic) -> None:
        self._cluster.add_topic(topic)
        if refusal := await create_topic(self._cluster, topic):
            log.info(
                "Not creating %s (%s); it is used if it exists", self._cluster.names[topic], refusal.reason
            )
        self._tried.add(topic)
