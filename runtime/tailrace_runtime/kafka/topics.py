"""The topics, their settings, and the roles that read and write each."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeAlias

from tailrace_runtime.service.settings import KafkaSettings

HOUR_MS = 3_600_000
# Managed clusters refuse shorter segments.
MANAGED_SEGMENT_MS = 600_000


class Topic(StrEnum):
    REQUESTS = "requests"
    TOKENS = "tokens"
    CLEAN = "clean"
    METRICS = "metrics"
    SNAPSHOTS = "snapshots"
    MODELS = "models"
    HEARTBEATS = "heartbeats"
    DEAD_LETTERS = "dead-letters"
    CLUSTER = "cluster"
    SUBMISSIONS = "submissions"
    ANSWERS = "answers"
    PREFIXES = "prefixes"


class RetiredTopic(StrEnum):
    """The topics in which earlier releases stored what is now in the database. They are imported once."""

    RESULTS = "results"
    DELETIONS = "deletions"
    QUEUE = "queue"
    MODEL_NAMES = "model-names"


class KeyTopic(str):
    """One API key's own `submissions` or `answers`, such as `answers.search`."""

    @classmethod
    def of(cls, topic: Topic, key_name: str) -> "KeyTopic":
        return cls(f"{topic}.{key_name}")


AnyTopic: TypeAlias = Topic | KeyTopic | RetiredTopic

LANED = (Topic.REQUESTS, Topic.TOKENS, Topic.CLEAN, Topic.SNAPSHOTS)
# These hold the text of streams.
TRIMMED = (*LANED, Topic.DEAD_LETTERS)
_GROUPS = {Topic.TOKENS: "pipeline", Topic.METRICS: "usage"}
_COMPACTED = (Topic.MODELS, Topic.CLUSTER)
_PARTITIONED = (*LANED, Topic.METRICS, Topic.SUBMISSIONS, Topic.ANSWERS)
# This is Kafka's default.
MAX_MESSAGE_BYTES = 1_048_588
# By default, records expire by the time that their producer gave them, which for a backfill is long past.
BROKER_TIME = {"message.timestamp.type": "LogAppendTime"}
# Settings that a managed Kafka may refuse, least important first, with the consequence of dropping each.
DISPENSABLE_SETTINGS = {
    "segment.ms": "records may outlive their retention by a segment of the cluster's size",
    "max.message.bytes": "writers find the cluster's limit, and keep to it",
    "min.insync.replicas": "the cluster decides how many brokers must have a record",
    "message.timestamp.type": "its records expire by their writers' clocks, which may be wrong",
    "retention.ms": "records are kept for as long as the cluster decides, which may be shorter or longer",
}

# The gateway reads `tokens` for its console, and to notice that Kafka has lost some.
_GATEWAY_READS = {Topic.CLEAN, Topic.MODELS, Topic.HEARTBEATS, Topic.TOKENS, Topic.PREFIXES, Topic.CLUSTER}
READS = {
    "gateway": _GATEWAY_READS,
    "dispatcher": {*_GATEWAY_READS, Topic.SUBMISSIONS},
    "pipeline": {*TRIMMED, Topic.METRICS, Topic.MODELS, Topic.HEARTBEATS, Topic.CLUSTER},
    "engine": {Topic.REQUESTS, Topic.HEARTBEATS},
    "record": {Topic.TOKENS, Topic.CLEAN, Topic.METRICS, Topic.MODELS, Topic.REQUESTS, Topic.CLUSTER},
    "replay": {Topic.CLEAN, Topic.CLUSTER},
    "metrics": {Topic.METRICS},
    "erase": {*TRIMMED, Topic.METRICS, Topic.HEARTBEATS, Topic.CLUSTER},
    "backup": {Topic.CLUSTER},
    "restore": {Topic.CLUSTER},
    "adopt": {Topic.CLUSTER},
}
_EVERY_SERVICE = {Topic.HEARTBEATS, Topic.DEAD_LETTERS}
# A gateway writes `models` only to publish its guards.
_GATEWAY_WRITES = {Topic.REQUESTS, Topic.TOKENS, Topic.MODELS, Topic.CLUSTER, *_EVERY_SERVICE}
WRITES = {
    "gateway": _GATEWAY_WRITES,
    "dispatcher": {*_GATEWAY_WRITES, Topic.ANSWERS},
    "pipeline": {*LANED, Topic.METRICS, Topic.CLUSTER, *_EVERY_SERVICE},
    "engine": {Topic.TOKENS, Topic.MODELS, Topic.PREFIXES, *_EVERY_SERVICE},
    "record": set(),
    "replay": {Topic.TOKENS, Topic.MODELS},
    "metrics": set(),
    "erase": {Topic.TOKENS, Topic.CLUSTER},
    "backup": set(),
    "restore": {Topic.CLUSTER},
    "adopt": {Topic.CLUSTER},
}


@dataclass(frozen=True)
class TopicSpec:
    name: str
    partitions: int
    replication_factor: int
    config: dict[str, str]


def topic_name(settings: KafkaSettings, topic: AnyTopic) -> str:
    return f"{settings.prefix}.{topic}"


def group_id(settings: KafkaSettings, topic: Topic = Topic.TOKENS) -> str:
    """Return the consumer group in which pipeline workers share a topic."""
    return f"{settings.prefix}.{_GROUPS[topic]}"


def topics_of(role: str) -> list[Topic]:
    return [topic for topic in Topic if topic in READS[role] | WRITES[role]]


def is_for_clients(topic: AnyTopic) -> bool:
    """Return whether the topic holds submissions or answers, which other programs write and read."""
    return isinstance(topic, KeyTopic) or topic in (Topic.SUBMISSIONS, Topic.ANSWERS)


def wants_broker_time(topic: AnyTopic) -> bool:
    """Return whether the broker should stamp the records. Stamped heartbeats give its clock a vote."""
    return is_for_clients(topic) or topic is Topic.HEARTBEATS


def topic_spec(settings: KafkaSettings, topic: AnyTopic, brokers: int) -> TopicSpec:
    replicas = settings.replication_factor or min(3, brokers)
    if topic in _COMPACTED:
        config = {"cleanup.policy": "compact", "segment.ms": str(HOUR_MS)}
    else:
        config = retention_config(settings, topic, brokers)
    if wants_broker_time(topic):
        config |= BROKER_TIME
    config["max.message.bytes"] = str(MAX_MESSAGE_BYTES)
    config["min.insync.replicas"] = str(2 if replicas > 2 else 1)
    partitions = settings.lanes if topic in _PARTITIONED else 1
    return TopicSpec(topic_name(settings, topic), partitions, replicas, config)


def retention_option(topic: AnyTopic) -> str | None:
    """Return the entry of `RETENTIONS` that sets a topic's retention, or None."""
    if is_for_clients(topic):
        return "store_retention"
    if topic is Topic.METRICS:
        return "metrics_retention"
    return "retention" if topic in TRIMMED else None


def retention_config(settings: KafkaSettings, topic: AnyTopic, brokers: int) -> dict[str, str]:
    """Return `retention.ms` and `segment.ms`. Kafka removes only whole segments from its disks."""
    option = retention_option(topic)
    retention_ms = round((getattr(settings, f"{option}_hours") if option else 1) * HOUR_MS)
    if topic not in TRIMMED:
        retention_ms = max(retention_ms, 1000)
        segment_ms = max(retention_ms // 12, min(retention_ms // 6, MANAGED_SEGMENT_MS), 1000)
        return {"retention.ms": str(retention_ms), "segment.ms": str(segment_ms)}
    if brokers == 1:
        # A lone broker is Tailrace's own, which lets lanes be trimmed. So short segments do not pile up.
        segment_ms = max(min(retention_ms // 120, 30_000), retention_ms // 1440, 5000)
    else:
        segment_ms = max(retention_ms // 12, MANAGED_SEGMENT_MS)
    return {"retention.ms": str(round(settings.backstop_hours * HOUR_MS)), "segment.ms": str(segment_ms)}


def acls(settings: KafkaSettings, role: str, retired: Collection[RetiredTopic] = ()) -> list[dict[str, Any]]:
    """Return the ACLs that a role needs. Describe is not listed, because the others imply it."""
    imported = [topic for topic in RetiredTopic if topic in retired and role in ("gateway", "dispatcher")]
    granted: dict[str, Collection[AnyTopic]] = {
        "Read": [*READS[role], *imported],
        "Write": WRITES[role],
        "Delete": TRIMMED if role == "pipeline" else [RetiredTopic.RESULTS],
    }
    topics: list[AnyTopic] = [*topics_of(role), *imported]
    rules: list[dict[str, Any]] = [
        {
            "resource_type": "topic",
            "name": topic_name(settings, topic),
            "operations": [operation for operation, allowed in granted.items() if topic in allowed],
        }
        for topic in topics
    ]
    for topic in _GROUPS if role == "pipeline" else ():
        rules.append({"resource_type": "group", "name": group_id(settings, topic), "operations": ["Read"]})
    return rules
