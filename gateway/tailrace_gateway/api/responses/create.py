"""Creates a response: as one stream, as a run of several steps, or as an entry of the queue."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tailrace_gateway.api.common.errors import invalid, required, unsupported
from tailrace_gateway.api.common.headers import is_resumable, priority
from tailrace_gateway.api.common.operations import ApiRequest, JsonBody, Outcome, Replay, Started, WholeAnswer
from tailrace_gateway.api.conversations import ConversationsApi
from tailrace_gateway.api.mcp.request import McpRequest, without_credentials
from tailrace_gateway.api.responses.builder import ResponseBuilder
from tailrace_gateway.api.responses.compaction import has_trigger, is_too_long
from tailrace_gateway.api.responses.history import Histories, History
from tailrace_gateway.api.runs.holder import RunHolder
from tailrace_gateway.api.runs.loop import RunInput
from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.offload import offload
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.storage.runs import NewRun
from tailrace_gateway.storage.stored_stream import StoredStream
from tailrace_gateway.storage.stream_store import NewStream, StreamStore, stream_row
from tailrace_gateway.streams.queue import LONGEST_WAIT_MS, WorkQueue, queue_entry
from tailrace_gateway.teams.directory import Directory
from tailrace_gateway.types import Caller, GenerationRequest, NewTurn
from tailrace_runtime.database.digests import user_digests
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.membership.roster import Roster
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.api.responses import CompactRequest, ResponseRequest
from tailrace_schemas.records.results import Head, Start
from tailrace_schemas.records.runs import RunRequest
from tailrace_schemas.records.tokens import BUDGET_SPENT


@dataclass(frozen=True)
class _Checked:
    """What is known of a valid request before any stream has been started for it."""

    model: str
    view: dict[str, Any]
    turn: NewTurn | None
    prompt_tokens: int = 0


@dataclass(frozen=True)
class ResponseCreator:
    settings: StreamSettings
    catalog: ModelCatalog
    roster: Roster
    keyring: Keyring
    directory: Directory
    store: StreamStore
    queue: WorkQueue
    histories: Histories
    conversations: ConversationsApi
    builder: ResponseBuilder
    runs: RunHolder

    async def create_response(self, request: ApiRequest) -> Outcome:
        """Create a response. This path also takes a WebSocket, which sends `response.create` messages."""
        body, caller = request.body, request.caller
        asked = await body.parse(ResponseRequest)
        history = await self.gather(asked, body.weight, caller, changes=asked.store is not False)
        return await self.respond(body, asked, history, caller, request.headers)

    async def compact_response(self, request: ApiRequest) -> Outcome:
        """Have the model summarize a history into one item, which can take its place."""
        fixed = {"store": False, "stream": False, "background": False}
        body = request.body._replace(fields=request.body.fields | fixed)
        asked = await body.parse(CompactRequest)
        required(asked.model or None, "model")
        history = await self.gather(asked, body.weight, request.caller, changes=False)
        return await self.respond(body, asked, history, request.caller, {})

    async def count_input_tokens(self, request: ApiRequest) -> Outcome:
        """Count the tokens of the prompt that the same request for a response would get."""
        asked = await request.body.parse(ResponseRequest)
        history = await self.gather(asked, request.body.weight, request.caller, changes=False)
        return await self.builder.count(asked, history, request.caller)

    async def prepare(
        self, body: JsonBody, caller: Caller, history: History | None = None
    ) -> GenerationRequest:
        """Build a batch line's stream, or a queued response's from `history`, which is its stored input."""
        asked = await body.parse(ResponseRequest)
        if history:
            return await self.builder.generation(asked, history, caller)
        lacks = {"conversation": asked.conversation_id, "context_management": asked.context_management}
        for name, value in (lacks | {"input": has_trigger(asked)}).items():
            if value:
                raise unsupported(name, "Batches and submissions have neither conversations nor compaction.")
        history = await self.gather(asked, body.weight, caller, changes=False)
        with_turn = bool(asked.store is not False or asked.background)
        return await self.builder.generation(asked, history, caller, with_turn=with_turn)

    async def gather(
        self,
        asked: ResponseRequest,
        weight: int,
        caller: Caller,
        *,
        changes: bool,
        earlier: History | None = None,
    ) -> History:
        """Return all of a request's input. `earlier` is its previous response's, if that is not stored."""
        if asked.conversation_id and asked.previous_response_id:
            raise invalid(
                "conversation", "Give either `conversation` or `previous_response_id`, and not both."
            )
        if asked.conversation_id:
            earlier = await self.conversations.history(asked.conversation_id, caller, changes=changes)
        elif asked.previous_response_id and not earlier:
            earlier = await self.histories.of_previous(asked.previous_response_id, caller)
        history = earlier or History()
        await self.histories.add_input(history, asked.input, weight, caller, "input")
        return history

    async def respond(
        self,
        body: JsonBody,
        asked: ResponseRequest,
        history: History,
        caller: Caller,
        headers: Mapping[str, str],
    ) -> GenerationRequest | Started | Replay | WholeAnswer:
        mcp = McpRequest(body.fields, asked, history.items)
        for label in mcp.tools:
            mcp.server(label, self.runs.services.servers, caller.key_name)
        compacts = isinstance(asked, CompactRequest) or has_trigger(asked)
        is_run = compacts or bool(mcp.tools)
        is_queued, resumable = bool(asked.background) and self.queue.is_served, is_resumable(headers)
        is_detached = bool(asked.background or resumable or caller.idempotency_key)
        # The tools of MCP servers are not known yet, so the request is checked without them.
        first = mcp.for_turn({}, has_called=True)
        if is_queued:
            checked = await self._check_queued(first, history, caller)
            is_run |= bool(asked.context_management)
        else:
            with_turn = asked.store is not False or bool(
                asked.background or (is_detached and (is_run or asked.context_management))
            )
            generation = await self.builder.generation(first, history, caller, with_turn=with_turn)
            if not (is_run := is_run or is_too_long(asked, generation)):
                generation.turn = generation.turn if generation.store or generation.background else None
                return generation
            checked = _Checked(generation.model.name, generation.view, generation.turn)
        view = (
            checked.view | {"echo": mcp.echo(checked.view["echo"])} | ({"compacts": True} if compacts else {})
        )
        head = Head(
            id=self.queue.new_response_id(checked.model),
            api="compaction" if isinstance(asked, CompactRequest) else "responses",
            model=checked.model,
            created=int(caller.arrived_ms / 1000),
            prompt_tokens=checked.prompt_tokens,
            view=view,
        )
        asked.model, asked.priority = checked.model, priority(headers, asked.priority or 0)
        fields = body.fields | {"input": None, "model": asked.model, "priority": asked.priority}
        start = Start(
            head=head,
            deadline=caller.arrived_ms + is_queued * LONGEST_WAIT_MS + self.settings.request_timeout * 1000,
            key_name=caller.key_name,
            resumable=resumable,
            background=bool(asked.background),
            has_turn=bool(asked.store is not False or asked.background),
            queued=({} if is_run else without_credentials(fields)) if is_queued else None,
            is_run=is_run,
            input_hits=dict(caller.input_hits),
        )
        new = None
        if checked.turn:
            users = user_digests([*asked.users, caller.user]) | history.users
            kept_fields = fields if is_run and is_detached else None
            new = await offload(history.weight, self._rows, start, checked.turn, users, kept_fields, caller)
            new.row["is_temporary"] = asked.store is False and not resumable
        self._admit(start, new, caller)
        if new and is_queued:
            await self.store.add(new)
            stored = StoredStream(start, len(new.row["start"]))
            return Replay(stored, 0) if asked.stream else WholeAnswer(head, [[]], stored.footprint)
        given = RunInput(start, asked, mcp, history, replace(caller, idempotency_key=None))
        own = await self.runs.start(given, new)
        return Started(own, own.leave, bool(asked.stream), start.background, resumable)

    async def _check_queued(self, asked: ResponseRequest, history: History, caller: Caller) -> _Checked:
        """Validate the request as far as possible. The dispatcher prepares it again later."""
        catalog, allowed = self.catalog, caller.allowed_models
        model = asked.model or catalog.only_name(allowed)
        if (allowed is None or model in allowed) and self.queue.takes(model) and not catalog.is_served(model):
            view = await self.builder.view_without_model(asked, history, caller)
            return _Checked(model, view, await offload(history.weight, history.as_turn, 0, sees_images=True))
        if model and not catalog.is_served(model) and self.roster.is_complete:
            raise catalog.unknown(model, allowed)
        generation = await self.builder.generation(asked, history, caller, with_turn=True)
        return _Checked(model, generation.view, generation.turn, len(generation.prompts[0]))

    def _rows(
        self, start: Start, turn: NewTurn, users: set[str], fields: dict[str, Any] | None, caller: Caller
    ) -> NewStream:
        """`fields` is the request of a run that is to outlive this process."""
        head, is_queued, run = start.head, start.queued is not None, None
        if start.is_run:
            origin = {"x_request_id": caller.request_id, "traceparent": caller.traceparent}
            request = fields and encode(
                RunRequest(body=fields, key_id=caller.key_id, user=caller.user, **origin)
            )
            run = NewRun(None if is_queued else self.runs.id, start.deadline, request or None)
        entry = queue_entry("response", head.id, caller, head.model) if is_queued else None
        return NewStream(stream_row(start, encode(start), users), turn, entry, run, caller.idempotency_key)

    def _admit(self, start: Start, new: NewStream | None, caller: Caller) -> None:
        if start.queued is not None:
            self.queue.check_room(caller.key_name)
        elif self.directory.is_spent(caller.key_name):
            raise ApiError.from_failure(BUDGET_SPENT)
        if new:
            self.store.database.check_usable()
        sizes = (new.size, new.turn.image_bytes) if new and new.turn else (0, 0)
        self.keyring.allowance(caller.key_name).pay_for_request(start.head.prompt_tokens, *sizes)
