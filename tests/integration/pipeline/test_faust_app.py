"""What `faust/app.py` adds to Faust's consumer, on a real broker."""

import asyncio

from aiokafka import AIOKafkaProducer

from tailrace_pipeline.faust import internals as faust_internals
from tailrace_pipeline.faust.app import BUFFERED_FRAMES, GROUP_REQUEST_TIMEOUT_S, FaustLane, _create_app
from tailrace_runtime.kafka.admin import open_cluster
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.service.settings import KafkaSettings
from tests.harness import Broker
from tests.harness.topics import write_record

BACKLOG = 10 * BUFFERED_FRAMES


async def test_one_seek_in_the_middle_of_a_backlog_is_enough(broker, cluster, lane):
    offsets = []
    async with AIOKafkaProducer(bootstrap_servers=broker.address) as producer:
        await asyncio.gather(*[await producer.send(lane.topic, b"{}") for _ in range(BACKLOG)])
    app, done = _create_app(cluster), asyncio.Event()

    @app.agent(app.topic(lane.topic, acks=False))
    async def seek_back_once(stream):
        async for event in stream.events():
            offsets.append(event.message.offset)
            if len(offsets) == 10:
                faust_internals.shorten_long_poll(app)
                await FaustLane(app, cluster.names["tokens"], 0).seek(3)
            if offsets[-1] == BACKLOG - 1:
                done.set()

    await app.start()
    try:
        await asyncio.wait_for(done.wait(), 60)
    finally:
        await app.stop()
    assert offsets.count(3) == 2
    assert offsets[offsets.index(3, 10) :] == list(range(3, BACKLOG))


async def test_reading_goes_on_after_a_long_outage_that_began_as_lanes_were_assigned(tmp_path):
    killed, received = asyncio.Event(), asyncio.Event()
    with Broker(tmp_path) as broker:
        async with open_cluster(KafkaSettings(kafka=broker.wait_ready().address, lanes=1)) as cluster:
            app, topic = _create_app(cluster), cluster.names[Topic.TOKENS]
        await write_record(broker.address, topic, b"{}")

        @app.agent(app.topic(topic, acks=False))
        async def receive(stream):
            async for _ in stream:
                received.set()

        @app.on_partitions_assigned.connect
        async def kill_once(*_, **__):
            if not killed.is_set():
                broker.kill()
                killed.set()

        starting = asyncio.create_task(app.start())
        try:
            await killed.wait()
            await asyncio.sleep(GROUP_REQUEST_TIMEOUT_S)  # The outage itself.
            assert not received.is_set()
            broker.restart()
            await asyncio.wait_for(asyncio.gather(starting, received.wait()), 90)
        finally:
            await app.stop()
