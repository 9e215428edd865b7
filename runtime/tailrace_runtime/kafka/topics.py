"""The topics, their settings, and the roles that read and write each."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeAlias

from tailrace_runtime.service.settings import KafkaSettings

HOUR_MS = 3_600_000


class Topic(StrEnum):
    REQUESTS = "requests"
    TOKENS = "tokens"
    CLEAN = "clean"
    METRICS = "metrics"
    RESULTS = "results"
    SNAPSHOTS = "snapshots"
    MODELS = "models"
    HEARTBEATS = "heartbeats"
    DEAD_LETTERS = "dead-letters"
    DELETIONS = "deletions"
    QUEUE = "queue"
    MODEL_NAMES = "model-names"
    SUBMISSIONS = "submissions"
    ANSWERS = "answers"
    PREFIXES = "prefixes"


class KeyTopic(str):
    """One API key's own `submissions` or `answers`, such as `answers.search`."""

    @classmethod
    def of(cls, topic: Topic, key_name: str) -> "KeyTopic":
        return cls(f"{topic}.{key_name}")


AnyTopic: TypeAlias = Topic | KeyTopic

LANED = (Topic.REQUESTS, Topic.TOKENS, Topic.CLEAN, Topic.RESULTS, Topic.SNAPSHOTS)
_COMPACTED = (Topic.MODELS, Topic.DELETIONS, Topic.QUEUE, Topic.MODEL_NAMES)
_PARTITIONED = (*LANED, Topic.METRICS, Topic.QUEUE, Topic.SUBMISSIONS, Topic.ANSWERS)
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
_GATEWAY_READS = {
    Topic.CLEAN,
    Topic.RESULTS,
    Topic.MODELS,
    Topic.HEARTBEATS,
    Topic.TOKENS,
    Topic.DELETIONS,
    Topic.PREFIXES,
}
READS = {
    "gateway": _GATEWAY_READS,
    "dispatcher": {*_GATEWAY_READS, Topic.QUEUE, Topic.MODEL_NAMES, Topic.SUBMISSIONS},
    "pipeline": {Topic.TOKENS, Topic.SNAPSHOTS, Topic.MODELS, Topic.HEARTBEATS},
    "engine": {Topic.REQUESTS, Topic.HEARTBEATS},
    "record": {
        *(Topic.TOKENS, Topic.CLEAN, Topic.METRICS, Topic.MODELS),
        *(Topic.REQUESTS, Topic.RESULTS, Topic.DELETIONS),
    },
    "replay": {Topic.CLEAN, Topic.DELETIONS},
    "metrics": {Topic.METRICS},
    "erase": {Topic.TOKENS, Topic.RESULTS, Topic.METRICS, Topic.DELETIONS, Topic.QUEUE},
}
_EVERY_SERVICE = {Topic.HEARTBEATS, Topic.DEAD_LETTERS}
_GATEWAY_WRITES = {Topic.REQUESTS, Topic.TOKENS, Topic.RESULTS, Topic.DELETIONS, Topic.QUEUE, *_EVERY_SERVICE}
WRITES = {
    "gateway": _GATEWAY_WRITES,
    "dispatcher": {*_GATEWAY_WRITES, Topic.MODEL_NAMES, Topic.ANSWERS},
    "pipeline": {*LANED, Topic.METRICS, *_EVERY_SERVICE},
    "engine": {Topic.TOKENS, Topic.MODELS, Topic.PREFIXES, *_EVERY_SERVICE},
    "record": set(),
    "replay": {Topic.TOKENS, Topic.MODELS},
    "metrics": set(),
    "erase": {Topic.TOKENS, Topic.RESULTS, Topic.DELETIONS, Topic.QUEUE},
}


@dataclass(frozen=True)
class TopicSpec:
    name: str
    partitions: int
    replication_factor: int
    config: dict[str, str]


def topic_name(settings: KafkaSettings, topic: AnyTopic) -> str:
    return f"{settings.prefix}.{topic}"


def group_id(settings: KafkaSettings, role: str = "pipeline") -> str:
    return f"{settings.prefix}.{role}"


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
        config = retention_config(settings, topic)
    if wants_broker_time(topic):
        config |= BROKER_TIME
    config["max.message.bytes"] = str(MAX_MESSAGE_BYTES)
    config["min.insync.replicas"] = str(2 if replicas > 2 else 1)
    partitions = settings.lanes if topic in _PARTITIONED else 1
    return TopicSpec(topic_name(settings, topic), partitions, replicas, config)


def retention_option(topic: AnyTopic) -> str | None:
    """Return the entry of `RETENTIONS` that sets a topic's retention, or None."""
    if is_for_clients(topic) or topic is Topic.RESULTS:
        return "store_retention"
    if topic is Topic.METRICS:
        return "metrics_retention"
    return None if topic in (*_COMPACTED, Topic.HEARTBEATS, Topic.PREFIXES) else "retention"


def retention_config(settings: KafkaSettings, topic: AnyTopic) -> dict[str, str]:
    option = retention_option(topic)
    hours = getattr(settings, f"{option}_hours") if option else 1
    retention_ms = max(round(hours * HOUR_MS), 1000)
    # Kafka removes whole segments only, and by default fills one for a week. Managed clusters refuse segments
    # of under ten minutes, so only a retention of under an hour asks for them.
    segment_ms = max(retention_ms // 12, min(retention_ms // 6, 600_000), 1000)
    return {"retention.ms": str(retention_ms), "segment.ms": str(segment_ms)}


def acls(settings: KafkaSettings, role: str) -> list[dict[str, Any]]:
    """Return the ACLs that a role needs. Describe is not listed, because Read and Write imply it."""
    granted = {"Read": READS[role], "Write": WRITES[role]}
    rules: list[dict[str, Any]] = [
        {
            "resource_type": "topic",
            "name": topic_name(settings, topic),
            "operations": [operation for operation, topics in granted.items() if topic in topics],
        }
        for topic in topics_of(role)
    ]
    if role in ("pipeline", "dispatcher"):
        rules.append({"resource_type": "group", "name": group_id(settings, role), "operations": ["Read"]})
    return rules
