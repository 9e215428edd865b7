"""What `faust_app.py` adds to Faust's consumer, on a real broker."""

import asyncio

from aiokafka import AIOKafkaProducer

from tailrace_pipeline.faust import internals as faust_internals
from tailrace_pipeline.faust.app import BUFFERED_FRAMES, FaustLane, _create_app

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
