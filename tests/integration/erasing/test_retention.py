"""Retention in minutes. This empties the topics of `site`, so its file comes last."""

import asyncio
import json

import pytest
from pydantic import ValidationError

from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.creation import retention_warning
from tailrace_runtime.service.settings import GatewaySettings, KafkaSettings
from tests.harness import wait_for
from tests.integration.api.helpers import unique
from tests.integration.dispatch.batches import finished
from tests.integration.erasing.support import holders, respond


def test_minutes_replace_hours_and_bound_the_timeout():
    settings = GatewaySettings(retention_hours=5, retention_minutes=30, store_retention_minutes=6)
    assert (settings.retention_hours, settings.store_retention_hours) == (0.5, 0.1)
    assert (settings.request_timeout, GatewaySettings(retention_hours=1.5).request_timeout) == (900, 3600)
    with pytest.raises(ValidationError, match="shorter than the retention, 600 s"):
        GatewaySettings(retention_minutes=10, request_timeout=600)


async def warning_for(site, **options):
    async with Cluster(KafkaSettings(kafka=site.kafka, prefix=site.prefix, **options)) as cluster:
        await cluster.discover()
        return await retention_warning(cluster)


def test_the_text_leaves_the_brokers_disk(site, broker, cli):
    def on_disk():
        folders = (broker.folder / "kafka-log").glob(f"{site.prefix}.*")
        return {path.parent.name.rpartition("-")[0] for folder in folders for path in holders(folder, secret)}

    secret = unique()
    made = finished(site.ann, site.ann.responses.retrieve(respond(site.ann, secret, background=True)))
    site.metrics_record(made.id)
    assert on_disk() >= {site.topic("requests"), site.topic("results")}
    site.configure_topic("results", {"max.message.bytes": "1000000"})
    assert site.topic("tokens") in asyncio.run(warning_for(site, retention_minutes=0.05))

    assert "needs a retention" in cli("topics", "--set-retention", *site.kafka_flags).err
    short = ["--retention-minutes", 0.05, "--store-retention-minutes", 0.05]
    changed = cli("topics", "--set-retention", *short, "--json", *site.kafka_flags)
    configs = {one["name"]: one["found"]["config"] for one in json.loads(changed.out)["topics"]}
    results, metrics = configs[site.topic("results")], configs[site.topic("metrics")]
    assert (results["retention.ms"], results["segment.ms"]) == ("3000", "1000")
    assert (results["max.message.bytes"], metrics["retention.ms"]) == ("1000000", "7776000000")
    assert site.topic("answers.ann") in changed.err
    assert asyncio.run(warning_for(site, retention_minutes=0.05)) is None

    def is_gone():
        # Traffic keeps the segments fresh, so only their rolling lets the text go.
        respond(site.bob)
        return not on_disk()

    wait_for(is_gone, "retention to remove the text", interval=0.3)
    assert site.metrics_record(made.id)["status"] == "completed"
