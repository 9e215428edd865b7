"""What a feed makes of events and answers that come a second time."""

import pytest

from tailrace_gateway.limits.pools import Hold, Pool, Share
from tailrace_gateway.streams.feed import Feed
from tailrace_schemas.records.clean import UNNUMBERED
from tailrace_schemas.records.ids import StreamAddress, new_stream_id

STREAM_ID = new_stream_id("resp_", StreamAddress(0, 0, 0))
TEXT = (0, "text", "Let me look. ")
CALL = (0, "call", {"index": 0, "id": "call_1", "name": "search"})
REST = [(0, "arguments", "{}"), (0, "done", {})]


def new_feed():
    return Feed(STREAM_ID, 0, Hold(Share(Pool("bytes", 1 << 20))), keeps_all=True)


def events_after(stored):
    feed = new_feed()
    feed.take_all([TEXT, CALL])
    feed.take_all(stored)
    return [tuple(event) for event in feed.log]


def test_a_result_that_begins_with_the_same_events_is_continued():
    assert events_after([TEXT, CALL, *REST]) == [TEXT, CALL, *REST]


@pytest.mark.parametrize(
    "beginning",
    [
        [(0, "text", "One moment. "), CALL],
        [(0, "reasoning", TEXT[2]), CALL],
        [(1, *TEXT[1:]), CALL],
        [TEXT, (0, "call", CALL[2] | {"name": "delete"})],
    ],
)
def test_a_result_that_begins_with_other_events_ends_the_stream(beginning):
    *delivered, (_, kind, payload) = events_after([*beginning, *REST])
    assert (delivered, kind, payload["code"]) == ([TEXT, CALL], "error", "events_lost")


@pytest.mark.parametrize(("answers", "is_absent"), [(["absent", "open"], False), (["open", "absent"], True)])
def test_the_last_of_a_replays_answers_says_whether_the_stream_is_open(answers, is_absent):
    feed = new_feed()
    for kind in answers:
        feed.on_rejected_row(UNNUMBERED, (0, kind, None))
    assert feed.is_absent == is_absent
