"""The reader and the writer, against a real broker."""

import asyncio
import random
import signal
import uuid

import orjson
import pytest
from aiokafka import AIOKafkaProducer

from tailrace_runtime.kafka import connection
from tailrace_runtime.kafka.admin import open_cluster
from tailrace_runtime.kafka.chunks import CHUNK_BYTES, Assembler, Message, split
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.settings import KafkaSettings
from tests.harness import Broker


@pytest.fixture
async def cluster(broker):
    return await open_cluster(KafkaSettings(kafka=broker.address, prefix=uuid.uuid4().hex, lanes=1), None)


@pytest.fixture
async def writer(cluster):
    running = asyncio.create_task((writer := Writer(cluster)).run())
    yield writer
    running.cancel()
    await asyncio.wait([running])


async def read_all(cluster, topic):
    with Reader(cluster, topic, 0) as reader:
        return [message async for batch in reader.until() for message in batch]


async def test_large_and_small_values_come_back_whole_and_by_pointer(cluster, writer):
    values = [random.Random(size).randbytes(size) for size in (10, 3 * CHUNK_BYTES + 1, CHUNK_BYTES, 0)]
    offsets = await asyncio.gather(*(writer.write(Topic.REQUESTS, 0, value, b"k#ey") for value in values))

    messages = await read_all(cluster, Topic.REQUESTS)
    assert [(m.key, m.value, m.first) for m in messages] == [
        (b"k#ey", *pair) for pair in zip(values, offsets, strict=True)
    ]
    with Reader(cluster, Topic.REQUESTS, 0) as reader:
        assert [(await reader.read_at(offset)).value for offset in reversed(offsets)] == values[::-1]
        assert await reader.read_at(99) is None


async def test_what_piles_up_shares_a_frame_until_that_is_full(cluster, writer):
    items = [*range(1000), *["x" * 400_000] * 3]
    for item in items:
        writer.add_to_frame(Topic.TOKENS, 0, orjson.dumps([item]))
    await writer.flush()

    frames = [orjson.loads(message.value) for message in await read_all(cluster, Topic.TOKENS)]
    assert [len(frame["entries"]) for frame in frames] == [1002, 1]
    assert [item for frame in frames for item in frame["entries"]] == items


async def test_a_lane_that_does_not_exist_blocks_no_other(cluster, writer):
    writer.send(Topic.CLEAN, 77, b"lost")
    assert await writer.write(Topic.CLEAN, 0, b"kept") == 0


async def test_it_reads_what_other_producers_write(broker, cluster):
    async with AIOKafkaProducer(bootstrap_servers=broker.address, compression_type="gzip") as producer:
        await producer.send_and_wait(cluster.names[Topic.CLEAN], b"a" * 999, headers=[("chunk", b"nonsense")])
    assert [message.value for message in await read_all(cluster, Topic.CLEAN)] == [b"a" * 999]


def test_parts_are_joined_in_any_order_with_repeats_and_neighbours():
    rng = random.Random(1)
    values = {b"a": rng.randbytes(2 * CHUNK_BYTES + 5), b"b": rng.randbytes(CHUNK_BYTES + 5)}
    parts = [part for key, value in values.items() for part in split(key, value)]
    parts.append(parts[0])
    for _ in range(20):
        rng.shuffle(parts)
        assembler = Assembler()
        whole = [
            assembler.add(Message(key, part, at, at, 0), headers)
            for at, (key, part, headers) in enumerate(parts)
        ]
        assert {message.key: message.value for message in whole if message} == values


async def test_a_broker_that_hangs_is_given_up_and_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "REQUEST_TIMEOUT_S", 0.5)
    with Broker(tmp_path) as broker:
        cluster = await open_cluster(KafkaSettings(kafka=broker.wait_ready().address, lanes=1), "engine")
        running = asyncio.create_task((writer := Writer(cluster)).run())
        await writer.write(Topic.TOKENS, 0, b"before")
        cluster.failed_at.clear()
        broker.signal(signal.SIGSTOP)
        writing = asyncio.create_task(writer.write(Topic.TOKENS, 0, b"during"))
        while not cluster.failed_at:
            await asyncio.sleep(0.05)
        assert not writing.done()
        broker.signal(signal.SIGCONT)
        await writing
        assert {message.value for message in await read_all(cluster, Topic.TOKENS)} == {b"before", b"during"}
        running.cancel()
