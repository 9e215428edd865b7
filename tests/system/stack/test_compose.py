"""The compose files and Dockerfiles, as far as they can be checked without a Docker engine."""

import json
import re
import subprocess
from contextlib import ExitStack

import pytest

from tailrace.local.broker.config import PROPERTIES
from tailrace.options.parsing import variable
from tests.harness import Broker, Process
from tests.harness.models import SMALL_MODEL
from tests.harness.ports import free_port
from tests.harness.processes import environment
from tests.harness.programs import PATH, needs, program
from tests.integration.dispatch.batches import ended, line, submit, texts
from tests.integration.kinds.samples import EMBEDDER, RERANKER
from tests.system.stack.support import ROOT, SETTINGS, client

GPU = "deploy/compose.gpu.yml"
DOCKERFILES = sorted(ROOT.glob("deploy/Dockerfile*"))
FOR_GATEWAYS = set(
    map(variable, ["admin_key", "prices_file", "oidc_issuer", "oidc_audience", "oidc_team_claim"])
)


@pytest.fixture
def config(tmp_path):
    """The services as compose resolves them, in a project folder without the developer's `.env`."""

    def config(*variations, **variables):
        files = [f"--file={ROOT / name}" for name in ("docker-compose.yml", *variations)]
        command = [
            program("docker-compose"),
            f"--project-directory={tmp_path}",
            *files,
            "config",
            "--format=json",
        ]
        env = environment({"HF_TOKEN": None, **variables})
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)["services"]

    return config


@pytest.mark.parametrize("file", DOCKERFILES, ids=lambda file: file.name)
def test_dockerfiles_pass_the_linter_and_drop_root(file):
    result = subprocess.run([program("hadolint"), file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert re.findall(r"^USER (.*)", file.read_text(), re.MULTILINE) == ["10001"]


def test_images_use_the_versions_that_the_tests_run(config):
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    text = "".join(file.read_text() for file in DOCKERFILES)
    assert {*re.findall(r"uv==\S+", text), "vllm==" + re.search(r"vllm-openai:v(\S+)", text)[1]} <= set(pins)
    kafka = config()["kafka"]["image"].split(":")[1]
    assert f"kafka_2.13:{kafka} " in (ROOT / "cli/tailrace/local/broker/jars.txt").read_text()


@pytest.mark.parametrize("variations", [[], [GPU]], ids=["cpu", "gpu"])
def test_services_are_checked_private_and_scalable(config, variations):
    services = config(*variations)
    for service in services.values():
        assert service["healthcheck"]["test"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
    for name in ("engine", "pipeline", "dispatcher"):
        assert not {"ports", "container_name", "hostname"} & set(services[name])
    assert "ports" not in services["postgres"]
    assert not services["postgres"]["networks"].keys() & services["engine"]["networks"].keys()
    for name, settings in SETTINGS.items():
        given = {key for key in services[name]["environment"] if key.startswith("TAILRACE_")}
        assert given - FOR_GATEWAYS <= set(map(variable, settings.model_fields))
        build = services[name]["build"]
        stages = re.findall(r"^FROM \S+ AS (\S+)", (ROOT / build["dockerfile"]).read_text(), re.MULTILINE)
        assert build.get("target") in (stages or [None])


def test_the_gpu_variation_runs_vllm_with_qwen3(config):
    engine = config(GPU)["engine"]
    assert engine["environment"]["TAILRACE_ENGINE"] == "vllm"
    assert engine["environment"]["TAILRACE_MODEL"].startswith("Qwen/Qwen3")
    assert engine["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_the_rag_profile_adds_two_engines(config):
    services = config(COMPOSE_PROFILES="rag")
    assert services.keys() - config().keys() == {"embedder", "reranker"}
    for name, model in (("embedder", EMBEDDER), ("reranker", RERANKER)):
        assert services[name]["environment"] == services["engine"]["environment"] | {"TAILRACE_MODEL": model}
        assert services[name]["command"] == ["engine"]


def test_a_dot_env_file_sets_options_without_moving_the_containers_ports(config, tmp_path):
    (tmp_path / ".env").write_text("TAILRACE_PORT=8123\nTAILRACE_LANES=3\n")
    gateway = config()["gateway"]
    assert (gateway["ports"][0]["published"], gateway["ports"][0]["target"]) == ("8123", 8000)
    assert (gateway["environment"]["TAILRACE_PORT"], gateway["environment"]["TAILRACE_LANES"]) == (
        "8000",
        "3",
    )


def test_the_options_for_teams_reach_only_the_gateway(config, tmp_path):
    given = dict.fromkeys(FOR_GATEWAYS, "given")
    (tmp_path / ".env").write_text("".join(f"{name}={value}\n" for name, value in given.items()))
    services = config(GPU, COMPOSE_PROFILES="rag", PRICES_FOLDER=tmp_path)
    gateway = services.pop("gateway")
    assert given.items() <= gateway["environment"].items()
    assert {one["target"]: one["source"] for one in gateway["volumes"]}["/prices"] == str(tmp_path)
    assert not any(one.get("environment", {}).get(name) for one in services.values() for name in given)
    assert config(TAILRACE_ADMIN_KEY="shell")["gateway"]["environment"]["TAILRACE_ADMIN_KEY"] == "shell"


def test_only_the_gateway_and_the_dispatcher_mount_the_mcp_servers(config, tmp_path):
    mounts = {
        name: volume["target"]
        for name, service in config(MCP_FOLDER=tmp_path).items()
        for volume in service.get("volumes", ())
        if volume["source"] == str(tmp_path)
    }
    assert mounts == {"gateway": "/mcp", "dispatcher": "/mcp"}


def kafka_properties(service):
    """The image turns KAFKA_NODE_ID into node.id."""
    return {key[6:].lower().replace("_", "."): value for key, value in service["environment"].items()}


def test_every_internal_topic_of_kafka_fits_one_broker(config):
    """Kafka's defaults need three brokers, and without its topic no transaction can begin."""
    needed = {name: "1" for name in PROPERTIES if name.endswith((".replication.factor", ".min.isr"))}
    assert "transaction.state.log.min.isr" in needed
    assert needed.items() <= kafka_properties(config()["kafka"]).items()


def on_this_machine(service, kafka_port):
    """The service with loopback for each host, and free ports in place of its container's own."""
    text = json.dumps(service).replace("0.0.0.0", "127.0.0.1").replace("kafka:9092", "127.0.0.1:9092")
    ports = {"9092": kafka_port, "9093": free_port(), "8000": free_port(), "9400": free_port()}
    return json.loads(re.sub(r"\b(9092|9093|8000|9400)\b", lambda found: str(ports[found[0]]), text))


def is_healthy(service):
    kind, *command = service["healthcheck"]["test"]
    assert kind == "CMD"
    return subprocess.run(command, env=environment({"PATH": PATH}), capture_output=True).returncode == 0


def test_the_services_own_commands_and_environments_serve_a_real_model(config, postgres, tmp_path):
    needs("transformers")
    services, port = config(TAILRACE_MODEL=SMALL_MODEL), free_port()
    kafka = on_this_machine(services["kafka"], port)
    properties = kafka_properties(kafka)
    names = ["engine", "pipeline", "pipeline", "dispatcher", "gateway"]
    replicas = [on_this_machine(services[name], port) for name in names]
    assert not any(map(is_healthy, [kafka, *replicas]))

    with ExitStack() as stack:
        running = [(stack.enter_context(Broker(tmp_path / "kafka", port, properties)), kafka)]
        for number, (name, replica) in enumerate(zip(names, replicas, strict=True)):
            env = {"PATH": PATH, **replica["environment"]}
            if "TAILRACE_FILES_URL" in env:
                assert env["TAILRACE_FILES_URL"] == f"file://{replica['volumes'][0]['target']}"
                env["TAILRACE_FILES_URL"] = (tmp_path / "files").as_uri()
            if url := env.get("TAILRACE_DATABASE_URL"):
                env["TAILRACE_DATABASE_URL"] = url.replace("@postgres:5432", f"@127.0.0.1:{postgres.port}")
            if name != "engine":  # No model files, and no way to fetch them.
                env |= {"HF_HOME": tmp_path / "empty", "HF_HUB_CACHE": None, "HF_HUB_OFFLINE": 1}
            process = Process(["tailrace", *replica["command"]], tmp_path / f"{name}-{number}.log", env)
            running.append((stack.enter_context(process), replica))
        for process, service in running:
            process.wait_until(lambda service=service: is_healthy(service), interval=1)

        with client(f"http://127.0.0.1:{replicas[-1]['ports'][0]['target']}") as sdk:
            question = [{"role": "user", "content": "What is the capital of France?"}]
            body = {"model": SMALL_MODEL, "messages": question, "temperature": 0, "max_tokens": 12}
            answer = sdk.chat.completions.create(**body).choices[0].message.content
            assert "Paris" in answer
            assert texts(sdk, ended(sdk, submit(sdk, [line("a", body=body)]))) == {"a": answer}
