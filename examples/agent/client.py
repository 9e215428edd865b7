"""Starts a background response that calls an MCP tool, and follows it. See docs/guides/run-agents.md."""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

PATIENCE_S = 120

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="What is the weather in Paris?")
parser.add_argument("--url", default="http://127.0.0.1:8000")
args = parser.parse_args()


def send(path: str, body: dict[str, Any] | None = None) -> HTTPResponse:
    key = os.environ.get("OPENAI_API_KEY", "none")
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    data = json.dumps(body).encode() if body else None
    return urlopen(Request(f"{args.url}/v1{path}", data, headers), timeout=60)


def follow(response_id: str) -> Iterator[dict[str, Any]]:
    """Yield each event once. When the connection breaks, ask for those after the last."""
    after, failures = "", 0
    while failures < PATIENCE_S:
        try:
            with send(f"/responses/{response_id}?stream=true{after}") as lines:
                for line in lines:
                    if line.startswith(b"data: {") and line.endswith(b"\n"):
                        event = json.loads(line[6:])
                        after, failures = f"&starting_after={event['sequence_number']}", 0
                        yield event
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError) and error.code < 500:
                raise
        if not failures:
            print("The connection broke. Trying again.")
        failures += 1
        time.sleep(1)
    sys.exit("The gateway did not come back.")


def describe(item: dict[str, Any]) -> str:
    if item["type"] == "mcp_list_tools":
        return f"The server lists {item.get('error') or [tool['name'] for tool in item['tools']]!r}"
    if item["type"] == "mcp_call":
        return f"{item['name']} with {item['arguments']!r} gives {item.get('error') or item['output']!r}"
    return f"The model says {''.join(part.get('text', '') for part in item.get('content', []))!r}"


def main() -> None:
    request = {
        "model": json.load(send("/models"))["data"][0]["id"],
        "input": args.question,
        "tools": [{"type": "mcp", "server_label": "weather", "require_approval": "never"}],
        # The default model is too small to decide on a call by itself. This demands only the first.
        "tool_choice": "required",
        "temperature": 0,
        "max_output_tokens": 150,
        "background": True,
    }
    response_id = json.load(send("/responses", request))["id"]
    print(f"Started {response_id}")
    for event in follow(response_id):
        number, response = event["sequence_number"], event.get("response", {})
        if event["type"] == "response.mcp_call.in_progress":
            print(f"{number:3} A call has begun. Kill a process now.")
        elif event["type"] == "response.output_item.done":
            print(f"{number:3} {describe(event['item'])}")
        elif response.get("status") not in (None, "queued", "in_progress"):
            print(f"{number:3} The response is {response['status']}.")
            sys.exit(response["error"] and response["error"]["message"])


try:
    main()
except HTTPError as error:
    sys.exit(f"{error.code}: {error.read().decode()}")
except OSError as error:
    sys.exit(f"Cannot reach {args.url}: {error}")
