"""Connections to the brokers, and who leads which partition.

aiokafka's producer and consumer spend several tasks and timers on each request, stall a lane behind another's
long poll, and give up on a record after a while. A token stream needs none of that, so the reader and the
writer here use aiokafka's handshake, protocol and record formats directly.
"""

import asyncio
import logging
import random
import ssl
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from aiokafka import errors
from aiokafka.conn import create_conn
from aiokafka.helpers import create_ssl_context
from aiokafka.protocol.metadata import MetadataRequest

from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.connection import Connection
from tailrace_runtime.kafka.topics import LANED, Topic, topic_name
from tailrace_runtime.settings import KafkaSettings

log = logging.getLogger("tailrace.kafka")
Address: TypeAlias = tuple[str, int]
T = TypeVar("T")
CONNECT_TIMEOUT_S = 5
# What a broker that is down, restarting or changing leaders causes.
TRANSIENT = (errors.KafkaError, OSError, EOFError)
_NO_RETRY_HELPS = (
    errors.TopicAuthorizationFailedError,
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
    errors.InvalidTopicError,
    errors.InvalidTimestampError,
)


def check(error_code: int, topic: str) -> None:
    if not error_code:
        return
    error = errors.for_code(error_code)
    if issubclass(error, _NO_RETRY_HELPS):
        raise UserError(
            f"Kafka answered {error.message} for {topic}; `tailrace topics` prints what is needed."
        )
    raise error(topic)


def bootstrap_addresses(text: str) -> list[Address]:
    addresses = []
    for part in text.split(","):
        host, _, port = part.strip().rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise UserError(f"--kafka wants HOST:PORT, not {part.strip()!r}.")
        addresses.append((host.strip("[]"), int(port)))
    return addresses


def ssl_context(settings: KafkaSettings) -> ssl.SSLContext | None:
    if not settings.kafka_security_protocol.endswith("SSL"):
        return None
    files = {
        "cafile": settings.kafka_ca_file,
        "certfile": settings.kafka_cert_file,
        "keyfile": settings.kafka_key_file,
    }
    try:
        context: ssl.SSLContext = create_ssl_context(**files)
    except (OSError, TypeError) as error:
        named = ", ".join(str(path) for path in files.values() if path)
        raise UserError(f"Cannot load the TLS files for Kafka ({named}): {error}.") from None
    return context


class Cluster:
    def __init__(self, settings: KafkaSettings, topics: Iterable[Topic] = Topic) -> None:
        self.settings = settings
        self.names = {topic: topic_name(settings, topic) for topic in topics}
        self.brokers: dict[int, Address] = {}
        self.controller = -1
        # When each broker last failed. One on a lost machine takes seconds to fail, so it is asked last.
        self.failed_at: dict[Address, float] = {}
        self._bootstrap = bootstrap_addresses(settings.kafka)
        self._leaders: dict[Topic, dict[int, int]] = {}
        self._refreshing = asyncio.Lock()
        self._refreshed_at = 0.0
        self._warned_at = 0.0
        password = settings.kafka_password
        if settings.kafka_security_protocol.startswith("SASL") and not (settings.kafka_username and password):
            raise UserError("SASL needs --kafka-username and --kafka-password.")
        self._options = {
            "client_id": "tailrace",
            "security_protocol": settings.kafka_security_protocol,
            "ssl_context": ssl_context(settings),
            "sasl_mechanism": settings.kafka_sasl_mechanism,
            "sasl_plain_username": settings.kafka_username,
            "sasl_plain_password": password.get_secret_value() if password else None,
        }

    @property
    def lanes(self) -> int:
        """As the topics have them, whatever the settings say."""
        return min(self.partitions(topic) for topic in LANED if topic in self.names)

    def partitions(self, topic: Topic) -> int:
        return len(self._leaders.get(topic, ()))

    def leader(self, topic: Topic, lane: int) -> Address:
        try:
            return self.brokers[self._leaders[topic][lane]]
        except KeyError:
            raise errors.LeaderNotAvailableError(f"{self.names[topic]}[{lane}]") from None

    async def connect(self, address: Address) -> Connection:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            return Connection(await create_conn(*address, **self._options))

    async def refresh(self) -> None:
        """Asks any broker for the leaders. Callers that come together share an answer."""
        asked_at = time.monotonic()
        async with self._refreshing:
            if self._refreshed_at > asked_at:
                return
            known = list(self.brokers.values())
            addresses = list(dict.fromkeys([*random.sample(known, len(known)), *self._bootstrap]))
            addresses.sort(key=lambda address: self.failed_at.get(address, 0))
            request = MetadataRequest(list(self.names.values()), allow_auto_topic_creation=False)
            for address in addresses:
                try:
                    with Link(self) as link:
                        self._learn(await link.call(address, Connection.send, request))
                    return
                except TRANSIENT:
                    if address == addresses[-1]:
                        raise

    async def recover(self, error: BaseException, failures: int) -> None:
        """What to do between two tries. New topics and elections cure themselves, so the log hears late."""
        if failures > 12 and time.monotonic() - self._warned_at > 30:
            self._warned_at = time.monotonic()
            log.warning("Kafka is not answering; retrying: %r", error)
        await asyncio.sleep(min(0.02 * 2 ** min(failures, 5), 0.4))
        try:
            await self.refresh()
        except TRANSIENT as refresh_error:
            log.debug("No metadata: %r", refresh_error)

    def _learn(self, metadata: Any) -> None:
        self._refreshed_at = time.monotonic()
        self.brokers = {node: (host, port) for node, host, port, *_ in metadata.brokers}
        self.controller = metadata.controller_id
        topics = {name: topic for topic, name in self.names.items()}
        for _error_code, name, _internal, partitions in metadata.topics:
            # A broker that has just started may not know a topic yet.
            leaders = self._leaders.setdefault(topics[name], {})
            leaders.update({lane: leader for _error, lane, leader, *_ in partitions})


class Link:
    """One user's connections. A broker answers each in order, so a long poll must not share one."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._connections: dict[Address, Connection] = {}

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def call(self, address: Address, method: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Calls a method of `Connection`."""
        connection = self._connections.get(address)
        try:
            if connection is None or not connection.is_open:
                connection = self._connections[address] = await self._cluster.connect(address)
            return await method(connection, *arguments)
        except BaseException as error:
            if isinstance(error, TRANSIENT):
                self._cluster.failed_at[address] = time.monotonic()
            if connection:
                connection.close()
            raise

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
        self._connections.clear()
