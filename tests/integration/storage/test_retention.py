"""The options for retention. `tests/system/forgetting` shows what they do."""

import json

import openai
import pytest
from pydantic import ValidationError

from tailrace_runtime.service.settings import GatewaySettings
from tests.harness import wait_for
from tests.integration.api.helpers import unique
from tests.integration.storage.support import holders, rows_with, store_of


def test_minutes_replace_hours_and_do_not_limit_a_request():
    settings = GatewaySettings(retention_hours=5, retention_minutes=0, store_retention_minutes=6)
    assert (settings.retention_hours, settings.store_retention_hours) == (0, 0.1)
    assert (settings.request_timeout, settings.backstop_hours) == (3600, 24)
    assert GatewaySettings(retention_hours=48, request_timeout=100_000).backstop_hours == 48
    with pytest.raises(ValidationError, match="shorter than Kafka keeps records, 86400 s"):
        GatewaySettings(request_timeout=100_000)


def test_a_cluster_keeps_its_retention_until_it_is_set(new_stack, cli, caplog):
    def topics(*flags):
        result = cli("topics", *flags, "--lanes", 1, "--json", *new_stack.kafka_flags)
        configs = {one["name"]: one["found"]["config"] for one in json.loads(result.out)["topics"]}
        return new_stack.values("cluster")[-1]["retention_ms"], configs[new_stack.topic("tokens")]

    retention_ms, config = topics("--create")
    assert (retention_ms, config["retention.ms"], config["segment.ms"]) == (3_600_000, "86400000", "30000")
    assert topics("--create", "--retention-minutes", 0)[0] == 3_600_000
    assert "keeps streams for 60 minutes" in caplog.text

    assert "needs a retention" in cli("topics", "--set-retention", *new_stack.kafka_flags).err
    new_stack.configure_topic("tokens", {"max.message.bytes": "1000000"})
    retention_ms, config = topics("--set-retention", "--retention-minutes", 0)
    assert (retention_ms, config["retention.ms"], config["max.message.bytes"]) == (0, "86400000", "1000000")
    retention_ms, config = topics("--set-retention", "--retention-hours", 48)
    assert retention_ms == int(config["retention.ms"]) == 48 * 3_600_000


def test_an_expired_file_is_hidden_and_then_removed(site):
    texts = unique(), unique()
    expired, living = (site.ann.files.create(file=text.encode(), purpose="batch") for text in texts)
    site.sql("UPDATE files SET expires_at = 1 WHERE id = :id", id=expired.id)
    with pytest.raises(openai.NotFoundError):
        site.ann.files.content(expired.id)
    assert expired.id not in [file.id for file in site.ann.files.list()]
    wait_for(lambda: not holders(store_of(site), texts[0]), "the sweeper")
    assert not rows_with(site, expired.id)
    assert site.ann.files.content(living.id).text == texts[1]
