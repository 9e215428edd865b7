"""Renders clean events as an Anthropic message."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tailrace_gateway.api.common.errors import anthropic_error, event_error
from tailrace_gateway.api.common.wire import encode, json_object, named_event
from tailrace_gateway.types import Renderer
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.results import Head

# Clients drop a thinking block that has no signature. This placeholder is never verified.
SIGNATURE = "dGFpbHJhY2U="

# Each kind of clean event maps to its delta's type and field name.
_DELTAS = {
    "text": (b"text_delta", b"text"),
    "reasoning": (b"thinking_delta", b"thinking"),
    "arguments": (b"input_json_delta", b"partial_json"),
}
_DELTA_START = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":'
)
# Anthropic's schema requires these keys, even when they are null.
_NO_DETAILS = dict.fromkeys(["container", "stop_details"])
_NO_USAGE_DETAILS = dict.fromkeys(
    ["cache_creation", "inference_geo", "output_tokens_details", "server_tool_use", "service_tier"]
)


class MessagesRenderer(Renderer):
    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._shown = {"text", "call"} if head.view.get("hide_reasoning") else {"text", "call", "reasoning"}
        self._index = -1
        # Clean events of this kind are appended to the open block.
        self._kind: str | None = None
        self._before = b""
        self._called = False
        self._prompt_tokens = head.prompt_tokens
        self._stop: dict[str, Any] = {"stop_reason": None, "stop_sequence": None}

    def opening(self) -> bytes:
        # With images, the prompt's token count is not known until the first event.
        return b"" if self.head.view.get("is_measured") else self._start()

    def _start(self) -> bytes:
        return named_event({"type": "message_start", "message": self._message([], None)})

    def keep_alive(self) -> bytes:
        return named_event({"type": "ping"})

    def render(self, choice: int, kind: str, payload: Any) -> bytes:
        if kind == self._kind:
            return b"%b%b}}\n\n" % (self._before, encode(payload))
        if kind in self._shown:
            events = self._close() + self._open(kind, payload)
            return events if kind == "call" else events + self.render(choice, kind, payload)
        if kind == "start" and payload and self.head.view.get("is_measured"):
            self._prompt_tokens = payload.get("prompt_tokens", self._prompt_tokens)
            return self._start()
        if kind == "finish":
            self._stop = self._stop_fields(payload, self._called)
            return self._close()
        if kind == "done":
            delta, usage = self._stop | _NO_DETAILS, self._usage(payload["usage"])
            last = {"type": "message_delta", "delta": delta, "usage": usage}
            return named_event(last) + named_event({"type": "message_stop"})
        if kind == "error":
            return named_event(anthropic_error(event_error(payload), self.head.id))
        return b""

    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        (events,) = choices
        blocks: list[tuple[dict[str, Any], list[str]]] = []
        open_kind, usage, stop = None, None, {}
        for _, kind, payload in events:
            if kind == open_kind:
                _, pieces = blocks[-1]
                pieces.append(payload)
            elif kind in self._shown:
                blocks.append((_block(kind, payload), [] if kind == "call" else [payload]))
                open_kind = "arguments" if kind == "call" else kind
            elif kind == "finish":
                stop = self._stop_fields(payload, any(block["type"] == "tool_use" for block, _ in blocks))
            elif kind in ("done", "error"):
                usage = payload["usage"]
        content = [_filled(block, "".join(pieces)) for block, pieces in blocks]
        yield encode(self._message(content, usage) | stop)

    def _message(self, content: list[dict[str, Any]], usage: dict[str, int] | None) -> dict[str, Any]:
        return {
            "id": self.head.id,
            "type": "message",
            "role": "assistant",
            "model": self.head.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(usage),
            **_NO_DETAILS,
        }

    def _usage(self, usage: dict[str, int] | None) -> dict[str, Any]:
        cached = usage["cached_tokens"] if usage else 0
        return {
            "input_tokens": (usage["prompt_tokens"] if usage else self._prompt_tokens) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage["completion_tokens"] if usage else 0,
            **_NO_USAGE_DETAILS,
        }

    def _stop_fields(self, finish: dict[str, Any], called: bool) -> dict[str, Any]:
        matched = finish.get("stop")
        if isinstance(matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        if finish["reason"] == "content_filter":
            reason = "refusal"
        elif finish["reason"] == "length":
            view = self.head.view
            is_full = view.get("fills_context") or finish["tokens"] < (view.get("max_tokens") or 0)
            reason = (
                "model_context_window_exceeded" if is_full and not finish.get("is_loop") else "max_tokens"
            )
        else:
            reason = "tool_use" if called else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _open(self, kind: str, payload: Any) -> bytes:
        self._index += 1
        if kind == "call":
            self._called = True
        self._kind = "arguments" if kind == "call" else kind
        self._before = _DELTA_START % (self._index, *_DELTAS[self._kind])
        return self._block_event("start", content_block=_block(kind, payload))

    def _close(self) -> bytes:
        kind, self._kind = self._kind, None
        if kind == "reasoning":
            signature = {"type": "signature_delta", "signature": SIGNATURE}
            return self._block_event("delta", delta=signature) + self._block_event("stop")
        return self._block_event("stop") if kind else b""

    def _block_event(self, kind: str, **fields: Any) -> bytes:
        return named_event({"type": f"content_block_{kind}", "index": self._index, **fields})


def _block(kind: str, payload: Any) -> dict[str, Any]:
    if kind == "call":
        call = {"id": payload["id"], "name": payload["name"], "input": {}, "caller": {"type": "direct"}}
        return {"type": "tool_use", **call}
    if kind == "text":
        # `citations` is omitted, because Vercel's AI SDK accepts a list or no field, but not null.
        return {"type": "text", "text": ""}
    return {"type": "thinking", "thinking": "", "signature": ""}


def _filled(block: dict[str, Any], text: str) -> dict[str, Any]:
    if block["type"] == "tool_use":
        # `input` must be an object, so invalid or truncated JSON is wrapped in one.
        value = json_object(text or "{}")
        return block | {"input": {"INVALID_JSON": text} if value is None else value}
    return block | ({"text": text} if block["type"] == "text" else {"thinking": text, "signature": SIGNATURE})
