"""A moderation server that a test controls, and calls to every API."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.integration.api.helpers import (
    ASK,
    CHAT_TIDE,
    CLAUDE_TIDE,
    FLAT_TIDE,
    anthropic_client,
    openai_client,
)

APIS = ("chat", "completions", "responses", "messages")


class Moderator(ThreadingHTTPServer):
    """It flags `rude`, fails on `broken`, and answers about `slow` only once `may_answer` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1/moderations"
        self.texts, self.keys, self.may_answer = [], set(), threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.may_answer.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A caller that has given up is no error."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
        texts = [sent] if isinstance(sent, str) else sent
        self.server.texts += texts
        self.server.keys.add(self.headers["Authorization"])
        if "slow" in "".join(texts):
            self.server.may_answer.wait(120)
        scores = [0.9 if "rude" in text else 0.1 for text in texts]
        results = [{"flagged": score > 0.5, "category_scores": {"Insult": score}} for score in scores]
        self.send_response(500 if "broken" in "".join(texts) else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"results": results}).encode())

    def log_message(self, *_):
        pass


def streamed(url, key, api, text, *, tools=False, **fields):
    """Returns all that an SDK reads, as JSON, and then the id, the content and the finish reason."""
    extra = {"extra_body": {"engine_options": {"text": text}, **fields}, "model": "m"}
    if api == "messages":
        with anthropic_client(url, key) as sdk:
            offered = {"tools": [CLAUDE_TIDE]} if tools else {}
            with sdk.messages.stream(messages=ASK, max_tokens=999, **offered, **extra) as stream:
                events, message = list(stream), stream.get_final_message()
        content = "".join(block.text for block in message.content if block.type == "text")
        ending = message.id, content, message.stop_reason
    elif api == "responses":
        with openai_client(url, key) as sdk:
            events = list(sdk.responses.create(input="Go", stream=True, tools=[FLAT_TIDE] * tools, **extra))
        response = events[-1].response
        reason = response.incomplete_details.reason if response.incomplete_details else response.status
        ending = response.id, response.output_text, reason
    elif api == "chat":
        with openai_client(url, key) as sdk:
            events = list(
                sdk.chat.completions.create(messages=ASK, stream=True, tools=[CHAT_TIDE] * tools, **extra)
            )
        content = "".join(event.choices[0].delta.content or "" for event in events)
        ending = events[0].id, content, events[-1].choices[0].finish_reason
    else:
        with openai_client(url, key) as sdk:
            # The SDK's strict check does not allow a chunk without a finish reason.
            sdk._strict_response_validation = False
            events = list(sdk.completions.create(prompt="Go", stream=True, max_tokens=999, **extra))
        ending = (
            events[0].id,
            "".join(event.choices[0].text for event in events),
            events[-1].choices[0].finish_reason,
        )
    return "\n".join(event.model_dump_json(warnings=False) for event in events), *ending
