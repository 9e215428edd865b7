"""The responses with `store: false` that a WebSocket keeps, so that its client can continue them."""

import contextlib
from typing import NamedTuple

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.api.responses.history import History
from tailrace_gateway.api.responses.items import Item
from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.pools import Hold, Share
from tailrace_schemas.api.response_items import CallOutputItem
from tailrace_schemas.api.responses import ResponseRequest

# A socket keeps the latest response of each `stream_id`, for this many of those.
MAX_LANES = 32


class _Kept(NamedTuple):
    response_id: str
    history: History
    memory: Hold


class UnstoredResponses:
    def __init__(self, memory: Share) -> None:
        self._memory = memory
        self._by_lane: dict[str | None, _Kept] = {}

    def keep(self, lane: str | None, response_id: str, history: History, output: list[Item]) -> None:
        """Keep a response, if its key has room. A client that finds it missing sends its history again."""
        self._drop(lane)
        if len(self._by_lane) == MAX_LANES:
            self._drop(next(iter(self._by_lane)))
        history = history.followed_by(output)
        with contextlib.suppress(ApiError):
            self._by_lane[lane] = _Kept(response_id, history, Hold(self._memory, history.weight))

    def history_after(self, response_id: str | None) -> History | None:
        found = (kept.history for kept in self._by_lane.values() if kept.response_id == response_id)
        return history.followed_by([]) if (history := next(found, None)) else None

    def forget(self, response_id: str | None) -> None:
        for lane in [lane for lane, kept in self._by_lane.items() if kept.response_id == response_id]:
            self._drop(lane)

    def clear(self) -> None:
        for lane in list(self._by_lane):
            self._drop(lane)

    def _drop(self, lane: str | None) -> None:
        if kept := self._by_lane.pop(lane, None):
            kept.memory.release()


def check_call_outputs(asked: ResponseRequest, history: History) -> None:
    """Refuse a continuation that answers an unknown call, which shows that its client has lost track."""
    if not (asked.previous_response_id and isinstance(asked.input, list)):
        return
    calls = {item.get("call_id") for item in history.items if item["type"].endswith("_call")}
    for index, item in enumerate(asked.input):
        if isinstance(item, CallOutputItem) and item.call_id and item.call_id not in calls:
            raise invalid(f"input[{index}].call_id", f"No earlier call has the id {quoted(item.call_id)}.")
