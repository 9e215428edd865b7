"""Every renderer works from a bare head, as in a replay, and is a pure function of its events."""

import json

import pytest

from tailrace_gateway.api import RENDERERS
from tailrace_gateway.types import WholeRenderer
from tailrace_schemas.records.results import Head

STREAMING = [api for api, renderer in RENDERERS.items() if not issubclass(renderer, WholeRenderer)]
USAGE = {"prompt_tokens": 9, "completion_tokens": 5, "cached_tokens": 4, "reasoning_tokens": 1}
EVENTS = [
    (0, "start", None),
    (0, "reasoning", "Hm."),
    (0, "text", "At\u2028"),
    (0, "text", "dawn."),
    (0, "call", {"index": 0, "id": "call_1", "name": "tide"}),
    (0, "arguments", "{}"),
    (0, "finish", {"reason": "tool_calls", "stop": None, "tokens": 5}),
    (0, "done", {"usage": USAGE, "t": 2000.0}),
]


def renderer_for(api):
    return RENDERERS[api](Head(id="100%b", api=api, model='"m" 100%d', created=1, prompt_tokens=9))


def whole(renderer):
    return json.loads(b"".join(renderer.whole([EVENTS])))


@pytest.mark.parametrize("api", STREAMING)
def test_keep_alives_folding_and_unknown_kinds_leave_a_stream_as_it_is(api):
    plain, disturbed = renderer_for(api), renderer_for(api)
    stream = disturbed.opening()
    for event in EVENTS:
        disturbed.keep_alive()
        assert whole(disturbed) == whole(plain)
        stream += disturbed.render(0, "from_a_later_release", {}) + disturbed.render(*event)
    assert stream == plain.opening() + b"".join(plain.render(*event) for event in EVENTS)
    data = [line[6:] for line in stream.decode().splitlines() if line.startswith("data: {")]
    assert len([json.loads(one) for one in data]) == stream.count(b"\n\n") - stream.count(b"[DONE]")


@pytest.mark.parametrize("api", STREAMING)
@pytest.mark.parametrize("size", [1, 2, 3, len(EVENTS)])
def test_a_stream_is_the_same_however_its_events_are_framed(api, size):
    singly, framed = renderer_for(api), renderer_for(api)
    frames = [EVENTS[start : start + size] for start in range(0, len(EVENTS), size)]
    expected = singly.opening() + b"".join(singly.render(*event) for event in EVENTS)
    assert framed.opening() + b"".join(map(framed.render_all, frames)) == expected


def test_each_api_counts_cached_tokens_its_own_way():
    usage = {api: whole(renderer_for(api))["usage"] for api in STREAMING}
    assert (usage["chat"]["prompt_tokens"], usage["chat"]["prompt_tokens_details"]["cached_tokens"]) == (9, 4)
    responses, messages = usage["responses"], usage["messages"]
    assert (responses["input_tokens"], responses["input_tokens_details"]["cached_tokens"]) == (9, 4)
    assert (messages["input_tokens"], messages["cache_read_input_tokens"]) == (5, 4)
