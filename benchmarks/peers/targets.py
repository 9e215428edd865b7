"""Starts each system on loopback, and reads what its processes use."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import scripts

HERE = Path(__file__).parent
LOGS = Path(os.environ["PEERS_DIR"], "logs")
_PORTS = itertools.count(21200)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": name,
            "parameters": {"type": "object", "properties": {field: {"type": "string"}}, "required": [field]},
        },
    }
    for name, field in (("get_weather", "city"), ("read_file", "path"))
]


class Target(contextlib.AbstractContextManager):
    """One running system. The role 'engine' stands for the GPU host; every other role is its front."""

    def __init__(self, name, command=None, engines=1, gateways=1, vllm=("vllm",)):
        """With a `command`, it is a build of Tailrace. A peer always has one frontend and one worker."""
        self.name, self.command = name, command
        self.processes, self.folder = {}, tempfile.TemporaryDirectory()
        if command:
            self.start_tailrace(engines, gateways)
        elif name == "vllm":
            self.start_vllm(vllm)
        else:
            {"dynamo": self.start_dynamo, "smg": self.start_smg}[name]()

    def start_dynamo(self):
        self.ports = [21000]
        hosts = (
            "DYN_TCP_RPC_HOST",
            "DYN_SYSTEM_HOST",
            "DYN_TCP_RESPONSE_STREAM_HOST",
            "DYN_EVENT_PLANE_HOST",
        )
        env = dict(
            dict.fromkeys(hosts, "127.0.0.1"),
            DYN_FILE_KV=self.folder.name,
            HOME=self.folder.name,
            DYN_LOG="warn",
        )
        self.spawn(
            "engine",
            [sys.executable, HERE / "worker_dynamo.py"],
            **env,
            DYN_TCP_RPC_PORT="21001",
            DYN_TCP_RESPONSE_STREAM_PORT="21004",
        )
        self.spawn(
            "frontend",
            [
                sys.executable,
                "-m",
                "dynamo.frontend",
                "--http-host",
                "127.0.0.1",
                "--http-port",
                *self.ports,
                "--discovery-backend",
                "file",
                "--request-plane",
                "tcp",
            ],
            **env,
            DYN_TCP_RPC_PORT="21003",
            DYN_TCP_RESPONSE_STREAM_PORT="21002",
        )

    def start_smg(self):
        self.ports = [21100]
        self.spawn("engine", [sys.executable, HERE / "worker_smg.py"])
        time.sleep(2)
        self.spawn(
            "frontend",
            [
                sys.executable,
                "-m",
                "smg.launch_router",
                "--host",
                "127.0.0.1",
                "--port",
                *self.ports,
                "--prometheus-host",
                "127.0.0.1",
                "--prometheus-port",
                21102,
                "--worker-urls",
                "grpc://127.0.0.1:21101",
                "--model-path",
                scripts.MODEL,
                "--tool-call-parser",
                "qwen",
                "--policy",
                "round_robin",
                "--log-level",
                "warn",
                "--max-concurrent-requests",
                4096,
            ],
        )

    def start_vllm(self, command):
        """With no local engine, `vllm serve` is only the API server, and waits for a core to join it."""
        self.ports = [21150]
        self.spawn("engine", [sys.executable, HERE / "worker_vllm.py"])
        self.spawn(
            "frontend",
            [
                *(*command, "serve", scripts.MODEL, "--served-model-name", "m"),
                *("--host", "127.0.0.1", "--port", *self.ports, "--disable-uvicorn-access-log"),
                *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
                *("--data-parallel-size-local", 0),
                *("--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", 21151),
            ],
            VLLM_TARGET_DEVICE="cpu",
            VLLM_HOST_IP="127.0.0.1",
            VLLM_NO_USAGE_STATS="1",
            # Or one of vLLM's libraries starts building GPU tools when it is imported.
            HUMMING_DISABLE_PARALLEL_BUILD="1",
        )

    def start_tailrace(self, engines, gateways):
        """It has as many pipeline workers as gateways."""
        broker_port = next(_PORTS)
        self.ports = [next(_PORTS) for _ in range(gateways)]
        command, kafka = self.command, ["--kafka", f"127.0.0.1:{broker_port}"]
        self.spawn("broker", [*command, "broker", "--port", broker_port, "--data-dir", self.folder.name])
        model = ["--model", scripts.MODEL, "--served-model-name", "m", "--tool-call-parser", "hermes"]
        for number in range(engines):
            self.spawn(f"engine.{number}", [*command, "engine", *kafka, "--engine", "script", *model])
        for number, port in enumerate(self.ports):
            self.spawn(f"pipeline.{number}", [*command, "pipeline", *kafka])
            self.spawn(f"gateway.{number}", [*command, "gateway", *kafka, "--port", port])

    def spawn(self, role, command, **env):
        LOGS.mkdir(exist_ok=True)
        with open(LOGS / f"{self.name}-{role}.log", "w") as log:
            self.processes[role] = subprocess.Popen(
                [*map(str, command)],
                stdout=log,
                stderr=log,
                start_new_session=True,
                env={**os.environ, "HF_HUB_OFFLINE": "1", "NO_COLOR": "1", **env},
            )

    def request(self, kind, length, step_ms, prompt="Hello.", history=()):
        messages = [*history, {"role": "user", "content": f"{prompt} @@{kind}:{length}:{step_ms}@@"}]
        body = {"model": "m", "stream": True, "max_tokens": length + 100, "messages": messages}
        if kind == "tool":
            body["tools"] = TOOLS
        if self.command:
            body["engine_options"] = {"text": scripts.text(kind, length), "step_ms": step_ms}
        return json.dumps(body).encode()

    def by_role(self, read):
        """Adds a figure up over each role's processes, and all their children."""
        sums = Counter()
        for name, process in self.processes.items():
            if process.poll() is not None:
                sys.exit(f"{self.name}'s {name} exited: see {LOGS}")
            root = psutil.Process(process.pid)
            sums[name.partition(".")[0]] += sum(map(read, [root, *root.children(recursive=True)]))
        return sums

    def cpu_seconds(self):
        return self.by_role(lambda process: sum(process.cpu_times()[:4]))

    def megabytes(self):
        return self.by_role(lambda process: process.memory_info().rss >> 20)

    def __exit__(self, *_):
        for process in reversed(self.processes.values()):
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        self.folder.cleanup()
