"""Stands in for `FaustApp`, since Faust's consumer needs a thread and real sockets.

It has Faust's habits: each rebalance rewinds a lane to its commit, records that were fetched before a seek
still reach the agent, and an offset that the lane has lost is reset in silence.
"""

import asyncio
import contextlib
import time
from types import SimpleNamespace

from aiokafka import TopicPartition, errors

from tailrace_pipeline.faust.app import BUFFERED_FRAMES, SESSION_TIMEOUT_S
from tailrace_runtime.kafka.producer import KafkaProducer
from tailrace_runtime.kafka.reader import FETCH_BYTES
from tailrace_runtime.kafka.topics import Topic, group_id
from tests.simulation.clients import Consumer, GroupClient

LONG_POLL_MS = 1000


class MemoryFaustApp:
    def __init__(self, cluster, instance_id, topic=Topic.TOKENS):
        self.producer = KafkaProducer(cluster.clients)
        self._topic, self._group_id = cluster.names[topic], group_id(cluster.settings, topic)
        self.group = GroupClient(
            Consumer.network, self._group_id, self._topic, SESSION_TIMEOUT_S, instance_id
        )
        self._messages = asyncio.Queue(BUFFERED_FRAMES)
        self.consumers, self._fetchers, self._tasks = {}, [], []

    def topic(self, name, **_):
        assert name == self._topic

    def agent(self, topic, **_):
        def declare(function):
            self._agent = function

        return declare

    async def events(self):
        while True:
            yield SimpleNamespace(message=await self._messages.get())

    @property
    def is_rebalancing(self):
        return self.group.is_rebalancing

    def lane(self, number):
        return MemoryFaustLane(self, TopicPartition(self._topic, number))

    async def run(self, on_revoked, on_assigned):
        async def revoked():
            for fetcher in self._fetchers:
                fetcher.cancel()
            await on_revoked()
            self.consumers = {}

        async def assigned(numbers):
            for number in sorted(numbers):
                self._assign(TopicPartition(self._topic, number))
            await on_assigned(numbers)
            self._fetchers = [asyncio.create_task(self._fetch(*item)) for item in self.consumers.items()]

        self._tasks = [
            asyncio.create_task(self._agent(self)),
            asyncio.create_task(self.group.run(revoked, assigned)),
        ]
        done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def stop(self):
        for task in self._tasks + self._fetchers:
            task.cancel()
        with contextlib.suppress(errors.KafkaError):
            await self.group.leave()

    def _assign(self, partition):
        consumer = self.consumers[partition] = Consumer(
            request_timeout_ms=15_000, max_partition_fetch_bytes=FETCH_BYTES, fetch_max_wait_ms=LONG_POLL_MS
        )
        offset, _ = Consumer.network.log.groups[self._group_id].commits.get(partition, (0, ""))
        consumer.assign([partition])
        consumer.seek(partition, offset)

    async def _fetch(self, partition, consumer):
        while True:
            try:
                fetched = await consumer.getmany(timeout_ms=60_000)
            except errors.OffsetOutOfRangeError:
                consumer.seek(partition, Consumer.network.log.partition(*partition).start)
                continue
            for record in fetched.get(partition, ()):
                message = record._asdict() | {
                    "partition": partition.partition,
                    "timestamp": record.timestamp / 1000,
                }
                await self._messages.put(SimpleNamespace(**message))


class MemoryFaustLane:
    def __init__(self, app, partition):
        self._app, self._partition, self._assigned_at = app, partition, time.time()

    @property
    def end(self):
        consumer = self._app.consumers.get(self._partition)
        return (consumer and consumer.highwater(self._partition)) or 0

    @property
    def silent_s(self):
        consumer = self._app.consumers.get(self._partition)
        answered_ms = consumer and consumer.last_poll_timestamp(self._partition)
        return time.time() - (answered_ms / 1000 if answered_ms else self._assigned_at)

    async def seek(self, offset):
        await asyncio.sleep(0.001)
        if consumer := self._app.consumers.get(self._partition):
            consumer.seek(self._partition, offset)

    async def commit(self, offset, note):
        if self._partition not in self._app.consumers:
            return False
        try:
            await self._app.group.commit(self._partition, offset, note)
        except errors.KafkaError:
            return False
        return True
