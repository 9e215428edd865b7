"""`tailrace topics`: what a Kafka administrator needs to know, or to run."""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import logging

from pydantic import Field

from tailrace.options import add_options, read_options
from tailrace_runtime.kafka.admin import open_cluster
from tailrace_runtime.kafka.cluster import TRANSIENT, Cluster
from tailrace_runtime.kafka.topics import READS, Topic, acls, topic_spec
from tailrace_runtime.settings import KafkaSettings


class TopicsSettings(KafkaSettings):
    kafka_wait: float = Field(default=15, gt=0, description="Seconds to wait for Kafka.")
    create: bool = Field(default=False, description="Create the topics that are missing.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, TopicsSettings)
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(args: argparse.Namespace) -> int:
    settings = read_options(TopicsSettings, args)
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    cluster = asyncio.run(_look(settings))
    specs = {topic: topic_spec(settings, topic, len(cluster.brokers) or 3) for topic in Topic}
    rules = {role: acls(settings, role) for role in READS}
    if args.json:
        print(json.dumps({"topics": [dataclasses.asdict(spec) for spec in specs.values()], "acls": rules}))
        return 0
    print("Topics, with the settings that new ones get")
    for topic, spec in specs.items():
        config = " ".join(f"{name}={value}" for name, value in spec.config.items())
        print(f"  {spec.name} ({_state(cluster, topic)})")
        print(f"    partitions={spec.partitions} replication.factor={spec.replication_factor} {config}")
    for role, role_rules in rules.items():
        print(f"\nACLs for `tailrace {role}`")
        for rule in role_rules:
            print(f"  {rule['resource_type']} {rule['name']}: {', '.join(rule['operations'])}")
    return 0


async def _look(settings: TopicsSettings) -> Cluster:
    if settings.create:
        return await open_cluster(settings, None)
    cluster = Cluster(settings)
    # The list is of use without a broker too.
    with contextlib.suppress(*TRANSIENT):
        await cluster.refresh()
    return cluster


def _state(cluster: Cluster, topic: Topic) -> str:
    if not cluster.brokers:
        return f"not checked: cannot reach Kafka at {cluster.settings.kafka}"
    partitions = cluster.partitions(topic)
    return f"exists; partitions: {partitions}" if partitions else "missing"
