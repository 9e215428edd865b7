"""Lets Codex, Claude Code and the Vercel AI SDK each finish a tool turn against a `script` engine.

    npm install --prefix tests/clients --no-package-lock
    python -m tests.clients.run [NAME ...]

The model calls a tool that reads a note, and the client must send the note's text back and print the answer.
The two agents also open a PNG. They have the settings of docs/clients.md, and an empty home folder.
Codex runs over a WebSocket, over HTTP, and with so low a limit that it has Tailrace compact its history.
"""

import argparse
import asyncio
import base64
import json
import os
import subprocess
import sys
import tempfile
import uuid
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.clients.prompter import SUMMARY, Prompter
from tests.harness import Broker, Stack
from tests.harness.models import make_script_model
from tests.integration.agent_apis.support import answers_begun, prompts

HERE = Path(__file__).parent
MODULES = HERE / "node_modules"
QUESTION = "What does the note say?"
ANSWER = "The note is about the tide."
# The gateway writes these words when it opens one of its own `compaction` items.
OWN_SUMMARY = f"This is a summary of the conversation so far:\n\n{SUMMARY}"
ONE_PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
CODEX_SETTINGS = """
model = "m"
model_provider = "tailrace"
model_context_window = 131072

[model_providers.tailrace]
name = "Tailrace"
base_url = "{url}/v1"
env_key = "TAILRACE_KEY"
wire_api = "responses"
supports_websockets = true
capabilities.remote_compaction = "v2"

[analytics]
enabled = false

[features]
plugins = false
apps = false
"""


class Client(NamedTuple):
    # The (tool, arguments) that the model calls, one a turn. "{home}" stands for the client's folder.
    calls: list
    # Takes the URL and that folder. Returns the command and its environment.
    prepare: object
    uses_socket: bool = False
    compacts: bool = False


def codex(url, home, overrides=()):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_SETTINGS.format(url=url))
    command = [MODULES / ".bin/codex", "exec", "--skip-git-repo-check", QUESTION]
    return [*command, *(f"--config={override}" for override in overrides)], {"TAILRACE_KEY": "unused"}


def claude_code(url, home):
    settings = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "ANTHROPIC_MODEL": "m",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "m",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    # This wrapper works whether or not npm ran the package's install script.
    return ["node", MODULES / "@anthropic-ai/claude-code/cli-wrapper.cjs", "--print", QUESTION], settings


def vercel(provider, mode, url, _home):
    return ["node", HERE / "vercel.js", url, provider, mode], {}


CODEX_CALLS = [("exec_command", {"cmd": "cat note.txt"}), ("view_image", {"path": "{home}/chart.png"})]
NO_SOCKET, LOW_LIMIT = (
    "model_providers.tailrace.supports_websockets=false",
    "model_auto_compact_token_limit=1000",
)
CLIENTS = {
    "codex": Client(CODEX_CALLS, codex, uses_socket=True),
    "codex-http": Client(CODEX_CALLS, partial(codex, overrides=[NO_SOCKET])),
    "codex-compacting": Client(
        CODEX_CALLS, partial(codex, overrides=[LOW_LIMIT]), uses_socket=True, compacts=True
    ),
    "codex-http-compacting": Client(
        CODEX_CALLS, partial(codex, overrides=[NO_SOCKET, LOW_LIMIT]), compacts=True
    ),
    "claude-code": Client(
        [("Read", {"file_path": "{home}/note.txt"}), ("Read", {"file_path": "{home}/chart.png"})], claude_code
    ),
} | {
    f"vercel-{provider}-{mode}": Client([("read", {"path": "note.txt"})], partial(vercel, provider, mode))
    for provider in ("messages", "responses", "chat", "compatible")
    for mode in ("generate", "stream")
}


def lines_for(client, home):
    calls = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in client.calls]
    turns = [f"<tool_call>\n{call.replace('{home}', str(home))}\n</tool_call>" for call in calls]
    return [f"<think>One step at a time.</think>{turn}" for turn in [*turns, ANSWER]]


async def try_client(name, stack, model, home):
    client, note = CLIENTS[name], uuid.uuid4().hex
    home.mkdir()
    (home / "note.txt").write_text(note)
    (home / "chart.png").write_bytes(base64.b64decode(ONE_PIXEL))
    prompter = Prompter(stack.url, lines_for(client, home))
    sockets_before, requests_before = answers_begun(stack)
    async with prompter.serve() as url:
        command, settings = client.prepare(url, home)
        ended = await asyncio.to_thread(
            subprocess.run,
            command,
            cwd=home,
            env={"PATH": os.environ["PATH"], "HOME": str(home), **settings},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
    sockets, requests = answers_begun(stack)
    opened = [one["opened"] for one in stack.values("requests") if "job" in one]
    stream_ids = [one["id"] for one in opened if one["x_request_id"] in prompter.request_ids]
    # These are the prompts that the engine got, which shows what the gateway made of the requests.
    seen = [prompt for stream_id in stream_ids for prompt in prompts(stack, model, stream_id)] or [""]
    checks = {
        "it exits with 0": ended.returncode == 0,
        "it prints the answer": ANSWER in ended.stdout,
        "it sends the note back": any(note in prompt for prompt in seen),
        "it sends the image back": len(client.calls) == 1
        or any("image/" in body for body in prompter.bodies),
        "no request is refused": not prompter.failures,
    }
    if client.uses_socket:
        checks["it uses only WebSockets"] = sockets > sockets_before and requests == requests_before
        checks["it continues a response"] = any(
            '"previous_response_id": "' in body for body in prompter.bodies
        )
    if client.compacts:
        checks["Tailrace's summary replaces the note"] = OWN_SUMMARY in seen[-1] and note not in seen[-1]
    if missed := [check for check, holds in checks.items() if not holds]:
        print(f"{name}: FAILED, expected that {' and '.join(missed)}")
        print(*prompter.failures, ended.stdout, ended.stderr, sep="\n")
        return False
    records = [stack.metrics_record(stream_id) for stream_id in stream_ids]
    print(f"{name}: ok, with prompts of {', '.join(str(one['prompt_tokens']) for one in records)} tokens")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="\n".join(CLIENTS))
    names = parser.parse_args().names or list(CLIENTS)
    if unknown := set(names) - set(CLIENTS):
        parser.error(f"no client is called {', '.join(sorted(unknown))}")
    if not MODULES.exists():
        parser.error("install the clients first: npm install --prefix tests/clients --no-package-lock")
    with (
        tempfile.TemporaryDirectory() as folder,
        Broker(Path(folder, "broker")) as broker,
        Stack(broker.wait_ready(), folder) as stack,
    ):
        stack.add_gateway()
        stack.add_pipeline()
        stack.add_script_engine(model := make_script_model(Path(folder, "model")))
        stack.wait_ready()
        passed = [asyncio.run(try_client(name, stack, model, Path(folder, name))) for name in names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
