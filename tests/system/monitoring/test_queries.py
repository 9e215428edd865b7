"""Every query, on a real Prometheus that scrapes a stack with traffic."""

import json
import math
import re
from urllib.parse import urlencode

import httpx
import pytest
import yaml

from tests.harness import Process, Stack, get, wait_for
from tests.harness.ports import free_port
from tests.harness.programs import program
from tests.system.monitoring.support import ALERTS, DASHBOARD, MANUAL, PANELS, PROMETHEUS, read_yaml

KEYS = 'free = "free"\n[poor]\nkey = "poor"\ntokens_per_minute = 1\n'
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


class Prometheus(Process):
    """With the shipped configuration, but for quicker clocks, and addresses in place of Compose's DNS."""

    def __init__(self, stack):
        config = read_yaml(PROMETHEUS / "prometheus.yml")
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(PROMETHEUS / name) for name in config["rule_files"]]
        for job in config["scrape_configs"]:
            del job["dns_sd_configs"]
            services = getattr(stack, job["job_name"] + "s")
            job["static_configs"] = [{"targets": [f"127.0.0.1:{service.port}" for service in services]}]
        (file := stack.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        self.address = f"127.0.0.1:{free_port()}"
        flags = [f"--config.file={file}", f"--storage.tsdb.path={stack.folder / 'data'}"]
        command = [program("prometheus"), *flags, f"--web.listen-address={self.address}"]
        super().__init__(command, stack.folder / "prometheus.log")

    def api(self, path, **parameters):
        status, text = get(f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, text
        return json.loads(text)["data"]

    def series(self, query):
        """Those with a number for a value."""
        found = self.api("query", query=query)["result"]
        return [one for one in found if math.isfinite(float(one["value"][1]))]

    def wait_for_series(self, query):
        return self.wait_until(lambda: self.series(query), query, timeout=60, interval=0.2)


def ask(stack, key="free", headers=None, **options):
    body = {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "engine_options": {"text": CALL, "step_ms": 1, **options},
    }
    headers = {"x-api-key": key, **(headers or {})}
    url = f"{stack.url}/v1/chat/completions"
    return httpx.post(url, json=body, headers=headers, timeout=60, trust_env=False)


@pytest.fixture(scope="module")
def watched(broker, script_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    (folder / "keys.toml").write_text(KEYS)
    with Stack(broker, folder, "--log-format", "json") as stack:
        stack.add_script_engine(script_model)
        stack.add_pipeline()
        (folder / "guards.toml").write_text('[greeting]\nwords = "hi"\naction = "flag"\non = "input"')
        stack.add_dispatcher()
        stack.add_gateway("--api-keys-file", folder / "keys.toml", "--guards-file", folder / "guards.toml")
        yield stack


@pytest.fixture(scope="module")
def prometheus(watched):
    with Prometheus(watched) as prometheus:
        watched.wait_ready()
        prometheus.wait_until(lambda: get(f"http://{prometheus.address}/-/ready")[0] == 200)
        assert ask(watched, "poor").status_code == 200
        # Twice, with a scrape between, since a rate needs two samples of a series.
        for rounds in (1, 2):
            assert ask(watched).status_code == 200
            assert ask(watched, text=CALL[:-16]).status_code == 200
            assert ask(watched, "poor").status_code == 429
            assert ask(watched, fail_after=2).status_code == 500
            for counter in (
                "request_errors_total",
                "engine_failures_total",
                'http_responses_total{status="500"}',
            ):
                prometheus.wait_for_series(f"tailrace_{counter} == {rounds}")
            # These are published a little later than the rest.
            prometheus.wait_for_series("tailrace_inter_token_seconds_count")
        yield prometheus


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_panel_has_data(prometheus, panel):
    for target in panel["targets"]:
        query = target["expr"].replace("$__rate_interval", "10m").replace("$model", "m")
        labels = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
        for series in prometheus.wait_for_series(query):
            assert labels <= series["metric"].keys()


def test_the_model_menu_has_data(prometheus):
    (variable,) = DASHBOARD["templating"]["list"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert {series["metric"][label] for series in prometheus.series(metric)} == {"m"}


@pytest.mark.parametrize("name", ALERTS)
def test_alert_measures_something(prometheus, name):
    """A rule with a misspelt metric or label is valid, and never fires."""
    rule = ALERTS[name]
    measure = re.fullmatch(r"(?:absent\()?(.*) (?:>|==) [\d.]+\)?", rule["expr"])[1]
    labels = set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"]))
    for series in prometheus.wait_for_series(measure):
        assert labels <= series["metric"].keys()


def test_the_manual_lists_exactly_the_metrics_that_exist(prometheus):
    served = {name for name in prometheus.api("metadata") if name.startswith("tailrace_")}
    listed = set(re.findall(r"`(tailrace_\w+)`", MANUAL.read_text()))
    assert served == listed


def test_traceparent_reaches_the_record_and_the_log(prometheus, watched):
    request_id = ask(watched, headers={"traceparent": TRACEPARENT}).json()["id"]
    assert watched.metrics_record(request_id)["traceparent"] == TRACEPARENT
    (line,) = wait_for(lambda: [line for line in watched.gateways[0].log.splitlines() if request_id in line])
    assert json.loads(line)["traceparent"] == TRACEPARENT


def test_real_trouble_raises_alerts(prometheus, watched):
    for name in ("RequestsFailing", "ServerErrors", "RefusingRequests", "MalformedToolCalls"):
        prometheus.wait_for_series(f'ALERTS{{alertname="Tailrace{name}"}}')
    assert not prometheus.series('ALERTS{alertname="TailraceDeadLetters"}')
    watched.produce("tokens", b"not JSON", partition=0)
    watched.engines[0].terminate()
    prometheus.wait_for_series('ALERTS{alertname="TailraceDeadLetters", alertstate="firing", topic="tokens"}')
    prometheus.wait_for_series('ALERTS{alertname="TailraceRoleMissing", role="engine"}')
    prometheus.wait_for_series('ALERTS{alertname="TailraceGatewayNotReady"}')
    prometheus.wait_for_series('ALERTS{alertname="TailraceTargetDown", job="engine"}')
