"""Helm installs, upgrades and rolls back the chart on a real API server."""

import pytest

from tests.system.kubernetes.api_server import add_kind, api_server
from tests.system.kubernetes.helm import CHART, FLEET, MINIMAL, HelmError, container_of

SERVICES = {"tailrace-gateway", "tailrace-pipeline", "tailrace-dispatcher"}


@pytest.fixture(scope="module")
def api(helm, tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("api-server"), helm.kubeconfig) as api:
        yield api


@pytest.fixture
def namespace(api):
    """One that admits only pods of the strictest security standard."""
    metadata = {"generateName": "llm-", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    return api.post("/api/v1/namespaces", json={"metadata": metadata}).json()["metadata"]["name"]


def listed(api, namespace, kind="deployments", group="apis/apps/v1"):
    items = api.get(f"/{group}/namespaces/{namespace}/{kind}").raise_for_status().json()["items"]
    return {item["metadata"]["name"]: item for item in items}


def restarted(before, after):
    both = before.keys() & after.keys()
    return {name for name in both if before[name]["spec"]["template"] != after[name]["spec"]["template"]}


def test_the_least_values_need_no_operator_and_a_misspelt_field_is_refused(api, helm, namespace):
    notes = helm.run("install", "chat", CHART, "--namespace", namespace, values=[MINIMAL])
    assert "No API key is set" in notes and f"http://chat-tailrace.{namespace}:8000/v1" in notes
    assert listed(api, namespace).keys() == {f"chat-{name}" for name in SERVICES}
    misspelt = {"pod": {"tolerations": [{"operatr": "Exists"}]}}
    with pytest.raises(HelmError, match="operatr"):
        helm.run("upgrade", "chat", CHART, "--namespace", namespace, values=[MINIMAL, misspelt])


def test_a_fleet_is_installed_upgraded_rolled_back_and_removed(api, helm, namespace):
    def deployments_after(*arguments, values=()):
        helm.run(*arguments, "--namespace", namespace, values=values)
        return listed(api, namespace)

    add_kind(api, "monitoring.coreos.com", "v1", "ServiceMonitor")
    add_kind(api, "monitoring.coreos.com", "v1", "PrometheusRule")
    add_kind(api, "keda.sh", "v1alpha1", "ScaledObject")
    first = deployments_after("install", "tailrace", CHART, values=[FLEET])
    assert first.keys() == SERVICES | {f"tailrace-engine-{pool}" for pool in ("stable", "canary", "offline")}
    assert listed(api, namespace, "poddisruptionbudgets", "apis/policy/v1").keys() == first.keys()
    assert listed(api, namespace, "scaledobjects", "apis/keda.sh/v1alpha1").keys() == {
        "tailrace-engine-offline"
    }

    # What a controller would ask for next.
    for name, deployment in first.items():
        pod = deployment["spec"]["template"] | {"metadata": {"name": name}}
        answer = api.post(f"/api/v1/namespaces/{namespace}/pods?dryRun=All", json=pod)
        assert answer.status_code == 201, answer.text
    scaled = {"tailrace-gateway": 5, "tailrace-engine-offline": 0}
    for name, replicas in scaled.items():
        api.patch(
            f"/apis/apps/v1/namespaces/{namespace}/deployments/{name}/scale",
            json={"spec": {"replicas": replicas}},
            headers={"Content-Type": "application/merge-patch+json"},
        ).raise_for_status()

    promotion = {
        "pools": {"canary": None, "stable": {"model": "my-team/tuned", "modelVersion": "1.10"}},
        "secrets": {"apiKeysFile": {"value": 'search = "sk-2"'}},
    }
    second = deployments_after("upgrade", "tailrace", CHART, values=[FLEET, promotion])
    assert first.keys() - second.keys() == {"tailrace-engine-canary"}
    assert restarted(first, second) == {"tailrace-engine-stable"}
    assert "--model-version=1.10" in container_of(second["tailrace-engine-stable"])["args"]
    assert {name: second[name]["spec"]["replicas"] for name in scaled} == scaled

    third = deployments_after("rollback", "tailrace")
    assert third.keys() == first.keys() and not restarted(first, third)
    assert not deployments_after("uninstall", "tailrace")
