"""The files under deploy/ agree with Prometheus, with each other and with Compose."""

import json
import subprocess
from pathlib import Path

from tests.harness.programs import program
from tests.system.monitoring.support import ALERTS, GRAFANA, PANELS, PROMETHEUS, ROOT, read_yaml

CASES = Path(__file__).with_name("alert_cases.yml")
SERVICES = read_yaml(ROOT / "docker-compose.yml")["services"]


def promtool(*arguments):
    result = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_prometheus_accepts_the_configuration():
    promtool("check", "config", PROMETHEUS / "prometheus.yml")


def test_alerts_fire_with_their_advice(tmp_path):
    cases = read_yaml(CASES) | {"rule_files": [str(PROMETHEUS / "alerts.yml")]}
    for test in cases["tests"]:
        for check in test["alert_rule_test"]:
            advice = ALERTS[check["alertname"]]["annotations"]["description"]
            for alert in check.get("exp_alerts", []):
                alert["exp_annotations"]["description"] = advice
    (tmp_path / "cases.yml").write_text(json.dumps(cases))
    promtool("test", "rules", tmp_path / "cases.yml")


def test_every_alert_has_a_case():
    checks = [check for test in read_yaml(CASES)["tests"] for check in test["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == set(ALERTS)


def test_scrapes_name_the_services_and_ports_of_compose():
    jobs = read_yaml(PROMETHEUS / "prometheus.yml")["scrape_configs"]
    assert {job["job_name"] for job in jobs} == {"gateway", "pipeline", "engine", "dispatcher"}
    for job in jobs:
        (lookup,), name = job["dns_sd_configs"], job["job_name"]
        option = "TAILRACE_PORT" if name == "gateway" else "TAILRACE_STATUS_PORT"
        assert (lookup["names"], lookup["port"]) == ([name], int(SERVICES[name]["environment"][option]))


def test_grafana_finds_its_dashboard_and_prometheus():
    (provider,) = read_yaml(GRAFANA / "provisioning/dashboards/tailrace.yml")["providers"]
    assert f"./deploy/grafana/dashboards:{provider['options']['path']}:ro" in SERVICES["grafana"]["volumes"]
    (source,) = read_yaml(GRAFANA / "provisioning/datasources/prometheus.yml")["datasources"]
    assert {panel["datasource"]["uid"] for panel in PANELS} == {source["uid"]}
    scrape_interval = read_yaml(PROMETHEUS / "prometheus.yml")["global"]["scrape_interval"]
    assert source["jsonData"]["timeInterval"] == scrape_interval
