"""Reports at once when this engine is killed, so that its streams need not wait for a timeout.

A forked watcher reports the crash when a pipe from the engine closes, which a slow or frozen engine never
causes. If the watcher dies too, as in a container, the next engine to start on that host reports it.
"""

import asyncio
import logging
import os
import signal

from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.chunks import Outgoing
from tailrace_runtime.kafka.clients import TRANSIENT, Clients
from tailrace_runtime.kafka.producer import KafkaProducer
from tailrace_runtime.kafka.topics import Topic, topic_name
from tailrace_runtime.membership.locks import ProcessLock
from tailrace_runtime.service.logs import configure_logs
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.heartbeats import Heartbeat

log = logging.getLogger("tailrace.engine")


class CrashReporter:
    """Starts the watcher. Create this before any thread or event loop, since it forks."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        watched, self._pipe = os.pipe()
        if not os.fork():
            os.close(self._pipe)
            _watch(watched, settings)
        os.close(watched)
        # Take the lock after the fork, or the watcher would hold it too.
        self._lock = ProcessLock(settings, "engine")

    async def publish_predecessors(self) -> None:
        if self._lock.inherited:
            await _publish(self._lock.inherited, self._settings)

    def prepare(self, engine_id: str) -> None:
        self._lock.note(engine_id)
        self._write_to_watcher(engine_id)

    def withdraw(self) -> None:
        """Cancel the crash report, because the engine has announced its own exit or never joined."""
        self._lock.release()
        self._write_to_watcher("")

    def _write_to_watcher(self, line: str) -> None:
        try:
            os.write(self._pipe, f"{line}\n".encode())
        except BrokenPipeError:
            log.warning("The watcher is gone, so a kill of this engine would be noticed late")


def _watch(pipe: int, settings: EngineSettings) -> None:
    """Run the watcher, and never return. A new session shields it from signals to the engine's group."""
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with open(pipe) as lines:
            engine_id = ["", *lines][-1].strip()
        if engine_id:
            configure_logs("engine", settings)
            asyncio.run(_publish(engine_id, settings))
    finally:
        os._exit(0)


async def _publish(engine_id: str, settings: EngineSettings) -> None:
    """Publish a `crashed` heartbeat. Give up after the heartbeat timeout, when the others know anyway."""
    beat = Heartbeat(id=engine_id, role="engine", t=now_ms(), state="crashed")
    clients = Clients(settings)
    try:
        async with asyncio.timeout(settings.heartbeat_timeout):
            topic = topic_name(settings, Topic.HEARTBEATS)
            await KafkaProducer(clients).send(topic, 0, [Outgoing(None, encode(beat))])
        log.warning("The engine %s was killed; the others have been told", engine_id)
    except (*TRANSIENT, UserError) as error:
        log.debug("Could not tell of the death of %s: %r", engine_id, error)
    finally:
        await clients.close()
