"""All uses of private attributes of Faust and aiokafka, for what has no public API.

`tests/integration/pipeline` tests each use on a real broker. ruff forbids such uses in other modules.
"""

import asyncio
from typing import Any

from aiokafka import TopicPartition
from aiokafka.structs import OffsetAndMetadata

LONG_POLL_MS = 100


def _consumer(app: Any) -> Any:
    """Return the aiokafka consumer that Faust hides, or None until the app has started."""
    return app.consumer._thread._consumer


async def commit(app: Any, partition: Any, offset: int, note: str) -> None:
    """Commit an offset with a note that points to a snapshot. Faust commits only acked offsets, and no note.

    This bypasses Faust's queue of calls to its thread, where seeks would wait behind a retried commit.
    """
    call = _consumer(app).commit({TopicPartition(*partition): OffsetAndMetadata(offset, note)})
    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, app.consumer._thread.thread_loop))


def shorten_long_poll(app: Any) -> None:
    """Shorten Faust's fixed 1.5 s poll, which delays each seek and any lane left unread for 0.1 s."""
    _consumer(app)._fetcher._fetch_max_wait_ms = LONG_POLL_MS


def rewind(faust_consumer: Any, partition: Any, offset: int) -> None:
    """Reset the offset below which Faust drops records. A record in flight during a seek can raise it."""
    faust_consumer._read_offset[partition] = offset


def leave_group_at_stop(app: Any) -> None:
    """Make a static member leave on stop. Otherwise its lanes wait out its session after SIGTERM."""
    if (consumer := _consumer(app)) and consumer._coordinator:
        consumer._coordinator._group_instance_id = None


def last_fetch_ms(app: Any, partition: Any) -> int | None:
    """Return when a fetch was last answered. Faust reports no failed fetch, so there is no other sign."""
    answered_ms: int | None = _consumer(app).last_poll_timestamp(TopicPartition(*partition))
    return answered_ms


def hidden_failure(app: Any) -> BaseException | None:
    """Return any consumer error that aiokafka would raise from `getmany`, which Faust bypasses."""
    consumer = _consumer(app)
    if consumer is None or consumer._coordinator is None:
        return None
    error: BaseException | None = consumer._coordinator._pending_exception
    for task in (consumer._coordinator._coordination_task, consumer._fetcher.error_future):
        if error is None and task.done():
            error = RuntimeError("A task of aiokafka's consumer has ended.")
            error.__cause__ = None if task.cancelled() else task.exception()
    return error
