import contextlib
import json

import httpx

from tests.harness.waiting import TIMEOUT

KEYS = {"ann": "secret-of-ann", "bob": "secret-of-bob"}


def client(url, name=None):
    headers = {"Authorization": f"Bearer {KEYS[name]}"} if name else {}
    return httpx.Client(base_url=url, headers=headers, timeout=TIMEOUT, trust_env=False)


def chat_body(text, step_ms=0, **fields):
    options = {"text": text, "step_ms": step_ms}
    return {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "engine_options": options,
        **fields,
    }


def chat(http, text, **fields):
    return http.post("/v1/chat/completions", json=chat_body(text, **fields)).raise_for_status().json()


class Inspection:
    """All that /console/streams/{id} says."""

    def __init__(self, http, stream_id):
        response = http.get(f"/console/streams/{stream_id}").raise_for_status()
        self.opened, *news, self.end = map(json.loads, response.content.splitlines())
        self.tokens, self.marks, self.events = (
            [item for line in news for item in line[name]] for name in ("tokens", "marks", "events")
        )

    def raw(self, choice=0):
        return "".join(text for index, _, _, text in self.tokens if index == choice)

    def clean(self, choice=0):
        return "".join(text for index, kind, text in self.events if (index, kind) == (choice, "text"))


@contextlib.contextmanager
def running(http, step_ms=100):
    """The id of a stream that runs until the block ends."""
    body = chat_body(None, step_ms=step_ms, max_tokens=10_000, stream=True)
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        yield response.headers["X-Request-Id"]
