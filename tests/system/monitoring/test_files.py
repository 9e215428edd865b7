"""The files under deploy/ agree with Prometheus, with each other and with Compose."""

import subprocess
from pathlib import Path

from tests.harness.programs import program
from tests.system.monitoring.support import ALERTS, GRAFANA, MANUAL, PANELS, PROMETHEUS, ROOT, read_yaml

CASES = Path(__file__).with_name("alert_cases.yml")
SERVICES = read_yaml(ROOT / "docker-compose.yml")["services"]


def promtool(*arguments):
    result = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_prometheus_accepts_the_configuration():
    promtool("check", "config", PROMETHEUS / "prometheus.yml")


def test_alerts_fire():
    promtool("test", "rules", CASES)


def test_every_alert_has_a_case_and_advice():
    checks = [check for test in read_yaml(CASES)["tests"] for check in test["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == set(ALERTS)
    assert [name for name in ALERTS if f"`{name}`" not in MANUAL.read_text()] == []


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
