"""Clean events as a chat completion."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from tailrace_gateway.api.common.choices import ChoicesRenderer, token_logprobs
from tailrace_gateway.api.common.wire import encode
from tailrace_schemas.clean import Event
from tailrace_schemas.results import Head


def _without_reasoning(events: Iterable[Event]) -> Iterator[Event]:
    """And without its logprobs, which come just before it."""
    logprobs: list[Event] = []
    for event in events:
        _, kind, _ = event
        if kind == "logprobs":
            logprobs.append(event)
        elif kind == "reasoning":
            logprobs = []
        elif kind != "jail":
            yield from (*logprobs, event)
            logprobs = []
    yield from logprobs


class ChatRenderer(ChoicesRenderer):
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"
    nothing: ClassVar[dict[str, Any]] = {"delta": {}}

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._hide_reasoning = bool(head.view.get("hide_reasoning"))
        self._before = [b'%b{"index":%d,"delta":{' % (self._start, index) for index in range(head.choices)]
        self._after = b'},"logprobs":null,"finish_reason":null}' + self._end
        self._latest_call: dict[int, int] = {}

    def opening(self) -> bytes:
        return b"".join(before + b'"role":"assistant","content":""' + self._after for before in self._before)

    def render(self, choice: int, kind: str, payload: Any) -> bytes:
        if kind == "text":
            if self._held:
                return self._chunk(choice, {"delta": {"content": payload}})
            return b'%b"content":%b%b' % (self._before[choice], encode(payload), self._after)
        if kind == "reasoning":
            return self._reasoning(choice, payload)
        if kind == "arguments":
            return self._arguments(choice, payload)
        if kind == "call":
            self._latest_call[choice] = payload["index"]
            call = {"index": payload["index"], **_call(payload, "")}
            return self._chunk(choice, {"delta": {"tool_calls": [call]}})
        return self._render_shared(choice, kind, payload)

    def _reasoning(self, choice: int, text: str) -> bytes:
        if self._hide_reasoning:
            self._held.pop(choice, None)
            return b""
        if self._held:
            return self._chunk(choice, {"delta": {"reasoning_content": text, "reasoning": text}})
        data = encode(text)
        return b'%b"reasoning_content":%b,"reasoning":%b%b' % (self._before[choice], data, data, self._after)

    def _arguments(self, choice: int, text: str) -> bytes:
        index = self._latest_call[choice]
        if self._held:
            call = {"index": index, "function": {"arguments": text}}
            return self._chunk(choice, {"delta": {"tool_calls": [call]}})
        template = b'%b"tool_calls":[{"index":%d,"function":{"arguments":%b}}]%b'
        return template % (self._before[choice], index, encode(text), self._after)

    def _logprobs(self, choice: int, entries: list[dict[str, Any]]) -> dict[str, Any]:
        return {"content": token_logprobs(entries, self._token_ids)}

    def _whole_choice(self, index: int, events: Iterable[Event]) -> tuple[dict[str, Any], Any]:
        return super()._whole_choice(index, _without_reasoning(events) if self._hide_reasoning else events)

    def _fold(self, choice: int, events: list[Event]) -> dict[str, Any]:
        text, reasoning = [], []
        calls: list[tuple[dict[str, Any], list[str]]] = []
        for _, kind, payload in events:
            if kind == "text":
                text.append(payload)
            elif kind == "reasoning":
                reasoning.append(payload)
            elif kind == "arguments":
                _, pieces = calls[-1]
                pieces.append(payload)
            elif kind == "call":
                calls.append((payload, []))
        content = "".join(text) if text or not calls else None
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        if reasoning:
            message["reasoning_content"] = message["reasoning"] = "".join(reasoning)
        if calls:
            message["tool_calls"] = [_call(call, "".join(pieces)) for call, pieces in calls]
        return {"message": message}


def _call(call: dict[str, Any], arguments: str) -> dict[str, Any]:
    return {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": arguments}}
