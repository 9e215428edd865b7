"""One suite for real Kafka and for the log in memory, which keeps the simulation true to the real thing.

Each test drives Tailrace's own readers, writers and groups. In memory, it runs in a forked process.
"""

import asyncio
import multiprocessing
import uuid

import pytest
from aiokafka.errors import OffsetOutOfRangeError

from tailrace_pipeline import main as worker
from tailrace_pipeline.faust.app import as_record
from tailrace_pipeline.worker.checkpoints import Checkpoints, Commit
from tailrace_runtime.clock import now_ms
from tailrace_runtime.kafka.admin import open_cluster
from tailrace_runtime.kafka.bookmarks import LossCheck
from tailrace_runtime.kafka.chunks import Outgoing
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.outbox import TooLarge
from tailrace_runtime.kafka.producer import KafkaProducer
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.trimming import trim
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.service.settings import KafkaSettings
from tests.simulation.machines import simulate
from tests.simulation.scheduler import Process

TOPICS = (Topic.TOKENS, Topic.HEARTBEATS)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def records_keep_their_order_keys_and_headers(cluster, writer):
    for number in range(50):
        writer.send(Topic.TOKENS, 1, b"%d" % number, b"key")
    await writer.write_whole(Topic.TOKENS, 1, b"last", None, [("name", b"value")])
    reader = Reader(cluster, Topic.TOKENS, 1)
    records = await reader.fetch_records()
    assert [(one.offset, one.key, one.value) for one in records[:50]] == [
        (n, b"key", b"%d" % n) for n in range(50)
    ]
    assert (records[50].key, list(records[50].headers)) == (b"", [("name", b"value")])
    assert (await reader.start_offset(), await reader.end_offset(), reader.lag) == (0, 51, 0)
    assert await Reader(cluster, Topic.TOKENS, 0).end_offset() == 0


async def a_large_value_is_cut_or_refused(cluster, writer):
    large = bytes(range(256)) * 8000
    offset = await writer.write(Topic.TOKENS, 0, large, b"key")
    reader = Reader(cluster, Topic.TOKENS, 0)
    assert (await reader.read_at(offset)).value == large and await reader.end_offset() == 3
    with pytest.raises(TooLarge):
        await writer.write_whole(Topic.TOKENS, 0, large, None, ())


async def offsets_are_found_by_time_and_none_lies_beyond_the_end(cluster, writer):
    await writer.write(Topic.TOKENS, 0, b"early")
    await asyncio.sleep(0.05)
    between = now_ms()
    await writer.write(Topic.TOKENS, 0, b"late")
    reader, check = Reader(cluster, Topic.TOKENS, 0), LossCheck(cluster, Topic.TOKENS, 0)
    assert [await reader.offset_at(t) for t in (0, between, between + 60_000)] == [0, 1, 2]
    assert await reader.record_at(2) is None and await reader.record_at(9) is None
    mark = await check.bookmark_before()
    assert await check.holds(mark) and not await check.holds(mark.model_copy(update={"offset": 9}))


async def only_heartbeats_get_the_brokers_time(cluster, writer):
    producer = KafkaProducer(cluster.clients)
    await producer.send(cluster.names[Topic.TOKENS], 0, [Outgoing(None, b"a")])
    assert producer.broker_time_ms is None
    await producer.send(cluster.names[Topic.HEARTBEATS], 0, [Outgoing(None, b"a")])
    assert abs(producer.broker_time_ms - now_ms()) < 60_000


async def a_follower_waits_for_records_and_notices_an_offset_that_is_gone(cluster, writer):
    await writer.write(Topic.TOKENS, 0, b"before")
    follower, losses = Follower(cluster, Topic.TOKENS, 0), []
    await follower.seek()
    fetched = follower.fetched()
    waiting = asyncio.ensure_future(anext(fetched))
    await writer.write(Topic.TOKENS, 0, b"after")
    assert [record.value for record in await waiting] == [b"after"]
    await fetched.aclose()
    follower = Follower(cluster, Topic.TOKENS, 0)
    follower.offset, follower.on_loss = 9, lambda: losses.append(follower.offset)
    waiting = asyncio.ensure_future(anext(follower.fetched()))
    await until(lambda: losses)
    waiting.cancel()
    assert losses[0] <= 2


async def trimmed_records_are_passed_over(cluster, writer):
    for number in range(4):
        await writer.write(Topic.TOKENS, 0, b"%d" % number)
    reader, check = Reader(cluster, Topic.TOKENS, 0), LossCheck(cluster, Topic.TOKENS, 0)
    mark = await check.bookmark_before(1)
    for offset in (2, 0):
        await trim(cluster, Topic.TOKENS, 0, offset)
    assert (await reader.start_offset(), await reader.offset_at(0), await reader.ends_of_topic()) == (
        2,
        2,
        [4, 0],
    )
    assert [record.value for record in await reader.fetch_records()] == [b"2", b"3"]
    assert await check.holds(mark)
    with pytest.raises(OffsetOutOfRangeError):
        await trim(cluster, Topic.TOKENS, 0, 5)


async def faust_delivers_seeks_commits_and_resumes_at_the_commit(cluster, writer):
    async def start():
        app, offsets, assigned = worker.FaustApp(cluster, None), [], asyncio.Event()

        @app.agent(
            app.topic(cluster.names[Topic.TOKENS], acks=False, key_serializer="raw", value_serializer="raw")
        )
        async def note(stream):
            async for event in stream.events():
                offsets.append(as_record(event.message).offset)

        async def on_assigned(lanes):
            assert lanes == {0, 1}
            assigned.set()

        running = asyncio.create_task(app.run(lambda: asyncio.sleep(0), on_assigned))
        await assigned.wait()
        return app, offsets, running

    for _ in range(3):
        await writer.write(Topic.TOKENS, 0, b"{}")
    checkpoints = Checkpoints(cluster, None, 0, None, None)
    app, offsets, running = await start()
    await until(lambda: len(offsets) == 3)
    lane = app.lane(0)
    assert (offsets, lane.end, await checkpoints.last_commit()) == ([0, 1, 2], 3, None)
    await lane.seek(1)
    await until(lambda: len(offsets) == 5)
    assert offsets[3:] == [1, 2] and await lane.commit(2, "snapshot:7")
    assert await checkpoints.last_commit() == Commit(2, "snapshot:7")
    running.cancel()
    await app.stop()

    app, offsets, running = await start()
    await until(lambda: offsets)
    assert offsets == [2]
    running.cancel()
    await app.stop()


CONTRACT = [
    records_keep_their_order_keys_and_headers,
    a_large_value_is_cut_or_refused,
    offsets_are_found_by_time_and_none_lies_beyond_the_end,
    only_heartbeats_get_the_brokers_time,
    a_follower_waits_for_records_and_notices_an_offset_that_is_gone,
    trimmed_records_are_passed_over,
    faust_delivers_seeks_commits_and_resumes_at_the_commit,
]


async def check(clause, address):
    async with open_cluster(
        KafkaSettings(kafka=address, prefix=uuid.uuid4().hex, lanes=2), TOPICS
    ) as cluster:
        writer = Writer(cluster)
        writing = asyncio.create_task(writer.run())
        await asyncio.wait_for(clause(cluster, writer), 60)
        writing.cancel()


def check_in_memory(clause):
    scheduler = simulate(0).scheduler
    process = Process(scheduler, "test")
    checking = process.create_task(check(clause, "memory:1"))
    process.thaw()
    scheduler.run(scheduler.now + 100, checking.done)
    checking.result()


@pytest.mark.parametrize("clause", CONTRACT)
async def test_on_kafka(clause, broker):
    await check(clause, broker.address)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("clause", CONTRACT)
def test_in_memory(clause):
    child = multiprocessing.get_context("fork").Process(target=check_in_memory, args=[clause])
    child.start()
    child.join()
    assert child.exitcode == 0
