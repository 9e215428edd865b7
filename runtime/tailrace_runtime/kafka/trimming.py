"""Drops the front of a lane, which is the only way in which Kafka deletes particular records."""

from typing import NamedTuple

from aiokafka import TopicPartition, errors
from aiokafka.admin import RecordsToDelete

from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.cluster import Cluster, describe
from tailrace_runtime.kafka.topics import AnyTopic, Topic

# A lane always keeps its last record, by which readers recognise the log. So an idle lane gets a *filler*, an
# empty frame, to be its last. Kafka never removes the segment that it writes to, so a second filler follows
# once that segment is old enough to be closed.
_FILLER_START = b'{"v":1,"type":"filler"'
FIRST_FILLER = _FILLER_START + b',"entries":[],"events":[]}'
SECOND_FILLER = _FILLER_START + b',"entries":[],"events":[],"last":true}'
_REFUSALS = (
    errors.TopicAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.PolicyViolationError,
    errors.IncompatibleBrokerVersion,
    errors.UnsupportedVersionError,
)


class TrimmingRefused(UserError):
    """The ACLs, or the kind of cluster, do not allow trimming."""


class TopicLane(NamedTuple):
    """One lane of one topic. Records write it as `TOPIC/LANE`."""

    topic: Topic
    lane: int

    @classmethod
    def parse(cls, text: str) -> "TopicLane":
        topic, _, lane = text.partition("/")
        return cls(Topic(topic), int(lane))

    def __str__(self) -> str:
        return f"{self.topic}/{self.lane}"


def is_filler(value: bytes) -> bool:
    return value.startswith(_FILLER_START)


async def trim(cluster: Cluster, topic: AnyTopic, lane: int, offset: int) -> None:
    """Delete a lane's records below an offset. With the offset 0, this only checks that it is allowed."""
    name = cluster.names[topic]
    async with cluster.admin() as admin:
        try:
            await admin.delete_records({TopicPartition(name, lane): RecordsToDelete(before_offset=offset)})
        except _REFUSALS as error:
            raise TrimmingRefused(f"Kafka refuses to trim {name} ({describe(error)})") from None
