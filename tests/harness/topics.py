"""Reads and writes topics with plain aiokafka, so that tests do not trust the code they test."""

import asyncio
import contextlib
import json

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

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


@contextlib.asynccontextmanager
async def admin_client(address):
    admin = AIOKafkaAdminClient(bootstrap_servers=address)
    try:
        await admin.start()
        yield admin
    finally:
        await admin.close()


async def delete_topic(address, topic):
    async with asyncio.timeout(TIMEOUT), admin_client(address) as admin:
        await admin.delete_topics([topic])
        while topic in await admin.list_topics():
            await asyncio.sleep(0.05)


async def create_topic(address, topic, partitions, config=None):
    async with asyncio.timeout(TIMEOUT), admin_client(address) as admin:
        answer = await admin.create_topics([NewTopic(topic, partitions, 1, topic_configs=config)])
        assert answer.topic_errors[0][1] == 0, answer
        while topic not in await admin.list_topics():
            await asyncio.sleep(0.05)


async def configure_topic(address, topic, config):
    """Replaces all its settings, and waits until the broker has the new ones."""
    resource = ConfigResource(ConfigResourceType.TOPIC, topic, config)
    async with asyncio.timeout(TIMEOUT), admin_client(address) as admin:
        (answer,) = await admin.alter_configs([resource])
        assert answer.resources[0][0] == 0, answer
        while True:
            (answer,) = await admin.describe_configs([resource])
            if config.items() <= {name: value for name, value, *_ in answer.resources[0][4]}.items():
                return
            await asyncio.sleep(0.05)


async def group_commits(address, group):
    async with admin_client(address) as admin:
        return await admin.list_consumer_group_offsets(group)


async def expire_records(address, topic, partition):
    """Empties a partition, as retention does. Returns its end."""
    where = TopicPartition(topic, partition)
    async with admin_client(address) as admin:
        return (await admin.delete_records({where: RecordsToDelete(before_offset=-1)}))[where]
