"""The topics, their settings, and who needs which."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from tailrace_runtime.settings import KafkaSettings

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


LANED = (Topic.REQUESTS, Topic.TOKENS, Topic.CLEAN, Topic.RESULTS, Topic.SNAPSHOTS)

# The gateway reads `tokens` for its console.
READS = {
    "gateway": {Topic.CLEAN, Topic.RESULTS, Topic.MODELS, Topic.HEARTBEATS, Topic.TOKENS},
    "pipeline": {Topic.TOKENS, Topic.SNAPSHOTS, Topic.MODELS, Topic.HEARTBEATS},
    "engine": {Topic.REQUESTS, Topic.HEARTBEATS},
    "record": {Topic.TOKENS, Topic.CLEAN, Topic.METRICS, Topic.MODELS, Topic.REQUESTS, Topic.RESULTS},
    "replay": {Topic.CLEAN},
    "metrics": {Topic.METRICS},
}
_EVERY_SERVICE = {Topic.HEARTBEATS, Topic.DEAD_LETTERS}
WRITES = {
    "gateway": {Topic.REQUESTS, Topic.TOKENS, Topic.RESULTS, *_EVERY_SERVICE},
    "pipeline": {*LANED, Topic.METRICS, *_EVERY_SERVICE},
    "engine": {Topic.TOKENS, Topic.MODELS, *_EVERY_SERVICE},
    "record": set(),
    "replay": {Topic.TOKENS, Topic.MODELS},
    "metrics": set(),
}


@dataclass(frozen=True)
class TopicSpec:
    name: str
    partitions: int
    replication_factor: int
    config: dict[str, str]


def topic_name(settings: KafkaSettings, topic: Topic) -> str:
    return f"{settings.prefix}.{topic}"


def group_id(settings: KafkaSettings) -> str:
    return f"{settings.prefix}.pipeline"


def topics_of(role: str) -> list[Topic]:
    return [topic for topic in Topic if topic in READS[role] | WRITES[role]]


def topic_spec(settings: KafkaSettings, topic: Topic, brokers: int) -> TopicSpec:
    replicas = settings.replication_factor or min(3, brokers)
    hours = {
        Topic.METRICS: settings.metrics_retention_hours,
        Topic.RESULTS: settings.store_retention_hours,
        Topic.HEARTBEATS: 1,
    }.get(topic, settings.retention_hours)
    retention_ms = max(int(hours * HOUR_MS), 1000)
    # Kafka removes whole segments only, and by default fills one for a week.
    config = {"retention.ms": str(retention_ms), "segment.ms": str(max(retention_ms // 12, 600_000))}
    if topic is Topic.MODELS:
        config = {"cleanup.policy": "compact", "segment.ms": str(HOUR_MS)}
    # A broker that compresses by default might pick a codec that aiokafka has no library for.
    config["compression.type"] = "producer"
    config["min.insync.replicas"] = str(2 if replicas > 2 else 1)
    partitions = settings.lanes if topic in (*LANED, Topic.METRICS) else 1
    return TopicSpec(topic_name(settings, topic), partitions, replicas, config)


def acls(settings: KafkaSettings, role: str) -> list[dict[str, Any]]:
    """Reading or writing implies describing."""
    rules: list[dict[str, Any]] = [
        {
            "resource_type": "topic",
            "name": topic_name(settings, topic),
            "operations": ["Read"] * (topic in READS[role]) + ["Write"] * (topic in WRITES[role]),
        }
        for topic in topics_of(role)
    ]
    if role == "pipeline":
        rules.append({"resource_type": "group", "name": group_id(settings), "operations": ["Read"]})
    return rules
