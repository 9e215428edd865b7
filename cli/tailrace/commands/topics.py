"""`tailrace topics`: prints the topics and ACLs for a Kafka administrator, or creates the topics."""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import logging
import sys
from functools import partial
from typing import Any

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from pydantic import Field

from tailrace.options.parsing import add_options, read_options
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.admin import wait_for_topics
from tailrace_runtime.kafka.clients import TRANSIENT
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.creation import replication_warning, set_retention, use_broker_time
from tailrace_runtime.kafka.outbox import Refused
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.retention import retention_from_options, settle_retention
from tailrace_runtime.kafka.scanning import with_kafka_timeout
from tailrace_runtime.kafka.topics import (
    READS,
    KeyTopic,
    Topic,
    acls,
    is_for_clients,
    retention_option,
    topic_name,
    topic_spec,
    wants_broker_time,
)
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.service.settings import KafkaSettings
from tailrace_schemas.records.cluster import RETENTION_KEY


class TopicsSettings(KafkaSettings):
    kafka_wait: float = Field(default=15, gt=0, description="Seconds to wait for Kafka.")
    create: bool = Field(
        default=False,
        description="Create missing topics, and have the broker stamp submissions, answers and heartbeats.",
    )
    set_retention: bool = Field(
        default=False,
        description="Give an existing cluster the retentions that are named. Older records are lost.",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, TopicsSettings, skip=["max_unsent_bytes"])
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(args: argparse.Namespace) -> int:
    settings = read_options(TopicsSettings, args)
    if settings.set_retention and not settings.named_retentions:
        raise UserError("--set-retention needs a retention, such as --retention-minutes 30.")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    cluster, configs = asyncio.run(_inspect(settings))
    specs = {topic: topic_spec(settings, topic, cluster.brokers or 3) for topic in Topic}
    found = {topic: _found(cluster, topic, configs.get(spec.name)) for topic, spec in specs.items()}
    rules = {role: acls(settings, role, cluster.retired) for role in READS}
    if warning := replication_warning(cluster):
        print(warning, file=sys.stderr)
    if args.json:
        topics = [dataclasses.asdict(spec) | {"found": found[topic]} for topic, spec in specs.items()]
        print(json.dumps({"topics": topics, "acls": rules}))
        return 0
    print("Topics, with the settings that new ones get")
    for topic, spec in specs.items():
        print(f"  {spec.name} ({_state(cluster, found[topic])})")
        sizes = {"partitions": spec.partitions, "replication.factor": spec.replication_factor}
        print(f"    {_show(sizes | spec.config)}")
        actual = (found[topic] or {}).get("config") or {}
        if differing := {name: value for name, value in actual.items() if value != spec.config[name]}:
            print(f"    but it has {_show(differing)}")
    for role, role_rules in rules.items():
        print(f"\nACLs for `tailrace {role}`")
        for rule in role_rules:
            print(f"  {rule['resource_type']} {rule['name']}: {', '.join(rule['operations'])}")
    return 0


async def _inspect(settings: TopicsSettings) -> tuple[Cluster, dict[str, dict[str, str]]]:
    """Apply the requested changes. Return the cluster, and each topic's config where ACLs allow it."""
    configs: dict[str, dict[str, str]] = {}
    if settings.create or settings.set_retention:
        async with Cluster(settings, filter(partial(_is_needed, settings), Topic)) as cluster:
            await wait_for_topics(cluster, create=settings.create)
            try:
                await _update(cluster, settings)
            except Refused as refusal:
                raise UserError(str(refusal)) from None
            except TRANSIENT as error:
                raise UserError(f"Kafka at {settings.kafka} failed ({error}); run this again.") from None
    async with Cluster(settings) as cluster:
        # The list of topics is useful even without a broker.
        with contextlib.suppress(*TRANSIENT):
            await cluster.discover()
            wanted = [
                ConfigResource(ConfigResourceType.TOPIC, cluster.names[topic]) for topic in cluster.found
            ]
            async with cluster.admin() as admin:
                for answer in await admin.describe_configs(wanted):
                    for _code, _message, _type, name, entries in answer.resources:
                        configs[name] = {setting: value for setting, value, *_ in entries}
    return cluster, configs


def _is_needed(settings: TopicsSettings, topic: Topic) -> bool:
    """A cluster that never had a dispatcher lacks the queue's topics, and can still change its retention."""
    return (
        settings.create or not is_for_clients(topic) or retention_option(topic) in settings.named_retentions
    )


async def _update(cluster: Cluster, settings: TopicsSettings) -> None:
    """Change the settings of the existing topics, including the topics of individual keys."""
    async with cluster.admin() as admin:
        names = await admin.list_topics()
    key_topic_prefixes = tuple(
        f"{topic_name(settings, topic)}." for topic in (Topic.SUBMISSIONS, Topic.ANSWERS)
    )
    for name in names:
        if name.startswith(key_topic_prefixes):
            cluster.add_topic(KeyTopic(name.removeprefix(f"{settings.prefix}.")))
    for topic, name in cluster.names.items():
        if settings.create and wants_broker_time(topic):
            try:
                await with_kafka_timeout(cluster, use_broker_time(cluster, topic))
            except UserError as refusal:
                print(refusal, file=sys.stderr)
        if settings.set_retention and retention_option(topic) in settings.named_retentions:
            await with_kafka_timeout(cluster, set_retention(cluster, topic))
            print(f"Set the retention of {name}.", file=sys.stderr)
    async with Writer(cluster).running() as writer:
        registry = Registry(cluster, writer)
        await with_kafka_timeout(cluster, registry.refresh())
        if settings.set_retention and "retention" in settings.named_retentions:
            retention = await retention_from_options(cluster)
            await with_kafka_timeout(cluster, registry.replace(RETENTION_KEY, retention))
        elif settings.create:
            await with_kafka_timeout(cluster, settle_retention(cluster, registry))


def _found(cluster: Cluster, topic: Topic, config: dict[str, str] | None) -> dict[str, Any] | None:
    """Describe an existing topic. Its replica counts are the lowest of any partition."""
    if not (partitions := cluster.found.get(topic, {}).values()):
        return None
    wanted = topic_spec(cluster.settings, topic, cluster.brokers).config
    return {
        "partitions": len(partitions),
        "replicas": min(partition.replicas for partition in partitions),
        "in_sync": min(partition.in_sync for partition in partitions),
        "config": {name: config[name] for name in wanted if name in config} if config else None,
    }


def _state(cluster: Cluster, found: dict[str, Any] | None) -> str:
    if not cluster.brokers:
        return f"not checked: cannot reach Kafka at {cluster.settings.kafka}"
    if not found:
        return "missing"
    return "exists; partitions: {partitions}; replicas: {replicas}, {in_sync} in sync".format_map(found)


def _show(config: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())
