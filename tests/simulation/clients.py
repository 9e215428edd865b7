"""The part of aiokafka's three clients that Tailrace uses, on the log in memory."""

import asyncio
import time
from functools import partial
from types import SimpleNamespace

from aiokafka import errors
from aiokafka.structs import OffsetAndMetadata

from tests.simulation.log import REBALANCE_TIMEOUT_S, Member
from tests.simulation.network import Connection

RETRY_S = 0.05
_SET_ON_TOPIC = 1


class _Client:
    # `machines.py` sets this.
    network = None

    def __init__(self, *, request_timeout_ms, **options):
        self._options, self._log = options, self.network.log
        self._connection = Connection(self.network, request_timeout_ms / 1000)

    async def start(self):
        await self._connection.call(lambda: None)

    async def stop(self):
        pass


class Admin(_Client):
    close = _Client.stop

    async def describe_cluster(self):
        return await self._connection.call(lambda: {"brokers": [{"node_id": 1}]})

    async def list_topics(self):
        return await self._connection.call(lambda: list(self._log.topics))

    async def describe_topics(self, names=None):
        def describe(name):
            numbers = range(len(self._log.topics.get(name, ())))
            return {
                "topic": name,
                "partitions": [
                    {"partition": one, "leader": 1, "replicas": [1], "isr": [1]} for one in numbers
                ],
            }

        return await self._connection.call(lambda: [describe(name) for name in names or self._log.topics])

    async def create_topics(self, topics):
        (new,) = topics
        code = await self._connection.call(
            self._log.create_topic, new.name, new.num_partitions, new.topic_configs
        )
        return SimpleNamespace(topic_errors=[(new.name, code, "")])

    async def describe_configs(self, resources):
        (resource,) = resources
        config = (await self._connection.call(self._log.partition, resource.name, 0)).config
        entries = [(name, value, False, _SET_ON_TOPIC) for name, value in config.items()]
        return [SimpleNamespace(resources=[(0, None, resource.resource_type, resource.name, entries)])]

    async def delete_records(self, wanted):
        ((address, records),) = wanted.items()
        await self._connection.call(lambda: self._log.partition(*address).trim(records.before_offset))

    async def list_consumer_group_offsets(self, group, partitions):
        commits = await self._connection.call(lambda: dict(self._log.groups[group].commits))
        return {one: OffsetAndMetadata(*commits.get(one, (-1, ""))) for one in partitions}


class Producer(_Client):
    """What is sent to a partition in one turn of the event loop makes one batch."""

    def __init__(self, **options):
        super().__init__(**options)
        self._batches = {}

    async def send(self, topic, value, key, partition, timestamp_ms, headers):
        loop = asyncio.get_running_loop()
        if not self._batches:
            loop.call_soon(self._send_batches)
        receipt = loop.create_future()
        self._batches.setdefault((topic, partition), []).append(
            ((key, value, timestamp_ms, headers), receipt)
        )
        return receipt

    def _send_batches(self):
        batches, self._batches = self._batches, {}
        for address, batch in batches.items():
            answer = self._connection.call(self._append, address, [record for record, _ in batch])
            answer.add_done_callback(partial(self._acknowledge, [receipt for _, receipt in batch]))

    def _append(self, address, batch):
        partition = self._log.partition(*address)
        return partition.append(batch), int(partition.has_broker_time)

    @staticmethod
    def _acknowledge(receipts, answer):
        for number, receipt in enumerate(receipts):
            if receipt.done():
                continue
            if answer.exception():
                receipt.set_exception(answer.exception())
                receipt.exception()
            else:
                records, kind = answer.result()
                record = records[number]
                receipt.set_result(
                    SimpleNamespace(offset=record.offset, timestamp=record.timestamp, timestamp_type=kind)
                )


class Consumer(_Client):
    """It reads one partition."""

    def __init__(self, **options):
        super().__init__(**options)
        self._partition = self._fetching = self._waiter = None
        self._offset, self._is_paused = 0, False
        self._end = self._answered_ms = None
        self._fetched = []

    def assign(self, partitions):
        (self._partition,), self._end, self._answered_ms = partitions, None, None

    def assignment(self):
        return [self._partition] if self._partition else []

    def seek(self, partition, offset):
        self._offset, self._fetching, self._fetched = offset, None, []
        if self._waiter:
            self._fetch()

    def pause(self, *partitions):
        self._is_paused = True

    def resume(self, *partitions):
        self._is_paused = False

    def highwater(self, partition):
        return self._end

    def last_poll_timestamp(self, partition):
        return self._answered_ms

    async def position(self, partition):
        return self._offset

    async def getmany(self, timeout_ms=0, max_records=None):
        if not self._fetched:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            self._fetch()
            timer = loop.call_later(timeout_ms / 1000, self._wake)
            try:
                await self._waiter
            finally:
                timer.cancel()
                self._waiter = None
        fetched, self._fetched = self._fetched, []
        if isinstance(fetched, Exception):
            raise fetched
        if max_records:
            fetched, self._fetched = fetched[:max_records], fetched[max_records:]
        self._offset += len(fetched)
        return {self._partition: fetched} if fetched else {}

    async def beginning_offsets(self, partitions):
        return await self._connection.call(
            lambda: {one: self._log.partition(*one).start for one in partitions}
        )

    async def end_offsets(self, partitions):
        return await self._connection.call(
            lambda: {one: len(self._log.partition(*one).records) for one in partitions}
        )

    async def offsets_for_times(self, times):
        return await self._connection.call(
            lambda: {one: self._log.partition(*one).first_since(ms) for one, ms in times.items()}
        )

    async def stop(self):
        self._is_paused = True

    def _fetch(self):
        """Like aiokafka, it tells of no failed fetch, and tries again."""
        if self._fetching or self._is_paused or not self._partition or not self._waiter:
            return
        offset, address = self._offset, self._partition
        most_bytes, wait_s = (
            self._options["max_partition_fetch_bytes"],
            self._options["fetch_max_wait_ms"] / 1000,
        )
        self._fetching = self._connection.call_and_wait(
            lambda reply: self._log.partition(*address).fetch(offset, most_bytes, wait_s, reply)
        )
        self._fetching.add_done_callback(self._on_answer)

    def _on_answer(self, answer):
        if answer is not self._fetching:
            return
        self._fetching = None
        if isinstance(answer.exception(), errors.OffsetOutOfRangeError):
            self._fetched = answer.exception()
        elif not answer.exception():
            (self._fetched, self._end), self._answered_ms = answer.result(), int(time.time() * 1000)
        if self._fetched:
            self._wake()
        else:
            self._fetch()

    def _wake(self):
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class GroupClient:
    """A member's side of a consumer group."""

    def __init__(self, network, name, topic, session_s, instance_id=None):
        self._group, self._generation = network.log.groups[name], None
        self._member = Member(len(network.log.topics[topic]), session_s, instance_id)
        self._connection = Connection(network, REBALANCE_TIMEOUT_S + 5)
        self.is_rebalancing = True

    async def run(self, on_revoked, on_assigned):
        while True:
            self.is_rebalancing = True
            await on_revoked()
            self._generation, lanes = await self._retry(
                lambda: self._connection.call_and_wait(partial(self._group.join, self._member))
            )
            await on_assigned(set(lanes))
            self.is_rebalancing = False
            while await self._retry(
                lambda: self._connection.call(self._group.heartbeat, self._member, self._generation)
            ):
                await asyncio.sleep(self._member.session_s / 6)

    async def commit(self, partition, offset, note):
        await self._connection.call(
            self._group.commit, self._member, self._generation, partition, offset, note
        )

    async def leave(self):
        await self._connection.call(self._group.leave, self._member)

    @staticmethod
    async def _retry(call):
        while True:
            try:
                return await call()
            except errors.KafkaError:
                await asyncio.sleep(RETRY_S)
