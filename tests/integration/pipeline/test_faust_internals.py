"""Each use of a private attribute, against the installed Faust and a real broker.

ruff keeps such uses out of every other module.
"""

import asyncio
import time

import pytest
from aiokafka.consumer.fetcher import OffsetResetStrategy

from tailrace_pipeline.faust import internals as faust_internals
from tailrace_pipeline.faust.app import _create_app
from tailrace_runtime.kafka.topics import group_id
from tests.harness.topics import group_commits


@pytest.fixture
async def app(cluster, lane):
    app = _create_app(cluster, "an-instance")
    assert faust_internals.hidden_failure(app) is None

    @app.agent(app.topic(lane.topic, acks=False))
    async def discard(stream):
        async for _ in stream:
            pass

    await app.start()
    yield app
    await app.stop()


async def next_fetch(app, lane):
    before = faust_internals.last_fetch_ms(app, lane)
    while faust_internals.last_fetch_ms(app, lane) == before:
        await asyncio.sleep(0.01)


async def test_a_commit_carries_its_note(app, cluster, lane):
    await faust_internals.commit(app, lane, 7, "snapshot:3")
    assert await group_commits(cluster.settings.kafka, group_id(cluster.settings)) == {
        lane: (7, "snapshot:3")
    }


async def test_a_static_member_leaves_its_group(app, cluster, lane):
    await next_fetch(app, lane)
    faust_internals.leave_group_at_stop(app)
    await app.stop()
    async with cluster.admin() as admin:
        (answer,) = await admin.describe_consumer_groups([group_id(cluster.settings)])
    assert answer.to_object()["groups"][0]["members"] == []


async def test_fetches_are_seen_and_ask_for_the_short_wait(app, lane, caplog):
    faust_internals.shorten_long_poll(app)
    with caplog.at_level("DEBUG", "aiokafka.conn"):
        for _ in range(2):
            await next_fetch(app, lane)
    assert "max_wait_time=100," in caplog.text


async def test_faust_survives_its_check_of_a_lane_without_an_offset(app, lane):
    await next_fetch(app, lane)

    async def check_while_resetting():
        # On aiokafka's own thread, which therefore cannot find a new offset in between.
        faust_internals._consumer(app)._fetcher.request_offset_reset([lane], OffsetResetStrategy.EARLIEST)
        app.consumer.verify_event_path(time.monotonic(), lane)

    await app.consumer._thread.call_thread(check_while_resetting)
    await next_fetch(app, lane)
    assert app.crash_reason is None


async def test_failures_that_faust_does_not_notice_are_found(app):
    consumer = faust_internals._consumer(app)
    assert faust_internals.hidden_failure(app) is None
    # Where aiokafka leaves an error of the group for its next `getmany`.
    assert consumer._coordinator._pending_exception is None
    consumer._coordinator._pending_exception = error = OSError()
    assert faust_internals.hidden_failure(app) is error
    consumer._coordinator._pending_exception = None

    fetching = consumer._fetcher.error_future
    fetching.get_loop().call_soon_threadsafe(fetching.cancel)
    while not fetching.done():
        await asyncio.sleep(0.01)
    assert "has ended" in str(faust_internals.hidden_failure(app))
    assert app.crash_reason is None
