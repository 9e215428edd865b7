"""Real Kafka brokers: one as users start it, or several with any properties."""

import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tailrace.local.broker.config import single_node
from tailrace.local.broker.launch import java_command, new_cluster_id, prepare
from tailrace.local.children import TAILRACE
from tests.harness.ports import free_port
from tests.harness.processes import Process, environment

# ApiVersions v0 with no client id. Kafka answers it only once it serves clients.
_API_VERSIONS = struct.pack(">ihhih", 10, 18, 0, 1, -1)


class Broker(Process):
    """`tailrace broker`, with its data in `folder`. Starts at once; call `wait_ready`.

    With `properties`, which are laid over those of a single node, Java is started directly. `port` must then
    be a plaintext listener. `classes` is a folder for its class path. `options` are `cluster_id` and
    `format_args`, as for `prepare`.
    """

    def __init__(self, folder, port=None, properties=None, env=None, classes=None, **options):
        self.folder, self.port = Path(folder), port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.folder.mkdir(parents=True, exist_ok=True)
        if properties is None:
            command = [*TAILRACE, "broker", "--port", self.port, "--data-dir", self.folder]
        else:
            java = java_command(*map(environment().get, ["TAILRACE_MAVEN_MIRROR", "TAILRACE_CONDA_MIRROR"]))
            if classes:
                java[-1] += f"{os.pathsep}{classes}"
            command = prepare(java, self.folder, single_node(self.port, free_port()) | properties, **options)
        super().__init__(command, self.folder / f"broker-{self.port}.log", env)

    def is_ready(self):
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=2) as connection:
                connection.sendall(_API_VERSIONS)
                return bool(connection.recv(4))
        except OSError:
            return False

    def wait_ready(self):
        self.wait_until(self.is_ready, "the broker to be ready")
        return self


def cluster(folder, size=3, properties=None):
    """Ready brokers that form one cluster; `node.id` is the position plus one. The caller kills them."""
    ports = {node: (free_port(), free_port()) for node in range(1, size + 1)}
    cluster_id = new_cluster_id()
    common = {
        "controller.quorum.voters": ",".join(f"{node}@127.0.0.1:{pair[1]}" for node, pair in ports.items()),
        "offsets.topic.replication.factor": str(min(size, 3)),
        **(properties or {}),
    }

    def start(node):
        own = single_node(*ports[node]) | common | {"node.id": str(node)}
        return Broker(Path(folder, f"node-{node}"), ports[node][0], own, cluster_id=cluster_id)

    with ThreadPoolExecutor(size) as pool:
        brokers = list(pool.map(start, ports))
    return [broker.wait_ready() for broker in brokers]


def damage(broker, topic, partition, marker):
    """Changes one byte of a record on the broker's disk. Kafka serves it as it lies."""
    (segment,) = (broker.folder / "kafka-log" / f"{topic}-{partition}").glob("*.log")
    with segment.open("r+b") as file:
        file.seek(file.read().index(marker))
        file.write(bytes([marker[0] ^ 1]))
