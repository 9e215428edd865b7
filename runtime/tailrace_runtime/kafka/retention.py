"""How long the log keeps streams. That belongs to the cluster, and not to one process's options."""

import contextlib
import logging

from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.clients import TRANSIENT
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.creation import own_settings
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.topics import (
    HOUR_MS,
    TRIMMED,
    AnyTopic,
    Topic,
    retention_config,
    retention_option,
)
from tailrace_schemas.records.cluster import RETENTION_KEY, Retention

log = logging.getLogger("tailrace.kafka")
# These are Kafka's default `segment.ms`, and the default retention of the releases that did not trim.
KAFKA_SEGMENT_MS = 168 * HOUR_MS
EARLIER_RETENTION_MS = 24 * HOUR_MS
_ADVICE = "`tailrace topics --set-retention` changes that."


def retention_of(registry: Registry) -> Retention:
    """Return the cluster's retention. `settle_retention` must have run, in this process or another."""
    if retention := registry.get(RETENTION_KEY, Retention):
        return retention
    raise UserError(
        "This cluster has no retention yet. Start its services, or run `tailrace topics --create`."
    )


async def retention_from_options(cluster: Cluster) -> Retention:
    """Return the retention that the options name, with the settings that the topics really have."""
    settings = cluster.settings
    config = await _config(cluster, Topic.TOKENS) or retention_config(settings, Topic.TOKENS, cluster.brokers)
    backstop_ms = int(config.get("retention.ms", -1))
    return Retention(
        retention_ms=round(settings.retention_hours * HOUR_MS),
        backstop_ms=backstop_ms if backstop_ms > 0 else round(settings.backstop_hours * HOUR_MS),
        segment_ms=int(config.get("segment.ms", KAFKA_SEGMENT_MS)),
    )


async def settle_retention(cluster: Cluster, registry: Registry) -> None:
    """Note the retention of a cluster that has none yet, and any change to its topics' own settings."""
    await registry.refresh()
    found, is_exact = await retention_from_options(cluster), bool(await _config(cluster, Topic.TOKENS))
    if cluster.retired:
        # An earlier release made these topics, and their `retention.ms` was the retention.
        if not is_exact:
            is_named = "retention" in cluster.settings.named_retentions
            found.backstop_ms = (
                found.retention_ms if is_named and found.retention_ms else EARLIER_RETENTION_MS
            )
            found.segment_ms = found.backstop_ms // 6
        found.retention_ms = found.backstop_ms
    held = await registry.claim(RETENTION_KEY, found)
    if is_exact and (held.backstop_ms, held.segment_ms) != (found.backstop_ms, found.segment_ms):
        await registry.replace(RETENTION_KEY, found.model_copy(update={"retention_ms": held.retention_ms}))
    for warning in await retention_warnings(cluster, retention_of(registry)):
        log.warning("%s", warning)


async def retention_warnings(cluster: Cluster, retention: Retention) -> list[str]:
    """Return a warning for each retention that the options name, and that the cluster does not have."""
    settings, warnings = cluster.settings, []
    is_other = retention.retention_ms != round(settings.retention_hours * HOUR_MS)
    if is_other and "retention" in settings.named_retentions:
        minutes = retention.retention_ms / 60_000
        warnings.append(
            f"This cluster keeps streams for {minutes:g} minutes, whatever the options say. {_ADVICE}"
        )
    for topic in list(cluster.found):
        if topic in TRIMMED or retention_option(topic) not in settings.named_retentions:
            continue
        wanted_ms = int(retention_config(settings, topic, cluster.brokers)["retention.ms"])
        config = await _config(cluster, topic)
        if config and not 0 <= int(config.get("retention.ms", -1)) <= wanted_ms:
            warnings.append(f"Kafka keeps {cluster.names[topic]} for longer than the options say. {_ADVICE}")
    return warnings


async def _config(cluster: Cluster, topic: AnyTopic) -> dict[str, str]:
    """Return a topic's own settings, or none. The services' ACLs need not let them read settings."""
    with contextlib.suppress(UserError, *TRANSIENT):
        return await own_settings(cluster, cluster.names[topic])
    return {}
