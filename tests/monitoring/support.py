import json
import shutil
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
PROMETHEUS, GRAFANA = ROOT / "deploy/prometheus", ROOT / "deploy/grafana"


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


DASHBOARD = json.loads((GRAFANA / "dashboards/tailrace.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
ALERTS = {
    rule["alert"]: rule for group in read_yaml(PROMETHEUS / "alerts.yml")["groups"] for rule in group["rules"]
}
MANUAL = ROOT / "docs/monitoring.md"
