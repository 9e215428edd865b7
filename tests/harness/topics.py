"""Reads and writes topics with plain aiokafka, so that tests do not trust the code they test."""

import asyncio
import json

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from tests.harness.waiting import TIMEOUT


async def read_records(address, topic, **client_options):
    """Every `ConsumerRecord` that the topic holds now, in order within each partition."""
    records = []
    consumer = AIOKafkaConsumer(
        topic, bootstrap_servers=address, auto_offset_reset="earliest", fetch_max_wait_ms=20, **client_options
    )
    async with asyncio.timeout(TIMEOUT), consumer:
        partitions = [TopicPartition(topic, number) for number in consumer.partitions_for_topic(topic) or ()]
        for partition, end in (await consumer.end_offsets(partitions)).items():
            while await consumer.position(partition) < end:
                batches = await consumer.getmany(timeout_ms=100)
                records += [record for batch in batches.values() for record in batch]
    return records


async def find_value(address, topic, matches, timeout=TIMEOUT, **client_options):
    """The first JSON value that `matches`, waiting for it if need be."""
    consumer = AIOKafkaConsumer(
        topic, bootstrap_servers=address, auto_offset_reset="earliest", fetch_max_wait_ms=50, **client_options
    )
    async with asyncio.timeout(timeout), consumer:
        async for record in consumer:
            if record.value and matches(value := json.loads(record.value)):
                return value


async def write_record(address, topic, value, key=None, partition=None, **client_options):
    async with AIOKafkaProducer(bootstrap_servers=address, acks="all", **client_options) as producer:
        return await producer.send_and_wait(topic, value, key=key, partition=partition)
