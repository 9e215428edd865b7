"""Kafka's brokers, in memory: topics, and consumer groups. Requests reach them through `network.py`."""

from collections import defaultdict
from typing import NamedTuple

from aiokafka import errors

from tests.simulation.scheduler import EPOCH_S

REBALANCE_TIMEOUT_S = 10


class Record(NamedTuple):
    key: bytes | None
    value: bytes | None
    offset: int
    timestamp: int
    headers: tuple
    # Unlike the others, this field is not Kafka's.
    appended_at: float


class Partition:
    def __init__(self, scheduler, config):
        self._scheduler, self.config = scheduler, config
        # Trimmed records stay in the list, so that the promises can be checked against them.
        self.records, self.lost, self.start = [], [], 0
        self._long_polls = []

    @property
    def has_broker_time(self):
        return self.config.get("message.timestamp.type") == "LogAppendTime"

    def append(self, batch):
        """Takes tuples of key, value, timestamp and headers, and returns their records."""
        now, first = self._scheduler.now, len(self.records)
        if sum(len(value or b"") for _, value, _, _ in batch) > int(
            self.config.get("max.message.bytes", 1 << 20)
        ):
            raise errors.MessageSizeTooLargeError
        broker_ms = int((EPOCH_S + now) * 1000) if self.has_broker_time else None
        for offset, (key, value, timestamp, headers) in enumerate(batch, first):
            self.records.append(Record(key, value, offset, broker_ms or timestamp, tuple(headers), now))
        self._answer_long_polls()
        return self.records[first:]

    def fetch(self, offset, most_bytes, wait_s, reply):
        """Replies with the records and the partition's end, as soon as there are any or the wait is over."""

        def answer():
            if answered:
                return
            answered.append(True)
            if not self.start <= offset <= len(self.records):
                reply(errors.OffsetOutOfRangeError())
                return
            end = size = 0
            for end in range(offset, len(self.records) + 1):
                if size >= most_bytes or end == len(self.records):
                    break
                size += len(self.records[end].value or b"")
            reply((self.records[offset:end], len(self.records)))

        answered = []
        if offset != len(self.records):
            answer()
        else:
            self._long_polls.append(answer)
            self._scheduler.later(wait_s, answer)

    def first_since(self, timestamp_ms):
        return next(
            (record for record in self.records[self.start :] if record.timestamp >= timestamp_ms), None
        )

    def trim(self, offset):
        if offset > len(self.records):
            raise errors.OffsetOutOfRangeError
        self.start = max(self.start, offset)

    def lose_tail(self, seconds):
        """Drops what was appended lately, as an unclean election does, and returns it."""
        lost = []
        while len(self.records) > self.start and self.records[-1].appended_at > self._scheduler.now - seconds:
            lost.append(self.records.pop())
        self._answer_long_polls()
        self.lost += lost
        return lost

    def _answer_long_polls(self):
        polls, self._long_polls = self._long_polls, []
        for answer in polls:
            answer()


class Member:
    """A member of a consumer group. One that has an `instance_id` is static."""

    def __init__(self, partitions, session_s, instance_id):
        self.partitions, self.session_s, self.instance_id = partitions, session_s, instance_id
        self.heard_at = 0.0
        self.lanes = set()
        # This is set while it waits for a rebalance to end.
        self.reply = None


class Group:
    """The eager protocol: every rebalance takes all partitions away, and deals them out in turn."""

    def __init__(self, scheduler):
        self._scheduler = scheduler
        self.members, self.commits = [], {}
        self.generation = 0
        self._rebalance_began = None

    def join(self, member, reply):
        member.heard_at = self._scheduler.now
        if member not in self.members:
            same = [
                one for one in self.members if member.instance_id and one.instance_id == member.instance_id
            ]
            self.members.append(member)
            self._scheduler.later(member.session_s, self._check_session, member)
            if same:
                self.members.remove(same[0])
                member.lanes = same[0].lanes
                if self._rebalance_began is None:
                    reply((self.generation, member.lanes))
                    return
        member.reply = reply
        self.rebalance()

    def heartbeat(self, member, generation):
        """Returns whether the member may go on without joining again."""
        member.heard_at = self._scheduler.now
        return self._is_current(member, generation) and self._rebalance_began is None

    def commit(self, member, generation, partition, offset, note):
        if not self._is_current(member, generation):
            raise errors.CommitFailedError
        self.commits[partition] = offset, note

    def leave(self, member):
        if member in self.members:
            self.members.remove(member)
            self.rebalance()

    def rebalance(self):
        if self._rebalance_began is None:
            self._rebalance_began = began = self._scheduler.now
            self._scheduler.later(REBALANCE_TIMEOUT_S, self._drop_latecomers, began)
        if all(member.reply for member in self.members):
            self.generation, self._rebalance_began = self.generation + 1, None
            self._scheduler.rng.shuffle(self.members)
            for number, member in enumerate(self.members):
                member.lanes = set(range(number, member.partitions, len(self.members)))
                reply, member.reply, member.heard_at = member.reply, None, self._scheduler.now
                reply((self.generation, member.lanes))

    def _is_current(self, member, generation):
        return member in self.members and generation == self.generation

    def _drop_latecomers(self, began):
        if self._rebalance_began == began:
            self.members = [member for member in self.members if member.reply]
            self.rebalance()

    def _check_session(self, member):
        if member not in self.members:
            return
        if (left_s := member.heard_at + member.session_s - self._scheduler.now) > 0.001 or member.reply:
            self._scheduler.later(max(left_s, 0.1), self._check_session, member)
        else:
            self.leave(member)


class Log:
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self.topics = {}
        self.groups = defaultdict(lambda: Group(scheduler))

    def create_topic(self, name, partitions, config):
        if name in self.topics:
            return errors.TopicAlreadyExistsError.errno
        self.topics[name] = [Partition(self._scheduler, config) for _ in range(partitions)]
        return 0

    def partition(self, topic, number):
        if number >= len(self.topics.get(topic, ())):
            raise errors.UnknownTopicOrPartitionError
        return self.topics[topic][number]

    def records(self, topic):
        return [record for partition in self.topics[topic] for record in partition.records]
