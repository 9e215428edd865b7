import uuid

import pytest
from faust.types import TP

from tailrace_runtime.kafka.admin import open_cluster
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.service.settings import KafkaSettings


@pytest.fixture
async def cluster(broker):
    async with open_cluster(KafkaSettings(kafka=broker.address, prefix=uuid.uuid4().hex, lanes=1)) as cluster:
        yield cluster


@pytest.fixture
def lane(cluster):
    return TP(cluster.names[Topic.TOKENS], 0)
