"""`tailrace up`: Kafka and one of each service, as supervised processes."""

import argparse
import asyncio
import http.client
import json
import os
import shlex
import signal
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field, SecretStr

from tailrace.analytics.log import connect
from tailrace.local.broker.data import files_for_prefix, folder_for_port
from tailrace.local.broker.launch import java_command
from tailrace.local.broker.settings import EmbeddedSettings
from tailrace.local.children import TAILRACE, TemporaryFolder
from tailrace.local.ports import free_port, is_listening, require_free
from tailrace.local.supervisor import Child, StartFailed, Supervisor, say
from tailrace.options.parsing import add_options, as_environment, read_options
from tailrace.options.vllm_flags import translate
from tailrace_agents.backends import choose_backend
from tailrace_agents.model_files.folders import ModelSource, read_json
from tailrace_agents.model_files.pooling import POOLING_FILES, read_pooler
from tailrace_gateway.api.mcp.servers import read_servers
from tailrace_gateway.routing.routes import read_routes
from tailrace_gateway.teams.prices import read_prices
from tailrace_runtime.database.connection import SQLITE
from tailrace_runtime.database.identity import cluster_folder, database_url
from tailrace_runtime.errors import UserError
from tailrace_runtime.guards.file import read_guards
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.scanning import with_kafka_timeout
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.service.folders import make_private
from tailrace_runtime.service.settings import (
    DispatcherSettings,
    EngineSettings,
    GatewaySettings,
    PipelineSettings,
    Settings,
)

LOOPBACK = "127.0.0.1"
USER_ERROR_STATUS = 2
_HELLO = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 64, "stream": True}
_EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("/v1/chat/completions", _HELLO),
    "embed": ("/v1/embeddings", {"input": "Hello."}),
    "score": ("/v1/rerank", {"query": "What is a weir?", "documents": ["A mill.", "A low dam."]}),
    "classify": ("/v1/moderations", {"input": "Hello."}),
}
# The embedded broker may have a long log to recover. If it fails, the supervisor notices.
EMBEDDED_KAFKA_WAIT = 3600
OWN_KAFKA_WAIT = 5
QUICK_GRACE = 2
CLEAN_EXIT_GRACE = 10


class UpSettings(EmbeddedSettings):
    kafka: str | None = Field(
        default=None, description="Your own brokers, as HOST:PORT[,HOST:PORT] (default: an embedded Kafka)."
    )
    kafka_wait: float | None = Field(
        default=None, gt=0, description=f"Seconds to wait for your own brokers (default: {OWN_KAFKA_WAIT})."
    )


_MODELS = (GatewaySettings, DispatcherSettings, EngineSettings, PipelineSettings, UpSettings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, *_MODELS, skip={"status_host", "status_port"})


def translate_flags(words: list[str]) -> list[str]:
    return translate(words, _MODELS)


def run(args: argparse.Namespace) -> int:
    up, engine = read_options(UpSettings, args), read_options(EngineSettings, args)
    gateway, pipeline = read_options(GatewaySettings, args), read_options(PipelineSettings, args)
    dispatcher = read_options(DispatcherSettings, args)
    if engine.role == "prefill":
        raise UserError("`up` runs one engine, and a prefill engine answers nothing. Use `tailrace engine`.")
    if gateway.guards_file:
        read_guards(gateway.guards_file)
    if gateway.routes_file:
        read_routes(gateway.routes_file)
    if gateway.prices_file:
        read_prices(gateway.prices_file)
    if gateway.mcp_servers_file:
        read_servers(gateway.mcp_servers_file)
    chosen_port = gateway.port
    gateway = gateway.model_copy(update={"port": chosen_port or free_port()})
    require_free(gateway.host, gateway.port)
    backend, _ = choose_backend(engine)
    cluster = _check_kafka(up, gateway)
    if os.environ.get("VLLM_API_KEY") and not gateway.asks_for_keys:
        say("VLLM_API_KEY is not read, so no key is asked for. Set TAILRACE_API_KEY.")

    with ExitStack() as at_exit:
        scratch = at_exit.enter_context(closing(TemporaryFolder())).path if up.temporary else None
        data_dir = scratch or _data_dir(up, chosen_port)
        brokers, kafka = _kafka(up, data_dir)
        files_url = gateway.files_url or _files_url(data_dir, cluster)
        database = {"database_url": gateway.database_url or _database_url(data_dir, gateway.prefix)}
        both = database | {"files_url": files_url}
        gateway, dispatcher = gateway.model_copy(update=both), dispatcher.model_copy(update=both)
        pipeline = pipeline.model_copy(update=database)
        workers = {"pipeline": pipeline, "engine": engine, "dispatcher": dispatcher}
        supervisor = Supervisor([*brokers, *_services(workers, gateway, kafka)])
        say(f"Starting {engine.model} on the {backend} engine")
        where = _where_data_is(up, data_dir, files_url)
        try:
            supervisor.run(on_ready=lambda: print(_welcome(engine, gateway, kafka[1], where), flush=True))
            say("Stopping")
        except StartFailed as failure:
            if failure.code == USER_ERROR_STATUS:  # The child has printed the reason.
                return failure.code
            say(f"tailrace up: {failure}")
            return 1
        finally:
            _stop(supervisor, gateway.drain_timeout, data_is_kept=not up.temporary)
    return 0


def _check_kafka(up: UpSettings, settings: GatewaySettings) -> Cluster | None:
    """Check the user's own Kafka here, so that a problem is reported once and not by every service."""
    if up.kafka and up.temporary:
        raise UserError(
            "--temporary is for the embedded Kafka. Yours would remember a database that is gone."
        )
    if up.kafka:
        short_wait = settings.model_copy(update={"kafka_wait": up.kafka_wait or OWN_KAFKA_WAIT})
        return asyncio.run(_reach(short_wait, has_folder=bool(up.data_dir)))
    if settings.kafka_security_protocol != "PLAINTEXT":
        raise UserError(
            "--kafka-security-protocol needs --kafka: the embedded Kafka is plaintext, on loopback."
        )
    return None


async def _reach(settings: GatewaySettings, *, has_folder: bool) -> Cluster:
    async with connect(settings, Topic, create=True) as cluster:
        if not has_folder:
            registry = Registry(cluster, Writer(cluster))
            await with_kafka_timeout(cluster, registry.refresh())
            database_url(settings, cluster, registry)
        return cluster


def _data_dir(up: UpSettings, port: int) -> Path | None:
    """Return the data folder. With the user's own Kafka, there is none by default."""
    if up.data_dir:
        return make_private(up.data_dir.absolute())
    return None if up.kafka else folder_for_port("up", port)


def _kafka(up: UpSettings, data_dir: Path | None) -> tuple[list[Child], list[str]]:
    """Return the broker to run, if any, and the flags with which services find Kafka."""
    if up.kafka:
        return [], ["--kafka", up.kafka]
    # Downloads come first, or the services would spend that time reporting that Kafka is out of reach.
    java_command(up.maven_mirror, up.conda_mirror)
    port = free_port()
    command = [*TAILRACE, "broker", "--port", str(port), "--data-dir", str(data_dir), "--no-temporary"]
    broker = Child("broker", command, os.environ | as_environment(up), partial(is_listening, LOOPBACK, port))
    return [broker], ["--kafka", f"{LOOPBACK}:{port}", "--kafka-wait", str(EMBEDDED_KAFKA_WAIT)]


def _files_url(data_dir: Path | None, cluster: Cluster | None) -> str:
    """Return the URL of a file store that lasts as long as the cluster."""
    if data_dir:
        return (data_dir / "files").resolve().as_uri()
    assert cluster is not None
    if cluster.retired:
        # Earlier releases had one folder for each prefix.
        return files_for_prefix(cluster.settings.prefix).resolve().as_uri()
    return (cluster_folder(cluster) / "files").resolve().as_uri()


def _database_url(data_dir: Path | None, prefix: str) -> SecretStr | None:
    return SecretStr(f"{SQLITE}{data_dir / prefix}.sqlite") if data_dir else None


def _where_data_is(up: UpSettings, data_dir: Path | None, files_url: str) -> str:
    if up.temporary:
        return f"Its data is in {data_dir}, which is removed at exit."
    return f"Its files are kept at {files_url}" if up.kafka else f"Its data is kept in {data_dir}"


def _services(workers: Mapping[str, Settings], gateway: GatewaySettings, kafka: list[str]) -> list[Child]:
    children = []
    for name, settings in {**workers, "gateway": gateway}.items():
        if name == "gateway":
            host, port = _reachable(gateway.host), gateway.port
            listen = ["--port", str(port)]
        else:
            host, port = LOOPBACK, free_port()
            listen = ["--status-host", host, "--status-port", str(port)]
        env = os.environ | as_environment(settings)
        children.append(Child(name, [*TAILRACE, name, *kafka, *listen], env, partial(_is_ready, host, port)))
    return children


def _reachable(host: str) -> str:
    return {"": LOOPBACK, "0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)


def _is_ready(host: str, port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=1)) as connection:
            connection.request("GET", "/ready")
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False


def _task(engine: EngineSettings) -> str:
    """Read the model's task from files that the engine has fetched. Upstream files may be out of reach."""
    if engine.engine == "upstream" or "://" in engine.model:
        return "generate"
    folder = ModelSource.of_model(engine).fetch(["config.json", *POOLING_FILES])
    pooler = read_pooler(folder, read_json(folder / "config.json"), engine)
    return pooler.task if pooler else "generate"


def _welcome(engine: EngineSettings, gateway: GatewaySettings, kafka: str, where: str) -> str:
    host = _reachable(gateway.host)
    url = f"http://[{host}]:{gateway.port}" if ":" in host else f"http://{host}:{gateway.port}"
    path, fields = _EXAMPLES[_task(engine)]
    body = {"model": (engine.served_model_name or [engine.model])[0], **fields}
    endpoint = shlex.quote(url + path)
    key = ' -H "Authorization: Bearer $API_KEY"' if gateway.asks_for_keys else ""
    curl = f"curl -N {endpoint}{key} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
    ready = f"Tailrace is ready at {url}, with Kafka at {kafka}."
    return f"\n{ready} Try:\n\n  {curl}\n\n{where}\nCtrl-C stops it."


def _stop(supervisor: Supervisor, drain_timeout: float, *, data_is_kept: bool) -> None:
    """Stop the children. Only SIGTERM drains streams: otherwise a person is waiting, or the start failed."""
    if supervisor.signals[:1] == [signal.SIGTERM]:
        supervisor.stop(["gateway", "dispatcher"], drain_timeout + QUICK_GRACE)
        supervisor.stop(["engine"], CLEAN_EXIT_GRACE)
        supervisor.stop(["pipeline"], CLEAN_EXIT_GRACE)
    else:
        supervisor.stop(
            ["gateway", "dispatcher", "engine", "pipeline"], QUICK_GRACE if supervisor.signals else 0
        )
    supervisor.stop(["broker"], CLEAN_EXIT_GRACE if data_is_kept else 0)
