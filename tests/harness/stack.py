"""Gateways, pipelines and engines on topics of their own."""

import json
import uuid
from pathlib import Path

import tests.harness.topics as topics
from tailrace.local.children import TAILRACE
from tests.harness.ports import free_port
from tests.harness.postgres import sql
from tests.harness.processes import Service
from tests.harness.waiting import TIMEOUT, block_on, wait_for

SCRIPT_FLAGS = ["--engine", "script", "--served-model-name", "m"]
PARSER_FLAGS = ["--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]


class Stack:
    """`broker` is a `Broker`, a list of them or an address. Logs go to `folder`.

    `flags` and `env` go to every service, and a service's own come after them. Topics are named without the
    prefix: "requests", "tokens", "clean", "metrics".
    """

    # Flags that come before all others.
    defaults = ()

    def __init__(self, broker, folder, *flags, env=None, prefix=None, database_url=None):
        brokers = broker if isinstance(broker, list) else [broker]
        self.kafka = ",".join(getattr(one, "address", one) for one in brokers)
        self.prefix = prefix or f"test-{uuid.uuid4().hex[:8]}"
        self.kafka_flags = ["--kafka", self.kafka, "--prefix", self.prefix]
        self.folder, self._flags, self._env = Path(folder), flags, env or {}
        # Commands need these to find a database other than the default one.
        self.database_flags = ["--database-url", database_url] if database_url else []
        self.gateways, self.pipelines, self.engines, self.dispatchers = [], [], [], []
        # For gateways and dispatchers.
        self.files_flags = ["--files-url", (self.folder / f"{self.prefix}-files").as_uri()]

    @property
    def url(self):
        """Of the first gateway that still runs, without `/v1`."""
        return next(gateway.url for gateway in self.gateways if gateway.returncode is None)

    @property
    def services(self):
        return [*self.engines, *self.pipelines, *self.gateways, *self.dispatchers]

    def add_gateway(self, *flags, env=None, port=None):
        return self._add(self.gateways, "gateway", "--port", flags, env, port)

    def add_pipeline(self, *flags, env=None):
        return self._add(self.pipelines, "pipeline", "--status-port", flags, env)

    def add_dispatcher(self, *flags, env=None):
        return self._add(self.dispatchers, "dispatcher", "--status-port", flags, env)

    def add_engine(self, *flags, env=None):
        return self._add(self.engines, "engine", "--status-port", flags, env)

    def add_script_engine(self, model, *flags, env=None):
        """A `script` engine that serves the folder `model` as `m`, with the hermes and qwen3 parsers."""
        return self.add_engine("--model", model, *SCRIPT_FLAGS, *PARSER_FLAGS, *flags, env=env)

    def _add(self, group, kind, port_flag, flags, env, port=None):
        port = port or free_port()
        database = self.database_flags if kind != "engine" else []
        command = [
            *TAILRACE,
            kind,
            *self.kafka_flags,
            *database,
            port_flag,
            port,
            *self.defaults,
            *self._flags,
            *flags,
        ]
        log_file = self.folder / f"{self.prefix}-{kind}-{len(group) + 1}.log"
        group.append(Service(command, log_file, port, self._env | (env or {})))
        return group[-1]

    def wait_ready(self, timeout=TIMEOUT):
        """Waits for every service, but for those that the test has stopped."""
        expected = [service for service in self.services if not service.stopped]

        def ready():
            for service in expected:
                if service.returncode is not None:
                    service.wait_ready()  # Fails, with its log.
            return all(service.is_ready() for service in expected)

        wait_for(ready, "the stack to be ready", timeout, interval=0.1)
        return self

    def topic(self, name):
        return f"{self.prefix}.{name}"

    @property
    def database_url(self):
        if self.database_flags:
            return self.database_flags[1]
        return (
            "sqlite:///" + [one for one in self.values("cluster") if "sqlite_path" in one][-1]["sqlite_path"]
        )

    def sql(self, statement, **parameters):
        return sql(self.database_url, statement, **parameters)

    def records(self, name):
        """Every aiokafka `ConsumerRecord` that the topic holds now."""
        return block_on(topics.read_records(self.kafka, self.topic(name)))

    def values(self, name):
        """The same, as parsed JSON."""
        return [json.loads(record.value) for record in self.records(name) if record.value]

    def produce(self, name, value, key=None, partition=None):
        """Writes raw bytes to a topic."""
        return block_on(topics.write_record(self.kafka, self.topic(name), value, key, partition))

    def delete_topic(self, name):
        block_on(topics.delete_topic(self.kafka, self.topic(name)))

    def create_topic(self, name, partitions, config=None):
        block_on(topics.create_topic(self.kafka, self.topic(name), partitions, config))

    def configure_topic(self, name, config):
        block_on(topics.configure_topic(self.kafka, self.topic(name), config))

    def commits(self):
        """The offset and the note of each lane, as the pipeline's group has committed them."""
        return block_on(topics.group_commits(self.kafka, self.topic("pipeline")))

    def metrics_record(self, request_id=None, timeout=TIMEOUT, **fields):
        """Waits for the metrics record with this id, or with these fields, such as `x_request_id`."""
        wanted = fields | ({"request_id": request_id} if request_id else {})
        assert wanted, "Name the record to wait for"

        def matches(value):
            return all(value.get(name) == expected for name, expected in wanted.items())

        return block_on(topics.find_value(self.kafka, self.topic("metrics"), matches, timeout))

    def close(self):
        for service in self.services:
            service.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
