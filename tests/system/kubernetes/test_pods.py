"""The chart's commands, secrets and probes as processes, on a Kafka that wants TLS and a login."""

import json
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import pytest

from tailrace.local.ports import is_listening
from tests.harness import get
from tests.harness.calls import CHAT, endless
from tests.harness.secured import SecuredBroker, password
from tests.integration.dispatch.batches import ended, line, submit, texts
from tests.system.faults.stacks import frozen
from tests.system.kubernetes.kubelet import Kubelet
from tests.system.kubernetes.prometheus import Prometheus
from tests.system.stack.support import assert_serves, client

KEY = "sk-$(HOME)"
# What a pod would get from Services with these names, had it their links.
LINKS = {"TAILRACE_PORT": "tcp://127.0.0.1:8000", "TAILRACE_STATUS_PORT": "tcp://127.0.0.1:9400"}


@pytest.fixture(scope="module")
def kafka(helm, tmp_path_factory):
    """After `helm`, which may skip the tests."""
    with SecuredBroker(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker.wait_ready()


@pytest.fixture(scope="module")
def objects(helm, kafka, postgres, script_model):
    pool = {"engine": "script", "model": str(script_model), "servedNames": ["m", "m+1.5"]}
    return helm.render(
        {
            "image": "tailrace:1",
            "kafka": {"brokers": kafka.sasl, "securityProtocol": "SASL_SSL", "username": "admin"},
            "secrets": {
                "apiKeysFile": {"value": f'search = "{KEY}"'},
                "databaseUrl": {"value": postgres.new_database()},
                "kafkaPassword": {"value": password("admin")},
                "kafkaCaFile": {"secret": "authority", "key": "ca.crt"},
            },
            "files": {"claim": "files"},
            "options": {"lanes": 1, "heartbeat-timeout": 3},
            "pools": {"a": {"image": "tailrace:1", "autoscaling": {"enabled": True}, **pool}},
            "monitoring": {"serviceMonitor": True, "prometheusUrl": "http://127.0.0.1:9090"},
        }
    )


@pytest.fixture(scope="module")
def kubelet(objects, kafka, tmp_path_factory):
    """The claimed volume lasts as long as the database."""
    secrets = {"authority": {"ca.crt": (kafka.folder / "broker.crt").read_text()}}
    return Kubelet(tmp_path_factory.mktemp("node"), objects, secrets)


@pytest.fixture
def start(kubelet):
    """Starts a pod of a Deployment, and ends it after the test."""
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(kubelet.start(f"tailrace-{name}", LINKS))


def test_a_batch_wakes_a_pool_from_zero_and_it_serves(objects, start, tmp_path):
    triggers = objects["ScaledObject"]["tailrace-engine-a"]["spec"]["triggers"]
    queries = {trigger["name"]: trigger["metadata"]["query"] for trigger in triggers}
    pods = gateway, _, _, engine = [start(name) for name in ("gateway", "pipeline", "dispatcher", "engine-a")]
    # The pool is at zero, and Prometheus has its pod's address for later.
    engine.kill()
    monitor = objects["ServiceMonitor"]["tailrace"]
    with Prometheus(tmp_path, monitor, pods) as prometheus, client(gateway.url, KEY) as sdk:

        def wait_for_trigger(name):
            return prometheus.wait_until(lambda: prometheus.number(queries[name]), f"the trigger {name}")

        for pod in pods[:-1]:
            pod.wait_ready()
        prometheus.wait_until(lambda: prometheus.query("tailrace_queue_backlog"), "a scrape")
        assert [prometheus.number(query) for query in queries.values()] == [0, 0, 0]

        batch = submit(sdk, [line("first", model="m+1.5")])
        assert wait_for_trigger("backlog") == 1
        engine.restart().wait_ready()
        assert texts(sdk, ended(sdk, batch)) == {"first": "first"}
        prometheus.wait_until(lambda: not prometheus.number(queries["backlog"]), "an empty backlog")

        # Clients keep it awake.
        assert_serves(gateway.url, KEY)
        assert get(f"{gateway.url}/v1/models")[0] == 401
        with httpx.stream("POST", gateway.url + CHAT, json=endless(), headers={"x-api-key": KEY}, timeout=60):
            assert wait_for_trigger("choices") == 1
        prometheus.wait_until(
            lambda: assert_serves(gateway.url, KEY) or prometheus.number(queries["requests"])
        )

        scraped = prometheus.query('up{namespace="llm", release="tailrace"}')
        assert {one["metric"]["job"] for one in scraped} == {"gateway", "pipeline", "dispatcher", "engine"}


def test_a_gateway_is_available_without_an_engine_but_not_without_kafka_or_while_it_drains(start, kafka):
    gateway = start("gateway").wait_ready()
    gateway.wait_until(lambda: "waiting for an engine" in get(f"{gateway.url}/ready")[1])
    assert (get(f"{gateway.url}/available")[0], get(f"{gateway.url}/ready")[0]) == (200, 503)

    with frozen(kafka):
        gateway.wait_until(lambda: gateway.probe("readiness")[0] == 503, "it to miss Kafka")
        assert "Kafka" in gateway.probe("readiness")[1]
        assert gateway.probe("liveness")[0] == 200
    gateway.wait_ready()

    # It stops listening, so only an open connection can still ask. An unfinished upload keeps it draining.
    upload, prober = (HTTPConnection("127.0.0.1", gateway.port, timeout=60) for _ in range(2))
    with closing(upload), closing(prober):
        upload.request("POST", CHAT, headers={"x-api-key": KEY, "Content-Length": "100"})

        def probe():
            prober.request("GET", "/available")
            answer = prober.getresponse()
            return answer.status, json.load(answer).get("reason")

        assert probe() == (200, None)
        gateway.terminate(wait=False)
        gateway.wait_until(lambda: not is_listening("127.0.0.1", gateway.port), "it to stop listening")
        assert probe() == (503, "draining")
    assert gateway.wait() == 0
