"""A run's steps so far. Readers get a step's events only once it is saved."""

from collections import Counter, deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from tailrace_gateway.api.responses.renderer import ResponsesRenderer
from tailrace_gateway.retries import retry_forever
from tailrace_gateway.storage.runs import Ending, RunState, Step
from tailrace_gateway.storage.stored_stream import INFLATION
from tailrace_gateway.streams.feed import Feed
from tailrace_gateway.streams.run_reader import saved_events
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.json_values import loads
from tailrace_runtime.encoding.runs import encode_runs, runs_of
from tailrace_schemas.records.clean import Event, Usage
from tailrace_schemas.records.results import Head
from tailrace_schemas.records.runs import McpCall, TurnEnd
from tailrace_schemas.records.tokens import Failure

# This commits a change under an epoch, and returns the states of the runs that it was committed with.
Write: TypeAlias = Callable[[tuple[int, Step | Ending]], Awaitable[dict[str, RunState]]]


class Replaced(Exception):
    """Another process has taken the run, or it has been deleted."""


class RunFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Progress:
    """What the events so far mean for the next step."""

    def __init__(self, head: Head, approved: list[McpCall]) -> None:
        self.renderer = ResponsesRenderer(head)
        self.usage = Counter(dict.fromkeys(Usage.model_fields, 0))
        self.listed: set[str] = set()
        self.turns = self.calls_made = self.answer_tokens = 0
        self.last_turn: TurnEnd | None = None
        self.waiting_calls = deque(approved)
        # This call may have reached its server, and has no result yet.
        self.open_call: McpCall | None = None

    def take(self, choice: int, kind: str, payload: Any) -> None:
        self.renderer.render(choice, kind, payload)
        if kind == "turn":
            self.last_turn = TurnEnd.model_validate(payload)
            self.turns += 1
            self.usage.update(payload["usage"])
            self.answer_tokens += 0 if self.last_turn.is_summary else self.last_turn.usage.completion_tokens
            self.waiting_calls.extend(self.last_turn.calls)
        elif kind == "listed":
            self.listed.add(payload)
        elif kind == "mcp_call":
            self.open_call = McpCall.model_validate(payload)
            self.calls_made += 1
        elif kind == "mcp_result":
            self.open_call = None
        if self.waiting_calls and (
            kind == "mcp_call" or (kind == "item" and payload["type"] == "mcp_approval_request")
        ):
            self.waiting_calls.popleft()


class Journal:
    def __init__(self, feed: Feed, progress: Progress, write: Write | None, epoch: int = 0) -> None:
        """Without `write`, the run lives only in memory."""
        self.feed, self.progress, self._write, self._epoch = feed, progress, write, epoch
        self.event_count = 0
        # This turn has been claimed, and its step has no events yet.
        self.open_turn: Step | None = None
        self._saved: list[bytes] = []
        self._unsent: list[Event] = []

    @property
    def is_stored(self) -> bool:
        return self._write is not None

    def load(self, steps: list[Step]) -> None:
        for step in steps:
            if step.events is None:
                self.open_turn = step
            else:
                self._add(saved_events(step.events))
                self._send()

    async def claim(self, stream_id: str, *, is_shown: bool) -> None:
        """Note a turn's stream before Kafka hears of it, so that a successor collects it."""
        self.open_turn = Step(self.feed.id, len(self._saved), stream_id, is_shown, None)
        await self._commit(self.open_turn)

    async def save(self, *events: Event) -> None:
        """Save a step. Raise `RunFailed` if the run has been asked to end."""
        step = self.open_turn or Step(self.feed.id, len(self._saved), None, False, None)
        await self._commit(step._replace(events=self._add(list(events))))
        self._send()

    async def end(self, failure: Failure | None, *events: Event) -> None:
        """Add the last events, and store the whole response."""
        self._add(list(events))
        ending = {"usage": dict(self.progress.usage), "t": now_ms()}
        if failure:
            self._add([(0, "error", failure.model_dump() | ending)])
        else:
            assert self.progress.last_turn is not None
            finish = {"reason": self.progress.last_turn.finish, "stop": None}
            self._add(
                [
                    (0, "finish", finish | {"tokens": self.progress.usage["completion_tokens"]}),
                    (0, "done", ending),
                ]
            )
        result = b"\n".join(filter(None, self._saved))
        await self._commit(Ending(self.feed.id, result, failure))
        self._send()

    def _send(self) -> None:
        events, self._unsent = self._unsent, []
        self.feed.take_all(events, self.event_count - len(events))

    def _add(self, events: list[Event]) -> bytes:
        for event in events:
            self.progress.take(*event)
        self._saved.append(encoded := encode_runs(runs_of(events)))
        self._unsent += events
        self.event_count += len(events)
        self.open_turn = None
        self.feed.hold(len(encoded) * INFLATION)
        return encoded

    async def _commit(self, change: Step | Ending) -> None:
        if not self._write:
            return
        state = (await retry_forever(self._write, (self._epoch, change))).get(self.feed.id)
        if state is None or state.epoch != self._epoch:
            raise Replaced
        if state.failure and isinstance(change, Step):
            raise RunFailed(Failure.model_validate(loads(state.failure)))
