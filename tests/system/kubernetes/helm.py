"""Runs Helm on the chart."""

import json
import subprocess
from pathlib import Path

import yaml

from tests.harness.processes import environment
from tests.harness.programs import program
from tests.system.stack.support import ROOT

CHART = ROOT / "deploy/helm/tailrace"
FLEET = Path(__file__).with_name("fleet.yaml")
MINIMAL = {
    "image": "tailrace:1",
    "kafka": {"brokers": "127.0.0.1:9092"},
    "secrets": {"databaseUrl": {"value": "postgresql://127.0.0.1/tailrace"}},
}


class HelmError(Exception):
    pass


class Helm:
    """It knows no cluster but the one in `folder`, so it never touches the developer's."""

    def __init__(self, folder):
        self.folder, self.kubeconfig, self._program = folder, folder / "kubeconfig", program("helm")

    def run(self, *arguments, values=()):
        """Each of `values` is a file or a dict. Later ones win."""
        command = [self._program, *map(str, arguments)]
        for number, layer in enumerate(values):
            file = layer
            if isinstance(layer, dict):
                file = self.folder / f"values-{number}.json"
                file.write_text(json.dumps(layer))
            command.append(f"--values={file}")
        env = {name: text for name, text in environment().items() if not name.startswith("HELM_")}
        env |= {f"HELM_{kind}_HOME": str(self.folder) for kind in ("CACHE", "CONFIG", "DATA")}
        env["KUBECONFIG"] = str(self.kubeconfig)
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        if result.returncode:
            raise HelmError(result.stdout + result.stderr)
        return result.stdout

    def render(self, *values, release="tailrace", chart=CHART):
        """The objects of a release in the namespace `llm`, by kind and then by name."""
        text = self.run("template", release, chart, "--namespace=llm", values=values)
        objects = {}
        for one in filter(None, yaml.load_all(text, yaml.CSafeLoader)):
            objects.setdefault(one["kind"], {})[one["metadata"]["name"]] = one
        return objects


def pod_of(deployment):
    return deployment["spec"]["template"]["spec"]


def container_of(deployment):
    (container,) = pod_of(deployment)["containers"]
    return container


def selects(selector, deployment):
    return selector.items() <= deployment["spec"]["template"]["metadata"]["labels"].items()
