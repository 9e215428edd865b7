"""What Kafka's clients leave in the log."""

import asyncio
import ssl

import pytest

from tailrace_runtime.kafka.clients import Clients
from tailrace_runtime.service.settings import KafkaSettings


@pytest.mark.parametrize(
    ("error", "logged"), [(ConnectionResetError, False), (ssl.SSLError, False), (KeyError, True)]
)
async def test_a_broken_connection_leaves_no_traceback_but_a_bug_does(error, logged, caplog):
    Clients(KafkaSettings())
    unread = asyncio.Future()
    unread.set_exception(error())
    del unread
    assert ("never retrieved" in caplog.text) == logged
