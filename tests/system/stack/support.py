"""What the tests of starting and deploying share."""

import os
import re
import signal
from pathlib import Path

from openai import OpenAI

from tailrace.local.children import TAILRACE
from tailrace_runtime.service.settings import (
    DispatcherSettings,
    EngineSettings,
    GatewaySettings,
    PipelineSettings,
)
from tests.harness import Service
from tests.harness.ports import free_port

ROOT = Path(__file__).resolve().parents[3]
SETTINGS = {
    "gateway": GatewaySettings,
    "pipeline": PipelineSettings,
    "engine": EngineSettings,
    "dispatcher": DispatcherSettings,
}


def client(url, api_key="x"):
    return OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, timeout=120)


def ask(url, text="It works.", api_key="x"):
    """Has the `script` engine say a text, and returns the completion."""
    with client(url, api_key) as openai:
        return openai.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": "Hi"}],
            extra_body={"engine_options": {"text": text}},
        )


def assert_serves(url, api_key="x"):
    assert (
        ask(url, "Through Kafka and back.", api_key).choices[0].message.content == "Through Kafka and back."
    )


class Up(Service):
    """`tailrace up` on a free port."""

    def __init__(self, folder, *flags, command=TAILRACE, env=None):
        port, self._starts = free_port(), 1
        super().__init__([*command, "up", "--port", port, *flags], folder / f"up-{port}.log", port, env)

    def is_ready(self):
        return self.log.count("Ctrl-C stops it") == self._starts

    def restart(self):
        self._starts += 1
        return super().restart()

    def interrupt(self):
        """Sends Ctrl-C as a terminal does, and returns the exit code."""
        os.killpg(self.pid, signal.SIGINT)
        return self.wait()

    def pids(self, name):
        """Of each start of a child that got ready."""
        return [int(pid) for pid in re.findall(rf"The {name} is ready \(pid (\d+)", self.log)]
