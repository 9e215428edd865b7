"""Renders clean events as a response and its events, which `sequence_number` numbers from 0."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import orjson

from tailrace_gateway.api.common.choices import token_logprobs
from tailrace_gateway.api.common.errors import event_error
from tailrace_gateway.api.common.moderation import moderation_field
from tailrace_gateway.api.common.wire import encode, named_event
from tailrace_gateway.api.responses.custom_input import CustomInput
from tailrace_gateway.api.responses.items import Item, item_id, output_text
from tailrace_gateway.types import Renderer, WholeRenderer
from tailrace_schemas.records.clean import CANCELLED, Event
from tailrace_schemas.records.results import Head

# Open Responses requires all of these fields on every response.
_ECHO_DEFAULTS: dict[str, Any] = {
    "background": False,
    "store": True,
    "previous_response_id": None,
    "instructions": None,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "reasoning": None,
    "truncation": "disabled",
    "temperature": 1.0,
    "top_p": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "top_logprobs": 0,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "service_tier": "default",
    "metadata": {},
    "safety_identifier": None,
    "prompt_cache_key": None,
}


_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class _Streamed(NamedTuple):
    """The name stem of an item's delta and done events, and the done event's text field."""

    stem: str
    field: str


class _Part(NamedTuple):
    """The name stem of a part's events, their index field, and the item field that lists the parts."""

    stem: str
    index_field: str
    list_field: str


# Reasoning is sent as a summary, the only form that both OpenAI's SDK and Open Responses accept.
_STREAMED = {
    "message": _Streamed("output_text", "text"),
    "reasoning": _Streamed("reasoning_summary_text", "text"),
    "function_call": _Streamed("function_call_arguments", "arguments"),
    "custom_tool_call": _Streamed("custom_tool_call_input", "input"),
}
_PARTS = {
    "message": _Part("content_part", "content_index", "content"),
    "reasoning": _Part("reasoning_summary_part", "summary_index", "summary"),
}


class ResponsesRenderer(Renderer):
    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._echo = _ECHO_DEFAULTS | head.view.get("echo", {})
        self._sequence = 0
        self._status = "queued" if self._echo["background"] else "in_progress"
        self._output: list[Item] = []
        self._why_incomplete: str | None = None
        self._moderated: list[dict[str, Any]] = []
        self._ending: dict[str, Any] = {}
        self._held: list[dict[str, Any]] = []
        # These describe the open item: the kind of clean event that extends it, and its content so far.
        self._kind: str | None = None
        self._item: Item = {}
        self._where: dict[str, Any] = {}
        self._pieces: list[str] = []
        # Logprobs are held until the item ends, and would take ten times the memory if not encoded.
        self._logprobs: list[orjson.Fragment] = []
        self._custom: CustomInput | None = None
        self._template = b""
        self._mcp_call: Item | None = None

    @property
    def output(self) -> list[Item]:
        return self._output

    def opening(self) -> bytes:
        return self._state("created") + self._state(self._status)

    def keep_alive(self) -> bytes:
        """Omit the blank line, which OpenAI's SDK reads as an empty event once it has seen an `id:`."""
        return b": keep-alive\n"

    def render(self, choice: int, kind: str, payload: Any) -> bytes:
        if kind == self._kind:
            return self._delta(self._custom.feed(payload) if self._custom else payload)
        if kind == "text":
            return self._close() + self._open_message() + self._delta(payload)
        if kind == "reasoning":
            if self.head.view.get("hide_reasoning"):
                self._held = []
                return b""
            return self._close() + self._open(kind, {"type": kind, "summary": []}) + self._delta(payload)
        if kind == "call":
            self._held = []
            return self._close() + self._open_call(payload)
        if kind in ("item", "mcp_call"):
            return self._close() + self._add_step(kind, payload)
        if kind == "mcp_result":
            return self._close_mcp_call("failed" if "error" in payload else "completed", payload)
        if kind == "turn":
            is_cut = payload.get("error") or payload.get("finish") in _INCOMPLETE
            return self._close("incomplete" if is_cut else "completed")
        if kind == "logprobs":
            self._held += token_logprobs([entry for entry in payload if entry.get("part", "text") == "text"])
        elif kind == "moderation":
            self._moderated.append(payload)
        elif kind == "start" and self._status == "queued":
            self._status = "in_progress"
            return self._state("in_progress")
        elif kind == "finish" and not self.head.view.get("prewarm"):
            self._why_incomplete = _INCOMPLETE.get(payload["reason"])
            # Agents treat an answer with no items as broken.
            empty = b"" if self._kind or self._output else self._open_message()
            return empty + self._close("incomplete" if self._why_incomplete else "completed")
        elif kind in ("done", "error"):
            return (
                self._close("incomplete") + self._close_mcp_call("incomplete", {}) + self._end(kind, payload)
            )
        return b""

    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        (events,) = choices
        yield encode(self.response_after(events))

    def response_after(self, events: Iterable[Event]) -> dict[str, Any]:
        folded = ResponsesRenderer(self.head)
        for event in events:
            folded.render(*event)
        return folded._response()

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._sequence += 1
        return named_event({"type": f"response.{kind}", "sequence_number": self._sequence - 1, **fields})

    def _state(self, kind: str) -> bytes:
        return self._event(kind, response=self._response())

    def _response(self) -> dict[str, Any]:
        return {
            "id": self.head.id,
            "object": "response",
            "created_at": self.head.created,
            "model": self.head.model,
            "status": self._status,
            "output": self._output,
            **dict.fromkeys(("completed_at", "usage", "error", "incomplete_details")),
            **self._ending,
            **self._echo,
        }

    def _open_message(self) -> bytes:
        return self._open("text", {"type": "message", "role": "assistant", "content": []})

    def _open_call(self, call: dict[str, Any]) -> bytes:
        item = {"type": "function_call", "call_id": call["id"], "name": call["name"]}
        item |= self.head.view.get("calls", {}).get(call["name"], {})
        self._custom = CustomInput() if item["type"] == "custom_tool_call" else None
        return self._open("arguments", item | {_STREAMED[item["type"]].field: ""})

    def _open(self, kind: str, item: Item) -> bytes:
        index, shape = len(self._output), item["type"]
        self._kind, self._pieces, self._logprobs = kind, [], []
        self._item = {"id": item_id(shape, self.head.id, f"o{index}"), **item, "status": "in_progress"}
        self._where = {"item_id": self._item["id"], "output_index": index}
        events = self._event("output_item.added", output_index=index, item=self._item)
        if shape in _PARTS:
            self._where[_PARTS[shape].index_field] = 0
            events += self._event(f"{_PARTS[shape].stem}.added", **self._where, part=self._part(""))
        name = b"response.%b.delta" % _STREAMED[shape].stem.encode()
        fields = self._where | {"logprobs": []} if kind == "text" else self._where
        template = b'event: %b\ndata: {"type":"%b","sequence_number":%%d,%b,"delta":%%b}\n\n'
        self._template = template % (name, name, encode(fields)[1:-1].replace(b"%", b"%%"))
        return events

    def _delta(self, text: str) -> bytes:
        if self._held:
            held, self._held = self._held, []
            if self._kind == "text":
                self._pieces.append(text)
                self._logprobs += [orjson.Fragment(encode(entry)) for entry in held]
                return self._event("output_text.delta", **self._where, logprobs=held, delta=text)
        if not text:
            return b""
        self._pieces.append(text)
        self._sequence += 1
        return self._template % (self._sequence - 1, encode(text))

    def _part(self, text: str) -> dict[str, Any]:
        if self._kind == "text":
            return output_text(text, self._logprobs)
        return {"type": "summary_text", "text": text}

    def _close(self, status: str = "completed") -> bytes:
        if self._kind is None:
            return b""
        held, self._held = self._held, []
        events = self._delta(self._custom.finish()) if self._custom else b""
        item, text = self._item | {"status": status}, "".join(self._pieces)
        stem, field = _STREAMED[item["type"]]
        more: dict[str, Any] = {"logprobs": self._logprobs} if self._kind == "text" else {}
        if "name" in item:
            more["name"] = item["name"]
        events += self._event(f"{stem}.done", **self._where, **{field: text}, **more)
        if layout := _PARTS.get(item["type"]):
            part = self._part(text)
            item[layout.list_field] = [part]
            events += self._event(f"{layout.stem}.done", **self._where, part=part)
        else:
            item[field] = text
        self._kind, self._custom, self._held = None, None, held
        return events + self._add_done(item)

    def _add_step(self, kind: str, payload: Item) -> bytes:
        """Add a run's item that the model has not streamed. Only an MCP call stays open, for its result."""
        index, shape = len(self._output), payload.get("type", kind)
        item = {"id": item_id(shape, self.head.id, f"o{index}"), "type": shape, **payload}
        where = self._where = {"item_id": item["id"], "output_index": index}
        if shape == "mcp_call":
            self._mcp_call = item | {"status": "in_progress", "output": None, "error": None}
            return (
                self._event("output_item.added", output_index=index, item=self._mcp_call | {"arguments": ""})
                + self._event("mcp_call.in_progress", **where)
                + self._event("mcp_call_arguments.delta", **where, delta=item["arguments"])
                + self._event("mcp_call_arguments.done", **where, arguments=item["arguments"])
            )
        events = self._event("output_item.added", output_index=index, item=item)
        if shape == "mcp_list_tools":
            events += self._event("mcp_list_tools.in_progress", **where)
            events += self._event(f"mcp_list_tools.{'failed' if item.get('error') else 'completed'}", **where)
        return events + self._add_done(item)

    def _close_mcp_call(self, status: str, result: dict[str, Any]) -> bytes:
        call, self._mcp_call = self._mcp_call, None
        if call is None:
            return b""
        ended = self._event(f"mcp_call.{'completed' if status == 'completed' else 'failed'}", **self._where)
        return ended + self._add_done(call | result | {"status": status})

    def _add_done(self, item: Item) -> bytes:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _end(self, kind: str, payload: dict[str, Any]) -> bytes:
        self._ending["usage"] = _usage(payload["usage"])
        self._ending |= moderation_field(self.head.view, self._moderated, as_lists=False)
        if kind == "done" and not self._why_incomplete:
            self._status = "completed"
            self._ending["completed_at"] = max(self.head.created, int(payload["t"] / 1000))
        elif kind == "done":
            self._status = "incomplete"
            self._ending["incomplete_details"] = {"reason": self._why_incomplete}
        elif (error := event_error(payload)).code == CANCELLED:
            # There is no `response.cancelled` event, and clients wait for a final event that they know.
            self._status = "cancelled"
            return self._state("incomplete")
        else:
            self._status = "failed"
            code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status)
            self._ending["error"] = {"code": code or "server_error", "message": error.message}
        return self._state(self._status)


class CompactionRenderer(WholeRenderer):
    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        response = ResponsesRenderer(self.head).response_after(*choices)
        fields = {name: response[name] for name in ("id", "created_at", "output", "usage")}
        yield encode(fields | {"object": "response.compaction"})


def _usage(usage: dict[str, int]) -> dict[str, Any]:
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": usage["cached_tokens"], "cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": usage["reasoning_tokens"]},
        "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
    }
