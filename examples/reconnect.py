"""Streams a chat answer, and goes on at the next gateway whenever the connection breaks.

Run it with one or more gateways, and kill the first while it prints:

    python examples/reconnect.py "Tell me a story." http://127.0.0.1:8000 http://127.0.0.1:8001

It needs only the standard library. OPENAI_API_KEY is sent if it is set.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from http.client import HTTPException
from itertools import cycle
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

PATIENCE = 60  # Seconds without an event after which it gives up.


def send(url: str, headers: dict[str, str], body: dict[str, Any] | None = None) -> Any:
    headers = {"Content-Type": "application/json", **headers}
    if key := os.environ.get("OPENAI_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    return urlopen(Request(url, json.dumps(body).encode() if body else None, headers), timeout=30)


def events(response: Any) -> Iterator[dict[str, str]]:
    """An event counts only once its blank line has arrived."""
    fields: dict[str, str] = {}
    for line in response:
        if line == b"\n":
            yield fields
            fields = {}
        elif line.endswith(b"\n"):
            name, _, value = line.decode().rstrip("\n").partition(": ")
            fields[name] = value


def chat(gateways: list[str], body: dict[str, Any]) -> Iterator[str]:
    """The pieces of the answer, each exactly once."""
    stream_id, last, heard = None, "", time.monotonic()
    for gateway in cycle(gateways):
        try:
            if stream_id is None:
                response = send(
                    f"{gateway}/v1/chat/completions", {"Tailrace-Resumable": "true"}, body | {"stream": True}
                )
            else:
                response = send(f"{gateway}/v1/streams/{stream_id}", {"Last-Event-ID": last})
            with response:
                for event in events(response):
                    if event["data"] == "[DONE]":
                        return
                    chunk = json.loads(event["data"])
                    if "error" in chunk:
                        raise RuntimeError(chunk["error"]["message"])
                    # Keep-alives have no id.
                    stream_id, last, heard = chunk["id"], event.get("id", last), time.monotonic()
                    if chunk["choices"] and (text := chunk["choices"][0]["delta"].get("content")):
                        yield text
        except HTTPError as error:
            if error.code < 500 and error.code != 429:
                raise RuntimeError(error.read().decode()) from None
        except (OSError, HTTPException):
            pass
        if time.monotonic() - heard > PATIENCE:
            raise RuntimeError("No gateway answers.")
        time.sleep(0.2)


def main(question: str = "Tell me a story about a lighthouse.", *urls: str) -> None:
    gateways = [url.rstrip("/") for url in urls] or ["http://127.0.0.1:8000"]
    with send(f"{gateways[0]}/v1/models", {}) as response:
        model = json.load(response)["data"][0]["id"]
    body = {"model": model, "messages": [{"role": "user", "content": question}], "max_tokens": 500}
    for piece in chat(gateways, body):
        print(piece, end="", flush=True)
    print()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (OSError, RuntimeError) as error:
        sys.exit(f"reconnect: {error}")
