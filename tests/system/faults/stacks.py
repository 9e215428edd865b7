"""Setting a stack up for a fault."""

import contextlib
import json
import re
import signal
import threading
from pathlib import Path

import psutil
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import CommitFailedError
from aiokafka.structs import OffsetAndMetadata

from tests.harness import wait_for
from tests.harness.waiting import block_on
from tests.system.faults.audit import gauge

# Any shorter, and a busy machine would look like a death.
HEARTBEAT_TIMEOUT = 3
QUICK = ("--heartbeat-timeout", HEARTBEAT_TIMEOUT, "--lanes", 2)


def restore(stack):
    """Starts what was stopped, and waits until all know of each other."""
    for service in stack.services:
        assert service.stopped or service.returncode is None, f"It exited by itself:\n{service.log[-4000:]}"
        if service.stopped:
            service.restart()
    stack.wait_ready()
    wait_even(stack)
    members = len(stack.services)
    wait_for(lambda: all(gauge(one, "tailrace_live_members") == members for one in stack.gateways), "rosters")
    return stack


def wait_even(stack):
    """Until the workers that run have shared the lanes out."""
    workers = [worker for worker in stack.pipelines if not worker.stopped]
    wait_for(
        lambda: all(gauge(one, "tailrace_pipeline_lanes") == 2 // len(workers) for one in workers), "lanes"
    )


def busiest(stack, role):
    """The engine or pipeline worker with the most streams."""
    name = {"engines": "tailrace_engine_choices", "pipelines": "tailrace_pipeline_streams"}[role]
    return max(getattr(stack, role), key=lambda service: gauge(service, name))


@contextlib.contextmanager
def frozen(service):
    """It is never frozen inside a write to SQLite, which would hold up every other writer."""
    threads = psutil.Process(service.pid).threads

    def stop_outside_a_write():
        service.signal(signal.SIGSTOP)
        # Its threads may go on for a moment.
        wait_for(lambda: {psutil.Process(one.id).status() for one in threads()} == {"stopped"}, "it to stop")
        # SQLite's writer locks byte 120 of its shared memory file.
        is_writing = re.search(rf"WRITE +{service.pid} \S+ 120 ", Path("/proc/locks").read_text())
        if is_writing:
            service.signal(signal.SIGCONT)
        return not is_writing

    wait_for(stop_outside_a_write, "it to leave its transaction")
    try:
        yield
    finally:
        service.signal(signal.SIGCONT)


@contextlib.contextmanager
def restarting(*services):
    """Starts each again whenever it dies, as a supervisor would. Yields a list of the deaths."""
    deaths, done = [], threading.Event()

    def supervise():
        while not done.wait(0.05):
            deaths.extend(service.restart() for service in services if service.returncode is not None)

    thread = threading.Thread(target=supervise)
    thread.start()
    try:
        yield deaths
    finally:
        done.set()
        thread.join()


def commit(stack, offsets):
    """For the pipeline's group. No worker may be running. Kafka refuses while it still lists one."""

    async def send():
        options = {"group_id": stack.topic("pipeline"), "enable_auto_commit": False}
        async with AIOKafkaConsumer(bootstrap_servers=stack.kafka, **options) as consumer:
            consumer.assign(list(offsets))
            with contextlib.suppress(CommitFailedError):
                await consumer.commit(offsets)
                return True

    wait_for(lambda: block_on(send()), "the group to be empty", interval=0.5)


def rewrite_snapshots(stack, change):
    """Points each lane's commit at `change(snapshot)`. No worker may be running."""

    snapshots = {(one.partition, f"snapshot:{one.offset}"): one.value for one in stack.records("snapshots")}
    offsets = {}
    for (topic, lane), (offset, note) in stack.commits().items():
        changed = json.dumps(change(json.loads(snapshots[lane, note]))).encode()
        written = stack.produce("snapshots", changed, partition=lane)
        offsets[TopicPartition(topic, lane)] = OffsetAndMetadata(offset, f"snapshot:{written.offset}")
    commit(stack, offsets)
