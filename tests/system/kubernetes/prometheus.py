"""A real Prometheus, set up from the chart's ServiceMonitor as its operator would."""

import json
import re
from urllib.parse import urlencode

from tests.harness import Process, get
from tests.harness.ports import free_port
from tests.harness.programs import program


def _target(pod):
    """With the labels that discovery in Kubernetes gives it."""
    labels = {
        f"__meta_kubernetes_pod_label_{re.sub(r'[./-]', '_', key)}": text for key, text in pod.labels.items()
    }
    return {"targets": [f"127.0.0.1:{pod.port}"], "labels": labels | {"__meta_kubernetes_namespace": "llm"}}


class Prometheus(Process):
    def __init__(self, folder, monitor, pods):
        (endpoint,) = monitor["spec"]["endpoints"]
        job = {
            "job_name": "serviceMonitor/llm/tailrace/0",
            "scrape_interval": "200ms",
            "static_configs": [_target(pod) for pod in pods],
            "relabel_configs": [
                {"source_labels": rule["sourceLabels"], "target_label": rule["targetLabel"]}
                for rule in endpoint["relabelings"]
            ],
        }
        (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        self.address = f"127.0.0.1:{free_port()}"
        flags = [
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'series'}",
            f"--web.listen-address={self.address}",
        ]
        super().__init__([program("prometheus"), *flags], folder / "prometheus.log")

    def query(self, expression):
        """Nothing while it starts."""
        status, text = get(f"http://{self.address}/api/v1/query?{urlencode({'query': expression})}")
        assert status in (0, 200, 503), text
        return json.loads(text)["data"]["result"] if status == 200 else []

    def number(self, expression):
        """As KEDA wants it: of exactly one series."""
        (series,) = self.query(expression)
        return float(series["value"][1])
