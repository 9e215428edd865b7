"""Creates a topic, or changes its settings, as far as the cluster allows."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from aiokafka import errors
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.clients import REQUEST_TIMEOUT_S, TRANSIENT
from tailrace_runtime.kafka.cluster import WATCH_INTERVAL_S, Cluster
from tailrace_runtime.kafka.topics import (
    BROKER_TIME,
    DISPENSABLE_SETTINGS,
    AnyTopic,
    TopicSpec,
    retention_config,
    topic_spec,
    wants_broker_time,
)

log = logging.getLogger("tailrace.kafka")
_REFUSED_SETTING = (errors.PolicyViolationError, errors.InvalidConfigurationError, errors.InvalidRequestError)
_RETRYABLE = (errors.InvalidReplicationFactorError, errors.RequestTimedOutError, errors.NotControllerError)
# Kafka's `source` code for a setting that is set on the topic, and not inherited from the broker.
_SET_ON_TOPIC = 1


class _SettingRefused(UserError):
    """The cluster does not allow a setting's value."""


class NotCreated(NamedTuple):
    reason: str
    # This is False if a retry may succeed, such as when brokers are not up yet.
    final: bool


async def create_topic(cluster: Cluster, topic: AnyTopic) -> NotCreated | None:
    spec = topic_spec(cluster.settings, topic, cluster.brokers)
    refusal = None
    # Each Kafka provider words its refusals differently, so retry with fewer settings and parse no message.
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
        refusal = NotCreated(f"creating it gave {error.message}: {message}", final=error not in _RETRYABLE)
        if error not in _REFUSED_SETTING:
            break
    return refusal


def _sets_to_drop(spec: TopicSpec) -> Iterator[tuple[str, ...]]:
    """Yield every subset of the topic's dispensable settings, smallest first."""
    names = [name for name in DISPENSABLE_SETTINGS if name in spec.config]
    for size in range(len(names) + 1):
        yield from combinations(names, size)


async def set_retention(cluster: Cluster, topic: AnyTopic) -> None:
    name, wanted = cluster.names[topic], retention_config(cluster.settings, topic, cluster.brokers)
    try:
        await change_settings(cluster, name, wanted)
    except _SettingRefused:
        await change_settings(cluster, name, {"retention.ms": wanted["retention.ms"]})
        log.warning("Kafka refused segment.ms for %s: %s", name, DISPENSABLE_SETTINGS["segment.ms"])


async def use_broker_time(cluster: Cluster, topic: AnyTopic) -> None:
    """Apply `BROKER_TIME` to a topic that was created without it, or warn that Kafka refused."""
    name = cluster.names[topic]
    if BROKER_TIME.items() <= (await own_settings(cluster, name)).items():
        return
    try:
        await change_settings(cluster, name, BROKER_TIME)
    except UserError as refusal:
        log.warning(
            "%s. Until it has message.timestamp.type=LogAppendTime, %s",
            *(str(refusal).removesuffix("."), DISPENSABLE_SETTINGS["message.timestamp.type"]),
        )


async def keep_using_broker_time(cluster: Cluster) -> None:
    """Apply `BROKER_TIME` to each topic that needs it, once each time that the topic appears."""
    checked: set[AnyTopic] = set()
    while True:
        checked &= cluster.found.keys()
        with contextlib.suppress(*TRANSIENT):
            for topic in filter(wants_broker_time, cluster.found.keys() - checked):
                # The services' ACLs need not let them read settings.
                with contextlib.suppress(UserError):
                    await use_broker_time(cluster, topic)
                checked.add(topic)
        await asyncio.sleep(WATCH_INTERVAL_S)


async def change_settings(cluster: Cluster, name: str, change: dict[str, str]) -> None:
    """Change a topic's settings, and wait until the broker shows the change."""
    # aiokafka's request replaces all of a topic's settings, so the others are sent again.
    resource = ConfigResource(ConfigResourceType.TOPIC, name, await own_settings(cluster, name) | change)
    async with cluster.admin() as admin:
        (answer,) = await admin.alter_configs([resource])
    code, message, *_ = answer.resources[0]
    if code:
        error = errors.for_code(code)
        refusal = _SettingRefused if error in _REFUSED_SETTING else UserError
        raise refusal(f"Kafka refused to change {name}, with {error.message}: {message}")
    give_up_at = time.monotonic() + REQUEST_TIMEOUT_S
    while not change.items() <= (await own_settings(cluster, name)).items():
        if time.monotonic() > give_up_at:
            raise UserError(f"Kafka accepted a change to {name}, but does not show it.")
        await asyncio.sleep(0.05)


async def own_settings(cluster: Cluster, name: str) -> dict[str, str]:
    async with cluster.admin() as admin:
        (answer,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)])
    code, message, _type, _name, entries = answer.resources[0]
    if code:
        raise UserError(f"Kafka refused to show the settings of {name}: {message}")
    return {setting: value for setting, value, _read_only, source, *_ in entries if source == _SET_ON_TOPIC}


def replication_warning(cluster: Cluster) -> str | None:
    """Return a warning if topics have too few replicas, as those created while a broker was down do."""
    if cluster.brokers < 2 and "," not in cluster.settings.kafka:
        return None
    names = [
        cluster.names[topic]
        for topic, partitions in cluster.found.items()
        if min(partition.replicas for partition in partitions.values()) < 3
    ]
    if not names:
        return None
    return (
        f"{', '.join(names)}: with fewer than 3 replicas, the loss of one broker can lose acknowledged "
        "records. Add replicas with kafka-reassign-partitions, then set min.insync.replicas=2."
    )
