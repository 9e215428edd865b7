"""The chart's alerts are those of deploy/prometheus, for one release."""

import json
import re
import subprocess

from tests.harness.programs import program
from tests.system.kubernetes.helm import FLEET, selects
from tests.system.monitoring.support import ALERTS

SCOPE = 'namespace="llm", release="tailrace"'


def rules(objects):
    groups = objects["PrometheusRule"]["tailrace"]["spec"]["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"]}


def assert_firing(objects, folder, series, expected):
    """`series` stay at their values for ten minutes. `expected` has the labels of all that then fires."""
    (folder / "rules.yml").write_text(json.dumps(objects["PrometheusRule"]["tailrace"]["spec"]))
    samples = [{"labels": f"{{{labels}, {SCOPE}}}", "value": 1} for labels in expected]
    check = {"expr": "count by (alertname, role, namespace, release) (ALERTS)", "eval_time": "10m"}
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": f"{value}x10"} for name, value in series.items()],
        "promql_expr_test": [check | {"exp_samples": samples}],
    }
    (folder / "cases.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [test]}))
    command = [program("promtool"), "test", "rules", folder / "cases.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_only_the_scope_is_added(fleet):
    assert rules(fleet).keys() == ALERTS.keys()
    for name, rule in rules(fleet).items():
        assert SCOPE in rule["expr"] and not re.search(r"\w\[|\w\{(?!namespace)", rule["expr"])
        plain = rule["expr"].replace(f"{{{SCOPE}}}", "").replace(f"{SCOPE}, ", "")
        labels = ALERTS[name]["labels"] | {"namespace": "llm", "release": "tailrace"}
        assert rule | {"expr": plain} == ALERTS[name] | {"labels": labels}


def test_the_monitor_finds_every_pod_once(fleet):
    monitor = fleet["ServiceMonitor"]["tailrace"]["spec"]
    wanted = monitor["selector"]["matchLabels"].items()
    (service,) = [
        one["spec"] for one in fleet["Service"].values() if wanted <= one["metadata"]["labels"].items()
    ]
    assert all(selects(service["selector"], deployment) for deployment in fleet["Deployment"].values())
    assert [port["name"] for port in service["ports"]] == [one["port"] for one in monitor["endpoints"]]


def test_another_release_neither_hides_nor_raises_an_alert(fleet, tmp_path):
    other = 'job="gateway", namespace="llm", release="other"'
    series = {f"up{{{other}}}": 1, f"tailrace_gateway_ready{{{other}}}": 0}
    assert_firing(fleet, tmp_path, series, ['alertname="TailraceNoGateway"'])


def test_having_no_engine_is_no_fault_where_every_pool_may_sleep(helm, fleet, tmp_path):
    series = {
        f'up{{job="gateway", {SCOPE}}}': 1,
        f'tailrace_gateway_ready{{job="gateway", {SCOPE}}}': 0,
        f'tailrace_live_members{{role="engine", {SCOPE}}}': 0,
        f'tailrace_live_members{{role="pipeline", {SCOPE}}}': 0,
    }
    no_pipeline, no_engine = (
        f'alertname="TailraceRoleMissing", role="{role}"' for role in ("pipeline", "engine")
    )
    assert_firing(fleet, tmp_path, series, [no_pipeline, no_engine, 'alertname="TailraceGatewayNotReady"'])
    sleeping = helm.render(FLEET, {"pools": {"stable": None, "canary": {"replicas": 0}}})
    assert_firing(sleeping, tmp_path, series, [no_pipeline])


def test_an_alert_can_be_left_out(helm):
    fewer = rules(helm.render(FLEET, {"monitoring": {"disabledAlerts": ["TailraceSlowFirstToken"]}}))
    assert ALERTS.keys() - fewer.keys() == {"TailraceSlowFirstToken"}
