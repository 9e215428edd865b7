"""What the chart makes of values, read with the services' own parsers where they reach a service."""

import argparse
import re
import tomllib

import pytest
import yaml

from tailrace.options.parsing import add_options, read_options
from tailrace.options.vllm_flags import translate
from tests.system.kubernetes.helm import CHART, FLEET, MINIMAL, HelmError, container_of, pod_of, selects
from tests.system.kubernetes.kubelet import Kubelet
from tests.system.stack.support import ROOT, SETTINGS

USERS_SECRETS = {"kafka-user": {"password": "kafka-1"}, "kafka-authority": {"ca.crt": "authority"}}
AWKWARD = "$(HOME) $$ $x \"a\" 'b' \\n: {{ c }} #d\n<é>"


@pytest.fixture
def settings(tmp_path):
    """The settings with which a Deployment's process would start."""

    def settings(objects, name):
        (role, *words), env = Kubelet(tmp_path, objects, USERS_SECRETS).command(name)
        parser = argparse.ArgumentParser(allow_abbrev=False)
        add_options(parser, SETTINGS[role])
        if role != "engine":
            return read_options(SETTINGS[role], parser.parse_args(words), env)
        args, args.unknown = parser.parse_known_args(translate(words, [SETTINGS[role]], env))
        return read_options(SETTINGS[role], args, env)

    return settings


def test_the_packaged_chart_has_our_version_and_the_same_objects(helm, fleet):
    helm.run("lint", "--strict", CHART, values=[FLEET])
    helm.run("package", CHART, "--destination", helm.folder)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert helm.render(FLEET, chart=helm.folder / f"tailrace-{version}.tgz") == fleet


def test_the_manuals_examples_work_together(helm, settings):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    objects = helm.render(*map(yaml.safe_load, blocks))
    assert objects["ScaledObject"].keys() == {"tailrace-engine-qwen"}
    assert settings(objects, "tailrace-engine-qwen").max_model_len == 32768
    assert settings(objects, "tailrace-engine-tuned").model_version == "2"


def test_every_pod_has_time_to_drain_and_a_budget_of_its_own(fleet, settings):
    deployments = fleet["Deployment"]
    for name, deployment in deployments.items():
        pause = 0
        if name == "tailrace-gateway":
            pause = container_of(deployment)["lifecycle"]["preStop"]["sleep"]["seconds"]
        needed = pause + settings(fleet, name).drain_timeout + 10
        assert pod_of(deployment)["terminationGracePeriodSeconds"] >= needed
        assert pod_of(deployment)["enableServiceLinks"] is False
        for owner in (deployment, fleet["PodDisruptionBudget"][name]):
            selector = owner["spec"]["selector"]["matchLabels"]
            assert [other for other in deployments if selects(selector, deployments[other])] == [name]
    selector = fleet["Service"]["tailrace"]["spec"]["selector"]
    assert [name for name in deployments if selects(selector, deployments[name])] == ["tailrace-gateway"]


def test_pools_share_a_name_and_dispatchers_know_all_names(fleet, settings):
    stable, canary = (settings(fleet, f"tailrace-engine-{pool}") for pool in ("stable", "canary"))
    assert stable.served_model_name == canary.served_model_name == ["chat"]
    assert (stable.model_version, canary.model_version) == ("1.9", "1.10")
    assert (stable.engine_args, canary.engine_args) == (["--tensor-parallel-size=2"], [])
    assert container_of(fleet["Deployment"]["tailrace-engine-stable"])["resources"]["limits"] == {
        "nvidia.com/gpu": 2
    }
    assert settings(fleet, "tailrace-engine-offline").lora_modules == ["sql=my-team/sql"]
    gateway, dispatcher = settings(fleet, "tailrace-gateway"), settings(fleet, "tailrace-dispatcher")
    assert dispatcher.queued_models == ["Qwen/Qwen2.5-7B", "chat", "sql"]
    assert gateway.shared_limits and dispatcher.shared_limits and gateway.workers == 2
    assert gateway.files_url == dispatcher.files_url
    assert gateway.database_url and gateway.database_url == dispatcher.database_url


def test_split_pools_can_reach_each_other_and_queued_work_scales_only_the_decode_pool(helm, settings):
    pools = {"stable": {"role": "decode"}, "canary": {"role": "prefill"}}
    objects = helm.render(FLEET, {"poolDefaults": {"autoscaling": {"enabled": True}}, "pools": pools})
    address = {
        "name": "VLLM_NIXL_SIDE_CHANNEL_HOST",
        "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}},
    }
    for pool, role in {"stable": "decode", "canary": "prefill", "offline": "both"}.items():
        name = f"tailrace-engine-{pool}"
        assert settings(objects, name).role == role
        assert (address in container_of(objects["Deployment"][name])["env"]) == (role != "both")
        triggers = [trigger["name"] for trigger in objects["ScaledObject"][name]["spec"]["triggers"]]
        assert ("backlog" in triggers) == (role != "prefill")


def test_a_pool_can_set_a_default_to_nothing(helm):
    pool = {"replicas": 0, "gpus": 0, "startupSeconds": 3601, "autoscaling": {"enabled": False}}
    defaults = {"autoscaling": {"enabled": True}}
    objects = helm.render(FLEET, {"poolDefaults": defaults, "pools": {"stable": pool}})
    deployment = objects["Deployment"]["tailrace-engine-stable"]
    assert deployment["spec"]["replicas"] == 0
    assert objects["ScaledObject"].keys() == {"tailrace-engine-canary", "tailrace-engine-offline"}
    assert "limits" not in container_of(deployment)["resources"] and "tolerations" not in pod_of(deployment)
    probe = container_of(deployment)["startupProbe"]
    assert (
        3601
        <= probe["periodSeconds"] * probe["failureThreshold"]
        < deployment["spec"]["progressDeadlineSeconds"]
    )


def test_a_secret_reaches_and_restarts_only_those_that_need_it(helm, fleet):
    def restarted_by(secret):
        after = helm.render(FLEET, {"secrets": {secret: {"value": "new-secret"}}})["Deployment"]
        assert "new-secret" not in str(after)
        return {
            container_of(after[name])["name"] for name in after if after[name] != fleet["Deployment"][name]
        }

    assert restarted_by("hfToken") == {"engine"}
    assert restarted_by("apiKey") == restarted_by("routesFile") == {"gateway", "dispatcher"}
    assert restarted_by("adminKey") == restarted_by("pricesFile") == {"gateway"}


def test_gateways_and_dispatchers_get_the_mcp_servers_and_new_ones_need_no_restart(helm, settings, fleet):
    def with_servers(text):
        return helm.render(FLEET, {"secrets": {"mcpServersFile": {"value": text}}})

    objects, names = with_servers("[wiki]"), {"tailrace-gateway", "tailrace-dispatcher"}
    assert {name for name, one in objects["Deployment"].items() if one != fleet["Deployment"][name]} == names
    assert {settings(objects, name).mcp_servers_file.read_text() for name in names} == {"[wiki]"}
    assert with_servers("[mail]")["Deployment"] == objects["Deployment"]


def test_a_gateway_gets_the_options_for_teams_and_new_prices_need_no_restart(helm, settings):
    values = {
        "secrets": {"adminKey": {"value": AWKWARD}, "pricesFile": {"value": "m.input = 1"}},
        "gateway": {
            "options": {"oidc-issuer": "https://127.0.0.1", "oidc-audience": "a", "oidc-team-claim": "c"}
        },
    }
    objects = helm.render(FLEET, values)
    gateway = settings(objects, "tailrace-gateway")
    assert (gateway.admin_key.get_secret_value(), gateway.prices_file.read_text()) == (AWKWARD, "m.input = 1")
    assert (gateway.oidc_issuer, gateway.oidc_audience, gateway.oidc_team_claim) == (
        "https://127.0.0.1",
        "a",
        "c",
    )
    repriced = helm.render(FLEET, values, {"secrets": {"pricesFile": {"value": "m.input = 2"}}})
    assert repriced["Deployment"] == objects["Deployment"]


def test_text_stays_text_and_numbers_keep_their_digits(helm, settings):
    values = {
        "kafka": {"username": "$ConnectionString", "oauthExtensions": ["pool=it's a $(HOME)", "b=c"]},
        "secrets": {"hfToken": {"value": AWKWARD}, "apiKey": {"value": f"a='{'0' * 30}' b=1e3"}},
        "options": {"max-unsent-bytes": 1 << 40},
        "streamOptions": {"shared-limits": False, "request_timeout": 0.5},
        "gateway": {"options": {"allowed-origins": ["*", AWKWARD], "log-format": None}},
        "pod": {"env": {"TAILRACE_KAFKA_OAUTH_SCOPE": AWKWARD, "TAILRACE_MAX_BODY_BYTES": 32_000_000}},
        "pools": {
            "1": {
                "model": "true",
                "servedNames": ["007", AWKWARD],
                "modelVersion": "-1e3",
                "options": {"chat-template": AWKWARD, "override-generation-config": {"stop": [AWKWARD]}},
            }
        },
    }
    objects = helm.render(FLEET, values)
    gateway, engine = settings(objects, "tailrace-gateway"), settings(objects, "tailrace-engine-1")
    assert (gateway.kafka_username, gateway.kafka_oauth_scope) == ("$ConnectionString", AWKWARD)
    assert gateway.kafka_oauth_extension == values["kafka"]["oauthExtensions"]
    assert [key.get_secret_value() for key in gateway.api_key] == [f"a={'0' * 30}", "b=1e3"]
    assert (gateway.max_unsent_bytes, gateway.max_body_bytes) == (1 << 40, 32_000_000)
    assert (gateway.shared_limits, gateway.request_timeout) == (False, 0.5)
    assert (gateway.allowed_origins, gateway.log_format, engine.log_format) == (
        ["*", AWKWARD],
        "text",
        "json",
    )
    assert (engine.model, engine.model_version, engine.served_model_name) == (
        "true",
        "-1e3",
        ["007", AWKWARD],
    )
    assert (engine.chat_template, engine.override_generation_config) == (AWKWARD, {"stop": [AWKWARD]})
    assert Kubelet(helm.folder, objects).secrets["tailrace"]["hfToken"] == AWKWARD


def test_oauth_mutual_tls_and_s3_reach_the_services(helm, settings):
    login = {"oauthTokenUrl": "https://127.0.0.1/token", "oauthClientId": "id"}
    given = ["kafkaOauthClientSecret", "kafkaCertFile", "kafkaKeyFile"]
    values = {
        "kafka": {"securityProtocol": "SASL_SSL", "saslMechanism": "OAUTHBEARER", **login},
        "secrets": {name: {"value": name} for name in given},
        "files": {"url": "s3://bucket/tailrace"},
    }
    one = settings(helm.render(MINIMAL, values), "tailrace-dispatcher")
    assert [one.kafka_oauth_token_url, one.kafka_oauth_client_id] == [*login.values()]
    secret = one.kafka_oauth_client_secret.get_secret_value()
    assert [secret, one.kafka_cert_file.read_text(), one.kafka_key_file.read_text()] == given
    assert one.files_url == "s3://bucket/tailrace"


def pool(name="a", **values):
    return {"pools": {name: {"image": "engine:1", "model": "m", **values}}}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "image is required"),
        ({"kafka": {"brokers": ""}}, "kafka.brokers is required"),
        ({"secrets": {"databaseUrl": None}}, "secrets.databaseUrl is required"),
        ({"secrets": {"databaseUrl": {"value": "sqlite:///a"}}}, "must name PostgreSQL"),
        ({"kafka": {"brokers": "kafka"}}, "kafka.brokers.*match"),
        ({"kafka": {"username": "u"}}, "login needs kafka.securityProtocol"),
        ({"kafka": {"securityProtocol": "SASL_SSL"}}, "SASL needs kafka.username and secrets.kafkaPassword"),
        ({"kafka": {"securityProtocol": "SASL_SSL", "saslMechanism": "OAUTHBEARER"}}, "OAUTHBEARER needs"),
        ({"secrets": {"kafkaCaFile": {"value": "x"}}}, "certificates need kafka.securityProtocol"),
        ({"secrets": {"hfToken": {"secret": "s"}}}, "hfToken.*key"),
        ({"secrets": {"hfToken": {"value": "v", "secret": "s", "key": "k"}}}, "hfToken"),
        ({"files": {"url": "file:///files"}}, "files.url.*s3"),
        ({"files": {"url": "s3://b", "claim": "c"}}, "files.url or files.claim, not both"),
        ({"gateway": {"replica": 3}}, "gateway.*replica"),
        ({"gateway": {"replicas": None}}, "gateway.*replicas"),
        ({"gateway": {"options": {"api_key": "k"}}}, "api-key of gateway is set by secrets.apiKey"),
        ({"gateway": {"options": {"admin-key": "k"}}}, "admin-key of gateway is set by secrets.adminKey"),
        ({"options": {"drain-timeout": 600}}, "drain-timeout of .* is set by drainSeconds"),
        ({"monitoring": {"alerts": True, "disabledAlerts": ["Nope"]}}, "there is no alert Nope"),
        (pool(model=""), "pools.a.model is required"),
        (pool(image=""), "pools.a.image or poolDefaults.image is required"),
        (pool(modelVersion=1.10), "modelVersion.*string"),
        (pool("Qwen3_8B"), "Qwen3_8B"),
        (pool("a" * 50), "has over 63 characters"),
        (pool(autoscaling={"enabled": True}), "pools.a.autoscaling needs monitoring.prometheusUrl"),
        (pool(autoscaling={"enabled": True, "minReplicas": 5}), "minReplicas is above maxReplicas"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_values_name_their_cause(helm, values, message):
    with pytest.raises(HelmError, match=message):
        helm.render(MINIMAL, values)
