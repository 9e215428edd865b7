import json
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[3]
PROMETHEUS, GRAFANA = ROOT / "deploy/prometheus", ROOT / "deploy/grafana"


def read_yaml(path):
    return yaml.safe_load(path.read_text())


DASHBOARD = json.loads((GRAFANA / "dashboards/tailrace.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
ALERTS = {
    rule["alert"]: rule for group in read_yaml(PROMETHEUS / "alerts.yml")["groups"] for rule in group["rules"]
}
MANUAL = ROOT / "docs/monitoring.md"
