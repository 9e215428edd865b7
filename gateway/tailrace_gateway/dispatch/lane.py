"""All the work of one lane of the `queue` topic, for as long as this dispatcher owns it."""

import asyncio
import logging
from collections.abc import Callable
from zlib import crc32

from tailrace_gateway.dispatch.batch import run_batch
from tailrace_gateway.dispatch.context import DispatchContext
from tailrace_gateway.dispatch.journal import Journal
from tailrace_gateway.dispatch.responses import BackgroundResponses
from tailrace_gateway.dispatch.retries import first_of
from tailrace_gateway.dispatch.submissions import Submissions, topics_for
from tailrace_runtime.kafka.group import SESSION_TIMEOUT_MS
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.records.queue import QueueEntry

log = logging.getLogger("tailrace.dispatcher")
POLL_INTERVAL_S = 0.5


class QueueLane:
    def __init__(
        self, context: DispatchContext, number: int, submitters: Callable[[], list[str | None]]
    ) -> None:
        """`submitters` returns the keys whose topics are to be read. None stands for the common topics."""
        self._context, self._number, self._submitters = context, number, submitters
        self._cluster = context.cluster
        # The running readers of submissions, by key name and partition.
        self.submissions: dict[tuple[str | None, int], tuple[Submissions, asyncio.Task[None]]] = {}

    async def run(self) -> None:
        while True:
            journal = Journal(self._cluster, self._context.transport.writer, self._number)
            await journal.open()
            await first_of(journal.follow(), self._work(journal))
            # If the group has reassigned the lane, this task is cancelled during this wait.
            await asyncio.sleep(SESSION_TIMEOUT_MS / 1000)
            log.warning("Taking lane %d of the queue back", self._number)

    async def _work(self, journal: Journal) -> None:
        self._drop_orphans(journal)
        responses: dict[str | None, BackgroundResponses] = {}
        async with asyncio.TaskGroup() as tasks:

            def on_entry(entry_id: str, before: QueueEntry | None) -> None:
                entry = journal.entries.get(entry_id)
                # A batch polls for its own cancellation, and a repeated entry changes nothing.
                if (entry and before) or not (entry := entry or before):
                    return
                if entry.kind == "response":
                    if entry.key_name not in responses:
                        responses[entry.key_name] = BackgroundResponses(
                            self._context, journal, entry.key_name
                        )
                        tasks.create_task(responses[entry.key_name].run())
                    responses[entry.key_name].news.put_nowait(entry)
                elif not before:
                    tasks.create_task(run_batch(self._context, journal, entry))

            for entry_id in journal.entries:
                on_entry(entry_id, None)
            journal.on_entry = on_entry
            try:
                await self._read_submissions(journal, tasks)
            finally:
                journal.on_entry = lambda entry_id, before: None
                self.submissions.clear()

    async def _read_submissions(self, journal: Journal, tasks: asyncio.TaskGroup) -> None:
        while True:
            wanted = {
                (name, partition) for name in self._submitters() for partition in self._partitions(name)
            }
            for key_name, partition in wanted - self.submissions.keys():
                source = Submissions(self._context, journal, key_name, partition)
                self.submissions[key_name, partition] = source, tasks.create_task(source.run())
            for removed in self.submissions.keys() - wanted:
                _, task = self.submissions.pop(removed)
                task.cancel()
            await asyncio.sleep(POLL_INTERVAL_S)

    def _partitions(self, key_name: str | None) -> list[int]:
        """Return the partitions of a key's submissions topic that belong to this lane."""
        topic, _ = topics_for(key_name)
        first, lanes = crc32(topic.encode()), self._cluster.partitions(Topic.QUEUE)
        return [
            one for one in range(self._cluster.partitions(topic)) if (first + one) % lanes == self._number
        ]

    def _drop_orphans(self, journal: Journal) -> None:
        """Drop the claims and progress of finished entries, which a dispatcher that died left behind."""

        def is_orphan(name: str) -> bool:
            source = name.partition("/")[0]
            return source not in journal.entries and not source.startswith(Topic.SUBMISSIONS)

        journal.drop_claims(list(filter(is_orphan, journal.claims)))
        for source in list(filter(is_orphan, journal.progress)):
            journal.drop_claims_and_progress(source)
