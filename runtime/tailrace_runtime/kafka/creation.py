"""Creates a topic, with as many of its settings as the cluster allows."""

import logging
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from aiokafka import errors
from aiokafka.admin import NewTopic

from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.topics import DISPENSABLE_SETTINGS, AnyTopic, TopicSpec, topic_spec

log = logging.getLogger("tailrace.kafka")
_REFUSED_SETTING = (errors.PolicyViolationError, errors.InvalidConfigurationError, errors.InvalidRequestError)
_CURES_ITSELF = (errors.InvalidReplicationFactorError, errors.RequestTimedOutError, errors.NotControllerError)


class NotCreated(NamedTuple):
    reason: str
    # False for what may pass, such as brokers that are not up yet.
    final: bool


async def create_topic(cluster: Cluster, topic: AnyTopic) -> NotCreated | None:
    spec = topic_spec(cluster.settings, topic, cluster.brokers)
    refusal = None
    # Each service words its refusals in its own way, so try rather than read them.
    for dropped in _sets_to_drop(spec):
        config = {name: value for name, value in spec.config.items() if name not in dropped}
        async with cluster.admin() as admin:
            answer = await admin.create_topics(
                [NewTopic(spec.name, spec.partitions, spec.replication_factor, topic_configs=config)]
            )
        _, code, message = answer.topic_errors[0]
        error = errors.for_code(code)
        if error is errors.NoError:
            for name in dropped:
                log.warning(
                    "Kafka refused %s=%s, so %s was created without it: %s",
                    *(name, spec.config[name], spec.name, DISPENSABLE_SETTINGS[name]),
                )
        if error in (errors.NoError, errors.TopicAlreadyExistsError):
            return None
        refusal = NotCreated(f"creating it gave {error.message}: {message}", final=error not in _CURES_ITSELF)
        if error not in _REFUSED_SETTING:
            break
    return refusal


def _sets_to_drop(spec: TopicSpec) -> Iterator[tuple[str, ...]]:
    """The smallest first."""
    names = [name for name in DISPENSABLE_SETTINGS if name in spec.config]
    for size in range(len(names) + 1):
        yield from combinations(names, size)


def replication_warning(cluster: Cluster) -> str | None:
    """Topics that were created while a broker was down keep their few replicas for good."""
    if cluster.brokers < 2 and "," not in cluster.settings.kafka:
        return None
    weak = [
        cluster.names[topic]
        for topic, partitions in cluster.found.items()
        if min(partition.replicas for partition in partitions.values()) < 3
    ]
    if not weak:
        return None
    return (
        f"{', '.join(weak)}: with fewer than 3 replicas, the loss of one broker can lose acknowledged "
        "records. Add replicas with kafka-reassign-partitions, then set min.insync.replicas=2."
    )
