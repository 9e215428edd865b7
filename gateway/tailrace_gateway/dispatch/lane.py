"""All the work of one lane of the queue, for as long as it is this dispatcher's."""

import asyncio
from collections.abc import Callable, Iterator

from tailrace_gateway.dispatch.batch import run_batch
from tailrace_gateway.dispatch.context import DispatchContext
from tailrace_gateway.dispatch.lease import Lease
from tailrace_gateway.dispatch.responses import BackgroundResponses
from tailrace_gateway.dispatch.submissions import Submissions, topics_for
from tailrace_gateway.retries import first_of
from tailrace_gateway.storage.work import GENERAL_LANES, submissions_lane

POLL_INTERVAL_S = 0.5
# A lane whose lease was lost is taken again only after this, when the heartbeats show whose it should be.
RETAKE_AFTER_S = 1


class QueueLane:
    def __init__(
        self, context: DispatchContext, number: int, submitters: Callable[[], list[str | None]]
    ) -> None:
        """`submitters` returns the keys whose topics are to be read. None stands for the common topics."""
        self._context, self._number, self._submitters = context, number, submitters
        self.lease = Lease(context.database, number)
        # The running readers of submissions, by key name and partition.
        self.submissions: dict[tuple[str | None, int], tuple[Submissions, asyncio.Task[None]]] = {}

    async def run(self) -> None:
        """Take the lane, and work until the lease is lost."""
        try:
            await self.lease.take()
            await first_of(self._work(self.lease), self.lease.lost.wait())
        finally:
            self.lease.release()
            self.submissions.clear()
        await asyncio.sleep(RETAKE_AFTER_S)

    async def _work(self, lease: Lease) -> None:
        responses: dict[str | None, BackgroundResponses] = {}
        async with asyncio.TaskGroup() as tasks:
            if self._number in GENERAL_LANES:
                tasks.create_task(self._read_submissions(lease, tasks))
            async for entry in lease.changed_entries():
                is_new = entry.id not in lease.entries
                lease.entries[entry.id] = entry
                if entry.kind == "batch":
                    # A running batch polls its entry for a cancellation.
                    if is_new:
                        tasks.create_task(run_batch(self._context, lease, entry))
                    continue
                if entry.key_name not in responses:
                    responses[entry.key_name] = BackgroundResponses(self._context, lease, entry.key_name)
                    tasks.create_task(responses[entry.key_name].run())
                if entry.cancelled:
                    del lease.entries[entry.id]
                    tasks.create_task(lease.close_entry(entry.id))
                responses[entry.key_name].news.put_nowait(entry)

    async def _read_submissions(self, lease: Lease, tasks: asyncio.TaskGroup) -> None:
        while True:
            wanted = set(self._own_partitions())
            for key_name, partition in wanted - self.submissions.keys():
                source = Submissions(self._context, lease, key_name, partition)
                self.submissions[key_name, partition] = source, tasks.create_task(source.run())
            for removed in self.submissions.keys() - wanted:
                _, task = self.submissions.pop(removed)
                task.cancel()
            await asyncio.sleep(POLL_INTERVAL_S)

    def _own_partitions(self) -> Iterator[tuple[str | None, int]]:
        """Yield the partitions of the keys' submissions topics that belong to this lane."""
        for key_name in self._submitters():
            topic, _ = topics_for(key_name)
            for partition in range(self._context.cluster.partitions(topic)):
                if submissions_lane(topic, partition) == self._number:
                    yield key_name, partition
