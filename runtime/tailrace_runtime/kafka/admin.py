"""Connects to a cluster, and waits until its topics exist."""

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator

from aiokafka import errors

from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.clients import TRANSIENT
from tailrace_runtime.kafka.cluster import RETRY_INTERVAL_S, Cluster
from tailrace_runtime.kafka.creation import NotCreated, create_topic, replication_warning
from tailrace_runtime.kafka.oauth import TokenRefused
from tailrace_runtime.kafka.topics import AnyTopic, Topic
from tailrace_runtime.service.lifecycle import Service
from tailrace_runtime.service.settings import KafkaSettings

log = logging.getLogger("tailrace.kafka")
_REFUSED_LOGIN = (errors.SaslAuthenticationFailed, errors.UnsupportedSaslMechanismError, TokenRefused)
# A broker that refuses a token answers with an empty list of brokers, but so may a broker that is starting.
EMPTY_ANSWERS_FOR_A_REFUSAL = 12
REMIND_INTERVAL_S = 20


@contextlib.asynccontextmanager
async def open_cluster(
    settings: KafkaSettings, topics: Iterable[Topic] = Topic, *, create: bool = True
) -> AsyncIterator[Cluster]:
    async with Cluster(settings, topics) as cluster:
        await wait_for_topics(cluster, create=create)
        yield cluster


async def join_cluster(service: Service, cluster: Cluster) -> None:
    service.on_exit(cluster.close)
    await wait_for_topics(cluster)
    service.spawn(cluster.watch())
    if warning := replication_warning(cluster):
        log.warning("%s", warning)


async def wait_for_topics(cluster: Cluster, *, create: bool = True) -> None:
    """Wait for the topics, until `kafka_wait` passes with no progress. With `create`, create missing ones."""
    settings, loop = cluster.settings, asyncio.get_running_loop()
    problem = f"Cannot reach Kafka at {settings.kafka}."
    reminded_at = time.monotonic()
    try:
        async with asyncio.timeout(settings.kafka_wait) as wait:
            check = _TopicCheck(cluster, create, lambda: wait.reschedule(loop.time() + settings.kafka_wait))
            while found := await check.problem():
                problem = found
                if time.monotonic() - reminded_at > REMIND_INTERVAL_S:
                    reminded_at = time.monotonic()
                    log.info("Waiting for Kafka, for up to %g s. %s", settings.kafka_wait, problem)
                await asyncio.sleep(RETRY_INTERVAL_S)
    except TimeoutError:
        raise UserError(problem) from None


class _TopicCheck:
    def __init__(self, cluster: Cluster, create: bool, on_created: Callable[[], None]) -> None:
        self._cluster, self._create, self._on_created = cluster, create, on_created
        # Kafka's reason for not creating each topic. The wait continues, as an administrator may create it.
        self._refusals: dict[AnyTopic, NotCreated | None] = {}
        self._empty_answers = 0

    async def problem(self) -> str | None:
        with _connection_errors() as causes:
            try:
                await self._cluster.discover()
                return await self._missing_topics()
            except TRANSIENT as error:
                return self._why_unreachable(causes or [error])

    async def _missing_topics(self) -> str | None:
        cluster, where = self._cluster, self._cluster.settings.kafka
        if not (missing := [topic for topic in cluster.names if topic not in cluster.found]):
            return None
        names = ", ".join(cluster.names[topic] for topic in missing)
        if not self._create:
            raise UserError(f"Kafka at {where} does not show {names}; check --prefix and the ACLs.")
        for topic in missing:
            if not ((refusal := self._refusals.get(topic)) and refusal.final):
                is_first_try = topic not in self._refusals
                self._refusals[topic] = await create_topic(cluster, topic)
                if is_first_try and not self._refusals[topic]:
                    self._on_created()
        refusal = self._refusals[missing[0]]
        reason = refusal.reason if refusal else "they are being created"
        return (
            f"Kafka at {where} lacks {names}, or its ACLs hide them ({reason}); "
            "`tailrace topics --create` creates them, and prints the ACLs."
        )

    def _why_unreachable(self, causes: list[BaseException]) -> str:
        settings = self._cluster.settings
        for cause in causes:
            if isinstance(cause, _REFUSED_LOGIN):
                raise UserError(f"Kafka at {settings.kafka} refused the login: {cause.args[0]}.")
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise UserError(f"The certificate of Kafka at {settings.kafka} is not trusted: {cause}.")
            if _is_certificate_alert(cause) or _is_certificate_alert(cause.__cause__):
                raise UserError(
                    f"Kafka at {settings.kafka} wants a client certificate that it trusts; "
                    "check --kafka-cert-file and --kafka-key-file."
                )
        if settings.kafka_sasl_mechanism == "OAUTHBEARER" and isinstance(causes[0], errors.StaleMetadata):
            self._empty_answers += 1
            if self._empty_answers >= EMPTY_ANSWERS_FOR_A_REFUSAL:
                raise UserError(f"Kafka at {settings.kafka} refused the login's token; its log says why.")
        return f"Cannot reach Kafka at {settings.kafka}: {str(causes[0]) or 'it does not answer'}."


def _is_certificate_alert(error: BaseException | None) -> bool:
    return isinstance(error, ssl.SSLError) and "_ALERT_" in str(error) and "CERTIFICATE" in str(error)


@contextlib.contextmanager
def _connection_errors() -> Iterator[list[BaseException]]:
    """Collect connection errors from aiokafka's log, since its exception only says "Unable to bootstrap"."""
    causes: list[BaseException] = []
    logger = logging.getLogger("aiokafka")
    level = logger.level

    def note(record: logging.LogRecord) -> bool:
        causes.extend(value for value in record.args or () if isinstance(value, BaseException))
        return logging.NOTSET < level <= record.levelno

    logger.addFilter(note)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.ERROR))
    try:
        yield causes
    finally:
        logger.setLevel(level)
        logger.removeFilter(note)
