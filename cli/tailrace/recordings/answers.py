"""Renders a stream's events as an answer, as SSE, or as a diff against other events."""

import difflib
import json
from collections.abc import Iterator
from typing import Any

from tailrace.recordings.format import Recording
from tailrace_pipeline.text import fold
from tailrace_runtime.encoding.records import BadRecord
from tailrace_schemas.records.clean import TERMINAL, Event
from tailrace_schemas.records.job import unpack_floats

_ONE_CHOICE_APIS = ("responses", "messages")


def answer(recording: Recording, events: list[Event]) -> dict[str, Any]:
    """Return the first choice as `tailrace parse` prints it, plus the id, choices, usage and any error."""
    choices = [_fold(own) for own in _by_choice(recording, events)]
    whole = {"id": recording.opened.id, **choices[0]}
    if len(choices) > 1:
        whole["choices"] = choices
    for _, kind, payload in events[-1:]:
        if kind in TERMINAL:
            whole["usage"] = payload["usage"]
        if kind == "error":
            whole["error"] = {"code": payload["code"], "message": payload["message"]}
    return whole


def answer_lines(recording: Recording, events: list[Event]) -> Iterator[str]:
    whole = answer(recording, events)
    for index, choice in enumerate(whole.get("choices", [whole])):
        if "choices" in whole:
            yield f"[choice {index}]"
        if choice["reasoning"]:
            yield from ("[reasoning]", choice["reasoning"], "[end of reasoning]")
        if choice["content"]:
            yield choice["content"]
        yield from (f"[call {call['name']}] {call['arguments']}" for call in choice["tool_calls"])
        if "pooled" in choice:
            yield f"[pooled] {quote(choice['pooled'])}"
        if choice["finish_reason"]:
            yield f"[finish: {choice['finish_reason']}]"
    if error := whole.get("error"):
        yield f"[{error['code']}: {error['message']}]"


def sse(recording: Recording, events: list[Event], api: str | None) -> bytes:
    """Render the SSE as the gateway writes it, without keep-alives."""
    # Importing the gateway takes longer than most replays.
    from tailrace_gateway.api import RENDERERS

    head = recording.head(api)
    if head.api in _ONE_CHOICE_APIS:
        events = [event for event in events if event[0] == 0]
    try:
        renderer = RENDERERS[head.api](head)
        data = renderer.opening() + renderer.render_all(events)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise BadRecord(f"the stream cannot be rendered for the API {head.api!r:.40} ({error!r})") from None
    if recording.resumable and head.api == recording.opened.api:
        return b"".join(b"id: %d\n%s\n\n" % pair for pair in enumerate(data.split(b"\n\n")[:-1]))
    return data


def facts(recording: Recording, events: list[Event], *, call_ids: bool) -> list[str]:
    """Return what a client sees in the events, one line per fact, regardless of how the text was chunked."""
    lines = []
    for index, own in enumerate(_by_choice(recording, events)):
        folded, name = _fold(own), f"choice {index}"
        for part in ("reasoning", "content"):
            lines += [f"{name} {part}: {quote(line)}" for line in folded[part].splitlines(keepends=True)]
        for call in folded["tool_calls"]:
            lines.append(f"{name} call {quote(call['name'])}: {quote(call['arguments'])}")
        for _, kind, payload in own:
            if kind == "logprobs":
                # A recording of the first release does not say which part a token wrote.
                tokens = ({key: value for key, value in token.items() if key != "part"} for token in payload)
                lines += [f"{name} logprobs: {quote(token)}" for token in tokens]
            elif kind in ("pooled", "prompt"):
                lines.append(f"{name} {kind}: {quote(payload)}")
            elif kind == "call" and call_ids:
                lines.append(f"{name} call id: {quote(payload['id'])}")
        ends = (payload for _, kind, payload in own if kind == "finish")
        lines += [f"{name} finish: {quote({key: end[key] for key in ('reason', 'stop')})}" for end in ends]
    whole = answer(recording, events)
    lines += [f"{name}: {number}" for name, number in sorted(whole.get("usage", {}).items())]
    return lines + ([f"error: {quote(whole['error']['code'])}"] if "error" in whole else [])


def difference(recorded: list[str], replayed: list[str], name: str) -> list[str]:
    if recorded == replayed:
        return []
    return list(difflib.unified_diff(recorded, replayed, f"{name} recorded", f"{name} replayed", lineterm=""))


def quote(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _by_choice(recording: Recording, events: list[Event]) -> list[list[Event]]:
    choices: list[list[Event]] = [[] for _ in range(recording.opened.choices)]
    for event in events:
        choices[event[0]].append(event)
    return choices


def _fold(events: list[Event]) -> dict[str, Any]:
    reason = next((payload["reason"] for _, kind, payload in events if kind == "finish"), None)
    folded = fold((event[1:] for event in events), reason)
    if pooled := next((payload for _, kind, payload in events if kind == "pooled"), None):
        folded["pooled"] = unpack_floats(pooled)
    return folded
