"""Every use of a private attribute of Faust or aiokafka, each where neither has a public way.

`tests/integration/pipeline` tries each on a real broker. ruff keeps them out of other modules.
"""

import asyncio
from typing import Any

from aiokafka import TopicPartition
from aiokafka.structs import OffsetAndMetadata

LONG_POLL_MS = 100


def _consumer(app: Any) -> Any:
    """Faust does not show the aiokafka consumer that it runs. It is None until the app has started."""
    return app.consumer._thread._consumer


async def commit(app: Any, partition: Any, offset: int, note: str) -> None:
    """Faust commits only what was acked, and never with a note. Ours points to a snapshot.

    Faust's own queue of calls to its thread would make seeks wait behind a commit that is being retried.
    """
    call = _consumer(app).commit({TopicPartition(*partition): OffsetAndMetadata(offset, note)})
    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, app.consumer._thread.thread_loop))


def shorten_long_poll(app: Any) -> None:
    """Faust hard-codes 1.5 s. A seek waits that out, as does a lane whose records lay unread for 0.1 s."""
    _consumer(app)._fetcher._fetch_max_wait_ms = LONG_POLL_MS


def rewind(faust_consumer: Any, partition: Any, offset: int) -> None:
    """Faust drops all before the last record that it handed over, even if that was under way at a seek."""
    faust_consumer._read_offset[partition] = offset


def leave_group_at_stop(app: Any) -> None:
    """aiokafka never lets a static member leave, so its lanes would wait out its session after SIGTERM."""
    if (consumer := _consumer(app)) and consumer._coordinator:
        consumer._coordinator._group_instance_id = None


def last_fetch_ms(app: Any, partition: Any) -> int | None:
    """Faust passes on no failed fetch, so the time of the last answer is the only sign of one."""
    answered_ms: int | None = _consumer(app).last_poll_timestamp(TopicPartition(*partition))
    return answered_ms


def hidden_failure(app: Any) -> BaseException | None:
    """aiokafka reports these from its public `getmany`, which Faust goes round."""
    consumer = _consumer(app)
    if consumer is None or consumer._coordinator is None:
        return None
    error: BaseException | None = consumer._coordinator._pending_exception
    for task in (consumer._coordinator._coordination_task, consumer._fetcher.error_future):
        if error is None and task.done():
            error = RuntimeError("A task of aiokafka's consumer has ended.")
            error.__cause__ = None if task.cancelled() else task.exception()
    return error
