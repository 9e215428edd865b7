"""The upstream back end against a stand-in for the faults that a real server will not show on demand."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tailrace_agents.backends import upstream
from tailrace_agents.backends.base import Refusal
from tailrace_agents.model_files import load_card, served_names
from tailrace_agents.model_files.versions import adapter_versions, model_version
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.job import Constraint
from tests.harness import wait_for
from tests.harness.ports import free_port
from tests.integration.engines.driver import Driver

TOKEN = {"choices": [{"text": " Hm", "token_ids": [9], "finish_reason": None}]}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, status):
        self.send_response(status if self.headers["Authorization"] == "Bearer secret" else 401)
        self.end_headers()

    def do_GET(self):
        self.begin(200)
        if self.path == "/metrics":
            self.server.polls += 1
            self.wfile.write(f"vllm:kv_cache_usage_perc{{}} {next(self.server.cache_usage)}\n".encode())
            self.wfile.write(self.server.info.encode())
        else:
            self.wfile.write(json.dumps({"data": self.server.models}).encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.begin(self.server.status)
        if self.server.events is None:
            self.rfile.read()  # Silent until the client leaves.
        for event in self.server.events or ():
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


@pytest.fixture
def server(script_model):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models = [{"id": name, "root": str(script_model), "max_model_len": 300} for name in ("a", "b")]
        server.status, server.events, server.polls, server.cache_usage = 200, [], 0, itertools.repeat(0)
        server.info = ""
        url = f"127.0.0.1:{server.server_port}"
        server.options = {"engine": "upstream", "upstream_url": url, "upstream_api_key": "secret"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def engine(server, monkeypatch):
    monkeypatch.setattr(upstream, "_WATCH_SECONDS", 0.02)
    with Driver(**server.options) as driver:
        yield driver


def test_an_abort_that_nobody_asked_for_moves_the_stream(server, engine):
    server.events = [TOKEN, {"choices": [{"token_ids": [], "finish_reason": "abort"}]}]
    (generation,) = engine.add(engine.make([5]))
    assert "shutting down" in str(wait_for(lambda: engine.crash))
    assert engine.heard[generation].failure is None


def test_names_and_length_come_from_the_server(server):
    settings = EngineSettings(**server.options)
    assert (served_names(settings), load_card(settings).max_model_len) == (["a", "b"], 300)
    ours = EngineSettings(**server.options, served_model_name=["ours"], max_model_len=100)
    assert (served_names(ours), load_card(ours).max_model_len) == (["ours"], 100)


def test_model_files_that_are_on_the_servers_machine(server, script_model):
    server.models = [{"id": "a", "root": "/their/disk", "max_model_len": 300}]
    with pytest.raises(UserError, match="give --model"):
        load_card(EngineSettings(**server.options))
    assert load_card(EngineSettings(**server.options, model=str(script_model))).max_model_len == 300


def test_the_version_covers_what_is_known_of_the_servers_types_and_adapters(server):
    def version(cache_dtype, **options):
        server.info = f'vllm:cache_config_info{{block_size="16",cache_dtype="{cache_dtype}"}} 1.0\n'
        with Driver(**server.options, **options) as engine:
            return model_version(engine.backend.settings, engine.backend.load_options)

    def adapter_version(path):
        server.models[2:] = [{"id": "tuned", "parent": "a", "root": path}]
        return adapter_versions(EngineSettings(**server.options), "base")["tuned"]

    assert version("auto") == server.models[0]["root"] != version("fp8") == version("fp8_e4m3")
    assert version("auto") != version("auto", dtype="half") == version("float16", dtype="float16")
    assert adapter_version("/adapters/1") != adapter_version("/adapters/2")


def test_the_servers_max_loras_is_learned_once_it_tells(server, monkeypatch):
    monkeypatch.setattr(upstream, "_WATCH_SECONDS", 0.02)
    server.models += [{"id": name, "parent": "a", "root": name} for name in ("sql", "support")]
    with Driver(**server.options) as engine:
        assert engine.backend.adapter_slots is None
        server.info = 'vllm:lora_requests_info{max_lora="3",running_lora_adapters="sql,support"} 1.7e+09\n'
        assert wait_for(lambda: engine.backend.adapter_slots) == 3


def test_a_wrong_address_or_key(server):
    for wrong, message in [
        ({"upstream_api_key": "guess"}, "401 for /v1/models: check --upstream-api-key"),
        ({"upstream_url": f"127.0.0.1:{free_port()}"}, "Cannot reach the upstream"),
        ({"upstream_url": "127.0.0.1:port"}, "must look like"),
    ]:
        with pytest.raises(UserError, match=message):
            load_card(EngineSettings(**server.options | wrong))


@pytest.mark.parametrize(("theirs", "ours"), [(404, 502), (429, 429), (500, 502)])
def test_its_errors_are_not_blamed_on_the_client(server, engine, theirs, ours):
    server.status = theirs
    try:
        failure = engine.finish(*engine.add(engine.make([5]))).failure
    except Refusal as refusal:
        failure = refusal.failure
    assert failure.status == ours


@pytest.mark.parametrize(
    "ending", [[], [{"error": {"message": "Broke.", "code": 500}}]], ids=["cut", "error"]
)
def test_a_stream_that_a_live_server_breaks_off_fails(server, engine, ending):
    server.events = [TOKEN, *ending]
    heard = engine.finish(*engine.add(engine.make([5])))
    assert (heard.tokens, heard.reason, heard.failure.status) == ([9], None, 502)


def test_a_server_that_ignores_grammars_is_found_out(server, engine):
    server.events = [TOKEN]
    with pytest.raises(Refusal, match="does not enforce grammars"):
        engine.run([5], constraint=Constraint(choice=["yes"]))


def test_a_server_without_our_scheduler_is_found_out_and_gets_only_grammars_that_can_restart(
    server, engine, caplog
):
    # It answers both probes with the whole text.
    server.events = [
        {"choices": [{"text": "tailrace 7 obeys", "token_ids": [9, 2], "finish_reason": "stop"}]}
    ]
    constraint = Constraint(choice=["yes sir"])
    assert engine.run([5], constraint=constraint).reason == "stop"
    assert "--scheduler-cls tailrace_agents.backends.vllm_scheduler.create" in caplog.text
    assert not engine.backend.can_pause(*engine.make([5], constraint=constraint))
    with pytest.raises(Refusal, match="midway") as refused:
        engine.run([5], constraint=constraint, generated=engine.encode("yes"))
    assert refused.value.failure.code == "engine_lost"


def test_silence_is_progress_only_while_the_metrics_move(server, engine, monkeypatch):
    monkeypatch.setattr(upstream, "_VERDICT_SECONDS", 0.01)
    server.events = None
    engine.add(engine.make([5]))
    wait_for(lambda: server.polls > 3)
    assert engine.signs_of_life == 0
    server.cache_usage = itertools.count()
    wait_for(lambda: engine.signs_of_life)
