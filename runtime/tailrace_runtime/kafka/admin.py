"""Getting to a cluster that has the topics."""

import asyncio
import logging
import ssl
import time
from typing import Any

from aiokafka import errors
from aiokafka.protocol.admin import CreateTopicsRequest

from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.cluster import TRANSIENT, Cluster, Link
from tailrace_runtime.kafka.connection import Connection
from tailrace_runtime.kafka.topics import Topic, topic_spec, topics_of
from tailrace_runtime.settings import KafkaSettings

log = logging.getLogger("tailrace.kafka")
_REFUSED_LOGIN = (errors.SaslAuthenticationFailed, errors.UnsupportedSaslMechanismError)


async def open_cluster(settings: KafkaSettings, role: str | None, *, create: bool = True) -> Cluster:
    """With the role's topics; for None, all."""
    cluster = Cluster(settings, topics_of(role) if role else Topic)
    await wait_for_topics(cluster, create=create)
    return cluster


async def wait_for_topics(cluster: Cluster, *, create: bool = True) -> None:
    """Waits up to `kafka_wait`, creating the topics that are missing where it may."""
    settings = cluster.settings
    problem = told = f"Cannot reach Kafka at {settings.kafka}."
    started = time.monotonic()
    try:
        async with asyncio.timeout(settings.kafka_wait):
            while found := await _problem(cluster, create):
                problem = found
                if told is not problem and time.monotonic() - started > 20:
                    told, started = problem, time.monotonic()
                    log.info("Waiting for Kafka, for up to %g s. %s", settings.kafka_wait, problem)
                await asyncio.sleep(0.25)
    except TimeoutError:
        raise UserError(problem) from None


async def _problem(cluster: Cluster, create: bool) -> str | None:
    where = cluster.settings.kafka
    try:
        await cluster.refresh()
        if not (missing := _missing(cluster)):
            return None
        names = ", ".join(cluster.names[topic] for topic in missing)
        if not create:
            raise UserError(f"Kafka at {where} does not show {names}; check --prefix and the ACLs.")
        refusal = await _create(cluster, missing)
        return f"Kafka at {where} lacks {names} ({refusal}); `tailrace topics --create` creates them."
    except _REFUSED_LOGIN as error:
        raise UserError(f"Kafka at {where} refused the login: {error}.") from None
    except ssl.SSLCertVerificationError as error:
        raise UserError(f"The certificate of Kafka at {where} is not trusted: {error}.") from None
    except TRANSIENT as error:
        return f"Cannot reach Kafka at {where}: {str(error) or 'it does not answer'}."


def _missing(cluster: Cluster) -> list[Topic]:
    return [topic for topic in cluster.names if not cluster.partitions(topic)]


async def _create(cluster: Cluster, topics: list[Topic]) -> str:
    """Returns why the topics may still be missing."""
    if not cluster.brokers:
        return "no broker is up"
    specs = [topic_spec(cluster.settings, topic, len(cluster.brokers)) for topic in topics]
    wanted: list[Any] = [
        (s.name, s.partitions, s.replication_factor, [], list(s.config.items())) for s in specs
    ]
    address = cluster.brokers.get(cluster.controller) or next(iter(cluster.brokers.values()))
    with Link(cluster) as link:
        response = await link.call(address, Connection.send, CreateTopicsRequest(wanted, 10_000, False))
    for _name, code, message in response.topic_errors:
        if code not in (0, errors.TopicAlreadyExistsError.errno):
            return f"creating them gave {errors.for_code(code).message}: {message}"
    return "they are being created"
