"""A worker that replays a lane sends events again. After Kafka has lost records, they may differ."""

import json

import pytest

from tailrace_runtime.events import error_event
from tailrace_schemas.records.clean import UNNUMBERED
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.tokens import RECORDS_LOST
from tests.integration.api.helpers import sse


def text_rows(*pieces):
    return [(number, 0, "text", piece) for number, piece in enumerate(pieces, 1)]


@pytest.mark.parametrize(
    ("repeated", "expected"),
    [(["one ", "two "], "one two three"), (["one ", "other "], "one two "), (["other ", "two "], "one two ")],
)
def test_a_stream_goes_on_only_after_a_true_repeat(stack, http, repeated, expected):
    body = {"model": "m", "prompt": "Go", "stream": True, "engine_options": {"step_ms": 30_000}}
    with http.stream("POST", "/v1/completions", json=body) as response:
        stream_id = response.headers["Tailrace-Stream-Id"]
        ending = (UNNUMBERED, *error_event(RECORDS_LOST, 0))
        for rows in (text_rows("one ", "two "), [*text_rows(*repeated, "three"), ending]):
            frame = {"v": 1, "events": [[stream_id, *row] for row in rows]}
            stack.produce("clean", json.dumps(frame).encode(), partition=stream_address(stream_id).clean_lane)
        *chunks, error, _ = sse(response)
    assert "".join(chunk.json["choices"][0]["text"] for chunk in chunks) == expected
    assert error.json["error"]["code"] == "events_lost"
