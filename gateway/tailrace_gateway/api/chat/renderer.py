"""Renders clean events as a chat completion."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from tailrace_gateway.api.common.choices import LISTS, ChoicesRenderer, token_logprobs
from tailrace_gateway.api.common.wire import encode
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.results import Head


def _not_reasoning(tokens: list[dict[str, Any]], before_reasoning: bool) -> list[dict[str, Any]]:
    """Drop reasoning tokens. The first release stored tokens without `part`; they go with the next event."""
    default_part = "reasoning" if before_reasoning else "other"
    return [token for token in tokens if token.get("part", default_part) != "reasoning"]


def _without_reasoning(events: Iterable[Event]) -> Iterator[Event]:
    """Yield the events without the reasoning text and its tokens."""
    held: list[Event] = []
    for event in events:
        _, kind, _ = event
        if kind in LISTS:
            held.append(event)
        elif kind != "jail":
            for choice, list_kind, tokens in held:
                yield choice, list_kind, _not_reasoning(tokens, kind == "reasoning")
            held = []
            if kind != "reasoning":
                yield event
    yield from held


class ChatRenderer(ChoicesRenderer):
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"
    nothing: ClassVar[dict[str, Any]] = {"delta": {}}

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._hide_reasoning = bool(head.view.get("hide_reasoning"))
        # A request with the legacy `functions` field gets its answer in the legacy format.
        self._is_legacy = bool(head.view.get("function_call"))
        self._after = b'},"logprobs":null,"finish_reason":null}' + self._end
        self._latest_call: dict[int, int] = {}

    def _prepare_chunks(self) -> None:
        super()._prepare_chunks()
        choices = range(self.head.choices)
        self._before = [b'%b{"index":%d,"delta":{' % (self._start, index) for index in choices]
        self._before_text = [before + b'"content":' for before in self._before]

    def _role_chunks(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}}
        first, *others = (self._chunk(choice, role) for choice in range(self.head.choices))
        if prompt_ids := self._prompt_ids(0):
            first = b"%b,%b\n\n" % (first.removesuffix(b"}\n\n"), encode(prompt_ids)[1:])
        return b"".join([first, *others])

    def render(self, choice: int, kind: str, payload: Any) -> bytes:
        if kind == "text":
            if self._held or self._is_detailed:
                return self._chunk(choice, {"delta": {"content": payload}})
            return b"%b%b%b" % (self._before_text[choice], encode(payload), self._after)
        if kind == "reasoning":
            return self._reasoning(choice, payload)
        if kind == "arguments":
            return self._arguments(choice, payload)
        if kind == "call":
            if self._is_legacy:
                return self._chunk(choice, {"delta": {"function_call": _call(payload, "")["function"]}})
            self._latest_call[choice] = payload["index"]
            call = {"index": payload["index"], **_call(payload, "")}
            return self._chunk(choice, {"delta": {"tool_calls": [call]}})
        if kind == "start":
            self._take_start(payload)
            return self._role_chunks()
        events = self._render_shared(choice, kind, payload)
        if self._hide_reasoning and kind in LISTS:
            self._held[choice] = _not_reasoning(self._held[choice], before_reasoning=False)
        return events

    def _reasoning(self, choice: int, text: str) -> bytes:
        if self._hide_reasoning:
            if others := _not_reasoning(self._held.pop(choice, []), before_reasoning=True):
                self._held[choice] = others
            return b""
        if self._held or self._is_detailed:
            return self._chunk(choice, {"delta": {"reasoning_content": text, "reasoning": text}})
        data = encode(text)
        return b'%b"reasoning_content":%b,"reasoning":%b%b' % (self._before[choice], data, data, self._after)

    def _arguments(self, choice: int, text: str) -> bytes:
        if self._is_legacy:
            return self._chunk(choice, {"delta": {"function_call": {"arguments": text}}})
        index = self._latest_call[choice]
        if self._held or self._is_detailed:
            call = {"index": index, "function": {"arguments": text}}
            return self._chunk(choice, {"delta": {"tool_calls": [call]}})
        template = b'%b"tool_calls":[{"index":%d,"function":{"arguments":%b}}]%b'
        return template % (self._before[choice], index, encode(text), self._after)

    def _about_all_choices(self, first_choice: Iterable[Event]) -> dict[str, Any]:
        return self._prompt_ids(0) | self._prompt_logprobs(first_choice)

    def _finish_reason(self, reason: str) -> str:
        return "function_call" if self._is_legacy and reason == "tool_calls" else reason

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
        tool_calls = [_call(call, "".join(pieces)) for call, pieces in calls]
        if tool_calls and self._is_legacy:
            message["function_call"] = tool_calls[0]["function"]
        elif tool_calls:
            message["tool_calls"] = tool_calls
        return {"message": message}


def _call(call: dict[str, Any], arguments: str) -> dict[str, Any]:
    return {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": arguments}}
