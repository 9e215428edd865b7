"""Shares a topic's lanes among the members of a consumer group, who read them by other means."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from aiokafka import ConsumerRebalanceListener, errors

from tailrace_runtime.kafka.clients import TRANSIENT
from tailrace_runtime.kafka.cluster import Cluster, describe
from tailrace_runtime.kafka.topics import Topic

log = logging.getLogger("tailrace.kafka")
# This is the shortest session timeout that brokers allow by default.
SESSION_TIMEOUT_MS = 6000
RETRY_S = 1


class Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(
        self, cluster: Cluster, group: str, topic: Topic, assigned: Callable[[set[int]], None]
    ) -> None:
        """`assigned` gets all of this member's lanes after each rebalance. None is revoked during one."""
        self._cluster, self._group, self._topic, self._assigned = cluster, group, topic, assigned
        self._consumer: Any = None
        self.problem: str | None = f"waiting for the consumer group {group}"

    async def run(self) -> None:
        while True:
            try:
                await self._cluster.until_usable(self._topic)
                self._consumer = await self._cluster.clients.member(self._group, SESSION_TIMEOUT_MS)
                self._consumer.subscribe([self._cluster.names[self._topic]], listener=self)
                while True:
                    # A member that does not ask for records is put out of the group.
                    await self._consumer.getmany(timeout_ms=SESSION_TIMEOUT_MS)
            except errors.GroupAuthorizationFailedError:
                self._note(f"disabled, as the ACLs do not allow the consumer group {self._group}")
            except TRANSIENT as error:
                self._note(f"cannot join the consumer group {self._group}: {describe(error)}")
            finally:
                self._cluster.clients.retire(self._consumer)
            await asyncio.sleep(RETRY_S)

    def on_partitions_revoked(self, revoked: Any) -> None:
        pass

    def on_partitions_assigned(self, assigned: Any) -> None:
        self._consumer.pause(*assigned)
        self.problem = None
        self._assigned({partition.partition for partition in assigned})

    def _note(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s%s", problem[0].upper(), problem[1:])
        self.problem = problem
