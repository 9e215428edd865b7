"""A response that gets its id before it has a stream, since it is queued or has several steps."""

from dataclasses import dataclass
from typing import Any

from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.api.mcp.request import McpRequest, without_credentials
from tailrace_gateway.api.responses.compaction import has_trigger
from tailrace_gateway.api.responses.history import History
from tailrace_gateway.storage.runs import NewRun
from tailrace_gateway.storage.stream_store import NewStream, stream_row
from tailrace_gateway.streams.queue import LONGEST_WAIT_MS, queue_entry
from tailrace_gateway.types import Caller, NewTurn
from tailrace_runtime.database.digests import user_digests
from tailrace_runtime.encoding.records import encode
from tailrace_schemas.api.responses import CompactRequest, ResponseRequest
from tailrace_schemas.records.results import Head, Start
from tailrace_schemas.records.runs import RunRequest


@dataclass(frozen=True)
class Checked:
    """What is known of a request once it has been found valid."""

    model: str
    view: dict[str, Any]
    # This is None if the response is not to be stored.
    turn: NewTurn | None
    prompt_tokens: int = 0


@dataclass(frozen=True)
class NewResponse:
    body: JsonBody
    asked: ResponseRequest
    history: History
    mcp: McpRequest
    caller: Caller
    is_queued: bool
    is_resumable: bool

    @property
    def only_compacts(self) -> bool:
        return isinstance(self.asked, CompactRequest) or has_trigger(self.asked)

    @property
    def may_be_run(self) -> bool:
        return bool(self.only_compacts or self.mcp.tools or self.asked.context_management)

    @property
    def can_be_retrieved(self) -> bool:
        return bool(self.asked.store is not False or self.asked.background)

    @property
    def is_detached(self) -> bool:
        """Whether it outlives its client, and the process that runs it."""
        return bool(self.asked.background or self.is_resumable or self.caller.idempotency_key)

    def start(self, response_id: str, checked: Checked, timeout_s: float) -> Start:
        view = checked.view | {"echo": self.mcp.echo(checked.view["echo"])}
        head = Head(
            id=response_id,
            api="compaction" if isinstance(self.asked, CompactRequest) else "responses",
            model=checked.model,
            created=int(self.caller.arrived_ms / 1000),
            prompt_tokens=checked.prompt_tokens,
            view=view | ({"compacts": True} if self.only_compacts else {}),
        )
        # A run's request is kept apart, so that its credentials are deleted when it ends.
        queued = {} if self.may_be_run else without_credentials(self._fields())
        return Start(
            head=head,
            deadline=self.caller.arrived_ms + self.is_queued * LONGEST_WAIT_MS + timeout_s * 1000,
            key_name=self.caller.key_name,
            resumable=self.is_resumable,
            background=bool(self.asked.background),
            has_turn=self.can_be_retrieved,
            queued=queued if self.is_queued else None,
            is_run=self.may_be_run,
            input_hits=dict(self.caller.input_hits),
        )

    def rows(self, start: Start, turn: NewTurn, process_id: str) -> NewStream:
        caller, head = self.caller, start.head
        users = user_digests([*self.asked.users, caller.user]) | self.history.users
        is_temporary = self.asked.store is False and not self.is_resumable
        row = stream_row(start, encode(start), users, is_temporary=is_temporary)
        entry = queue_entry("response", head.id, caller, head.model) if self.is_queued else None
        run = NewRun(None if self.is_queued else process_id, start.deadline, self._run_request())
        return NewStream(row, turn, entry, run if start.is_run else None, caller.idempotency_key)

    def _run_request(self) -> bytes | None:
        if not (self.may_be_run and self.is_detached):
            return None
        caller = self.caller
        origin = {"x_request_id": caller.request_id, "traceparent": caller.traceparent}
        return encode(RunRequest(body=self._fields(), key_id=caller.key_id, user=caller.user, **origin))

    def _fields(self) -> dict[str, Any]:
        return self.body.fields | {"input": None, "model": self.asked.model, "priority": self.asked.priority}
