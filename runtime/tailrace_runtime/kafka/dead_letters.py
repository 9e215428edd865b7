"""Sends unreadable records to the `dead-letters` topic, so that they do not block other records."""

import base64
import logging

from prometheus_client import Counter

from tailrace_runtime.encoding.records import encode
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.records.dead_letters import DeadLetter

log = logging.getLogger("tailrace.kafka")
KEPT_BYTES = 256 << 10
DEAD_LETTERS = Counter("tailrace_dead_letters", "Records that could not be read.", ["topic"])
for _topic in Topic:
    DEAD_LETTERS.labels(_topic)


def send_to_dead_letters(
    writer: Writer, topic: Topic, lane: int, message: WholeRecord, error: Exception
) -> None:
    """Log a record and copy it, keyed by its position, since several services may report the same record."""
    log.warning("Unreadable record in %s[%d] at offset %d: %r", topic, lane, message.first, error)
    DEAD_LETTERS.labels(topic).inc()
    if writer.is_clogged(Topic.DEAD_LETTERS):
        return
    letter = DeadLetter(
        topic=topic,
        lane=lane,
        offset=message.first,
        error=str(error)[:1000],
        size=len(message.value),
        value=base64.b64encode(message.value[:KEPT_BYTES]).decode(),
    )
    writer.send(Topic.DEAD_LETTERS, 0, encode(letter), f"{topic}/{lane}/{message.first}".encode())
