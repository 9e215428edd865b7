"""The reader, the follower and the writer, against a real broker."""

import asyncio
import contextlib
import random
import uuid

import orjson
import pytest
from aiokafka import AIOKafkaProducer

from tailrace_runtime.kafka import clients
from tailrace_runtime.kafka.admin import open_cluster
from tailrace_runtime.kafka.chunks import CHUNK_BYTES
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.outbox import Refused
from tailrace_runtime.kafka.producer import KafkaProducer
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.service.settings import KafkaSettings
from tests.harness.brokers import damage
from tests.harness.distant import DistantBroker
from tests.harness.topics import configure_topic, create_topic, delete_topic, write_record
from tests.harness.waiting import TIMEOUT
from tests.system.faults.stacks import frozen


@pytest.fixture(scope="module")
def own_broker(tmp_path_factory):
    with DistantBroker(tmp_path_factory.mktemp("distant")) as broker:
        yield broker.wait_ready()


@contextlib.asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    yield
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


def connect(address):
    return open_cluster(KafkaSettings(kafka=address, prefix=uuid.uuid4().hex, lanes=1))


@pytest.fixture
async def cluster(own_broker):
    async with connect(own_broker.address) as cluster, running(cluster.watch()):
        yield cluster


@pytest.fixture
async def writer(cluster):
    async with running((writer := Writer(cluster)).run()):
        yield writer


async def read_all(cluster, topic):
    return [message async for batch in Reader(cluster, topic, 0).until() for message in batch]


async def values_in(cluster, topic):
    return [message.value for message in await read_all(cluster, topic)]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


async def follow(follower, last):
    values = []
    async with contextlib.aclosing(follower.fetched()) as fetched:
        while last not in values:
            values += [message.value for message in await anext(fetched)]
    return values


@pytest.mark.parametrize("limit", [None, 524_288, 20_000])
async def test_large_and_small_values_come_back_whole_and_by_pointer(own_broker, cluster, writer, limit):
    if limit:
        config = {"max.message.bytes": str(limit)}
        await configure_topic(own_broker.address, cluster.names[Topic.REQUESTS], config)
    values = [random.Random(size).randbytes(size) for size in (10, 3 * CHUNK_BYTES + 1, CHUNK_BYTES, 0)]
    values += [b"%d" % number * 3000 for number in range(20)]
    offsets = await asyncio.gather(*(writer.write(Topic.REQUESTS, 0, value, b"k#ey") for value in values))

    messages = await read_all(cluster, Topic.REQUESTS)
    assert [(m.key, m.value, m.first) for m in messages] == [
        (b"k#ey", *pair) for pair in zip(values, offsets, strict=True)
    ]
    reader = Reader(cluster, Topic.REQUESTS, 0)
    assert [(await reader.read_at(offset)).value for offset in reversed(offsets)] == values[::-1]
    assert await reader.read_at(9999) is None
    assert writer.backlog == 0


async def test_what_piles_up_shares_a_frame_until_that_is_full(cluster, writer):
    items = [*range(1000), *["x" * 400_000] * 3]
    for item in items:
        writer.add_to_frame(Topic.TOKENS, 0, orjson.dumps([item]))
    await writer.flush()

    frames = [orjson.loads(value) for value in await values_in(cluster, Topic.TOKENS)]
    assert [len(frame["entries"]) for frame in frames] == [1002, 1]
    assert [item for frame in frames for item in frame["entries"]] == items


async def test_frames_shrink_to_what_the_topic_takes(own_broker, cluster, writer):
    await configure_topic(own_broker.address, cluster.names[Topic.CLEAN], {"max.message.bytes": "30000"})
    items = [f"{number:0>100}" for number in range(2000)] + ["x" * 100_000, "last"]
    for item in items:
        writer.add_to_frame(Topic.CLEAN, 0, orjson.dumps([item]))
    await writer.flush()
    frames = [orjson.loads(value) for value in await values_in(cluster, Topic.CLEAN)]
    assert [item for frame in frames for item in frame["events"]] == items


async def test_a_refused_value_fails_alone(cluster, writer):
    # A compacted topic refuses a record without a key, and with it the whole batch.
    keys = [b"a", b"b", None, b"c"]
    writes = [writer.write(Topic.MODELS, 0, b"value", key) for key in keys]
    results = await asyncio.gather(*writes, return_exceptions=True)
    assert [isinstance(result, Refused) for result in results] == [False, False, True, False]
    assert [message.key for message in await read_all(cluster, Topic.MODELS)] == [b"a", b"b", b"c"]


async def test_a_lane_that_does_not_exist_blocks_no_other(cluster, writer):
    writer.send(Topic.CLEAN, 77, b"lost")
    assert await writer.write(Topic.CLEAN, 0, b"kept") == 0
    await writer.flush()


async def test_what_has_not_left_can_be_withdrawn(own_broker, cluster, writer):
    await writer.write(Topic.REQUESTS, 0, b"before")
    with frozen(own_broker):
        left = writer.send_tracked(Topic.REQUESTS, 0, b"left")
        await until(lambda: left.was_sent)
        writer.send(Topic.REQUESTS, 0, b"kept")
        withdrawn = writer.send_tracked(Topic.REQUESTS, 0, b"x" * 100_000)
        flushing = asyncio.create_task(writer.flush())
        await asyncio.sleep(0)
        withdrawn.written.cancel()
        await until(lambda: writer.backlog < 1000)
        assert not flushing.done()
    await flushing
    assert await values_in(cluster, Topic.REQUESTS) == [b"before", b"left", b"kept"]


@pytest.mark.parametrize("codec", ["gzip", "lz4", "snappy", "zstd"])
async def test_it_reads_what_other_producers_write(own_broker, cluster, codec):
    async with AIOKafkaProducer(bootstrap_servers=own_broker.address, compression_type=codec) as producer:
        await producer.send_and_wait(cluster.names[Topic.CLEAN], b"a" * 999, headers=[("chunk", b"nonsense")])
    assert await values_in(cluster, Topic.CLEAN) == [b"a" * 999]


async def test_a_record_that_fails_its_checksum_is_never_returned(own_broker, cluster, writer):
    for value in (b"first", b"second", b"to be damaged", b"last"):
        await writer.write(Topic.CLEAN, 0, value)
    damage(own_broker, cluster.names[Topic.CLEAN], 0, b"damaged")
    expected = [b"first", b"second", b"", b"last"]
    assert await values_in(cluster, Topic.CLEAN) == expected
    assert await follow(Follower(cluster, Topic.CLEAN, 0), b"last") == expected


async def test_an_empty_answer_before_the_end_does_not_end_a_read(cluster, writer, monkeypatch):
    """As from a new leader whose high watermark lags, which no test can bring about at will."""
    await writer.write(Topic.CLEAN, 0, b"there")
    real, empty_answers = Reader._one_answer, iter([[], []] * 2)

    async def lagging(self, consumer):
        return await real(self, consumer) if next(empty_answers, None) is None else []

    monkeypatch.setattr(Reader, "_one_answer", lagging)
    assert (await Reader(cluster, Topic.CLEAN, 0).read_at(0)).value == b"there"
    empty_answers = iter([[], []])
    assert await values_in(cluster, Topic.CLEAN) == [b"there"]


@pytest.mark.parametrize("new_records", [2, 9], ids=["shorter", "grown past the reader"])
async def test_a_follower_starts_afresh_in_a_topic_that_was_created_again(own_broker, cluster, new_records):
    address, name = own_broker.address, cluster.names[Topic.CLEAN]
    for _ in range(5):
        await write_record(address, name, b"old")
    follower, losses = Follower(cluster, Topic.CLEAN, 0), []
    follower.on_loss = lambda: losses.append(follower.offset)
    await follower.seek()
    await delete_topic(address, name)
    await create_topic(address, name, 1)
    values = [b"new %d" % number for number in range(new_records)]
    for value in values:
        await write_record(address, name, value)
    assert (await follow(follower, values[0]))[-new_records:] == values
    assert losses == [0]


@pytest.mark.parametrize("ending", ["commit_transaction", "abort_transaction"])
async def test_the_marker_of_a_transaction_is_no_backlog(own_broker, cluster, ending):
    follower, values = Follower(cluster, Topic.SUBMISSIONS, 0, committed_only=True), []

    async def read():
        async for records in follower.fetched():
            values.extend(record.value for record in records)

    async with AIOKafkaProducer(bootstrap_servers=own_broker.address, transactional_id=ending) as producer:
        await producer.begin_transaction()
        await producer.send_and_wait(cluster.names[Topic.SUBMISSIONS], b"work")
        await getattr(producer, ending)()
    async with running(read()), asyncio.timeout(TIMEOUT):
        await until(lambda: follower.offset == 2)
        assert follower.lag == 0
    assert values == ([b"work"] if ending == "commit_transaction" else [])


async def test_a_broker_that_hangs_is_given_up_and_tried_again(own_broker, cluster):
    writer = Writer(cluster, KafkaProducer(cluster.clients, timeout_s=0.5))
    async with running(writer.run()):
        await writer.write(Topic.TOKENS, 0, b"before")
        with frozen(own_broker):
            writing = asyncio.create_task(writer.write(Topic.TOKENS, 0, b"during"))
            await until(lambda: "no answer" not in (writer.why_stuck([Topic.TOKENS], 0) or "no answer"))
            assert cluster.names[Topic.TOKENS] in writer.why_stuck([Topic.TOKENS], 0)
        await writing
    assert set(await values_in(cluster, Topic.TOKENS)) == {b"before", b"during"}


async def test_a_connection_is_retired_before_the_network_drops_it(own_broker, monkeypatch):
    monkeypatch.setattr(clients, "MAX_IDLE_S", 0.3)
    async with connect(own_broker.far) as cluster, running((writer := Writer(cluster)).run()):
        await writer.write(Topic.CLEAN, 0, b"before")
        await read_all(cluster, Topic.CLEAN)
        own_broker.idle_limit_s = 2
        await asyncio.sleep(2.5)  # The idleness itself.
        await writer.write(Topic.CLEAN, 0, b"after")
        assert await values_in(cluster, Topic.CLEAN) == [b"before", b"after"]
        assert own_broker.bytes_dropped == 0
    own_broker.reset()
