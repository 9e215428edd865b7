"""The outcome of a line, and how each output format writes it."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tailrace_gateway.api import RENDERERS, error_body
from tailrace_gateway.api.common.errors import anthropic_error
from tailrace_gateway.errors import ApiError
from tailrace_runtime.encoding.records import encode
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.results import Head

MAX_ANSWER_BYTES = 64 << 20
_NOT_RUN = {
    "canceled": {"code": "batch_cancelled", "message": "The batch was cancelled before this request ended."},
    "expired": {"code": "batch_expired", "message": "The batch expired before this request ended."},
}


@dataclass(frozen=True, slots=True)
class Answer:
    # These are the result types of Anthropic's batch API.
    kind: Literal["succeeded", "errored", "canceled", "expired"]
    stream_id: str | None = None
    # The JSON of a success.
    body: bytes = b""
    usage: dict[str, int] = field(default_factory=dict)
    error: ApiError | None = None


def failure(error: ApiError, stream_id: str | None = None) -> Answer:
    # The error's traceback would keep the request's body in memory.
    return Answer("errored", stream_id, error=error.with_traceback(None))


def too_large(stream_id: str | None, limit: str) -> Answer:
    message = f"The answer is larger than {limit}. Lower `max_tokens`, `n` or the number of logprobs."
    return failure(ApiError(413, message, code="answer_too_large"), stream_id)


def success(head: Head, choices: Sequence[Iterable[Event]], usage: dict[str, int]) -> Answer:
    body = bytearray()
    for piece in RENDERERS[head.api](head).whole(choices):
        body += piece
        if len(body) > MAX_ANSWER_BYTES:
            return too_large(head.id, f"{MAX_ANSWER_BYTES} bytes")
    return Answer("succeeded", head.id, bytes(body), usage)


def openai_line(name: str, custom_id: str | None, url: str, answer: Answer) -> bytes:
    """Return a line of OpenAI batch output. Its id is derived from `name`, so that a repeat is identical."""
    head = {"id": f"batch_req_{hashlib.sha256(name.encode()).hexdigest()[:32]}", "custom_id": custom_id}
    if answer.kind in _NOT_RUN:
        return encode(head | {"response": None, "error": _NOT_RUN[answer.kind]})
    if error := answer.error:
        body = error_body(url, error)
        response = {"status_code": error.status, "request_id": answer.stream_id, "body": body}
        summary = {"code": error.code or "invalid_request", "message": error.message}
        return encode(head | {"response": response, "error": summary})
    status = _with({"status_code": 200, "request_id": answer.stream_id}, b"body", answer.body)
    return _with(head | {"error": None}, b"response", status)


def anthropic_line(custom_id: str, answer: Answer) -> bytes:
    if answer.error:
        error = anthropic_error(answer.error) | {"request_id": answer.stream_id}
        result = encode({"type": "errored", "error": error})
    elif answer.kind == "succeeded":
        result = _with({"type": "succeeded"}, b"message", answer.body)
    else:
        result = encode({"type": answer.kind})
    return _with({"custom_id": custom_id}, b"result", result)


def _with(fields: dict[str, Any], name: bytes, value: bytes) -> bytes:
    """Encode the fields as JSON, adding one field whose value is JSON already."""
    return b'%b,"%b":%b}' % (encode(fields)[:-1], name, value)
