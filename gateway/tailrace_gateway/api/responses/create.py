"""Creates a response: as one stream, as a run of several steps, or as an entry of the queue."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tailrace_gateway.api.common.errors import invalid, required, unsupported
from tailrace_gateway.api.common.headers import is_resumable, priority
from tailrace_gateway.api.common.operations import ApiRequest, JsonBody, Outcome, Replay, Started, WholeAnswer
from tailrace_gateway.api.conversations import ConversationsApi
from tailrace_gateway.api.mcp.request import McpRequest
from tailrace_gateway.api.responses.builder import ResponseBuilder
from tailrace_gateway.api.responses.compaction import has_trigger, is_too_long
from tailrace_gateway.api.responses.history import Histories, History
from tailrace_gateway.api.responses.new_response import Checked, NewResponse
from tailrace_gateway.api.runs.holder import RunHolder
from tailrace_gateway.api.runs.loop import RunInput
from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.offload import offload
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.storage.stored_stream import StoredStream
from tailrace_gateway.storage.stream_store import NewStream, StreamStore
from tailrace_gateway.streams.queue import WorkQueue
from tailrace_gateway.teams.directory import Directory
from tailrace_gateway.types import Caller, GenerationRequest
from tailrace_runtime.membership.roster import Roster
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.api.responses import CompactRequest, ResponseRequest
from tailrace_schemas.records.results import Start
from tailrace_schemas.records.tokens import BUDGET_SPENT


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
        """Return the one stream that answers the request, or else start or queue the response."""
        mcp = McpRequest(body.fields, asked, history.items)
        for label in mcp.tools:
            mcp.server(label, self.runs.services.servers, caller.key_name)
        asked.priority = priority(headers, asked.priority or 0)
        is_queued = bool(asked.background) and self.queue.is_served
        new = NewResponse(body, asked, history, mcp, caller, is_queued, is_resumable(headers))
        # The tools of MCP servers are not known yet, so the request is checked without them.
        first = mcp.for_turn({}, has_called=True)
        if is_queued:
            return await self._open(new, await self._check_queued(first, history, caller))
        with_turn = new.can_be_retrieved or (new.is_detached and new.may_be_run)
        generation = await self.builder.generation(first, history, caller, with_turn=with_turn)
        if new.only_compacts or mcp.tools or is_too_long(asked, generation):
            return await self._open(
                new, Checked(generation.model.asked_name, generation.view, generation.turn)
            )
        generation.turn = generation.turn if new.can_be_retrieved else None
        return generation

    async def _open(self, new: NewResponse, checked: Checked) -> Started | Replay | WholeAnswer:
        """Put the response into the queue, or start its run."""
        asked, caller, rows = new.asked, new.caller, None
        asked.model = checked.model
        start = new.start(self.queue.new_response_id(checked.model), checked, self.settings.request_timeout)
        if checked.turn:
            rows = await offload(new.history.weight, new.rows, start, checked.turn, self.runs.id)
        self._admit(start, rows, caller)
        if rows and new.is_queued:
            await self.store.add(rows)
            stored = StoredStream(start, len(rows.row["start"]))
            return Replay(stored, 0) if asked.stream else WholeAnswer(start.head, [[]], stored.footprint)
        given = RunInput(
            start, asked, new.mcp, new.history, replace(caller, idempotency_key=None), new.is_detached
        )
        own = await self.runs.start(given, rows)
        return Started(own, own.leave, bool(asked.stream), start.background, start.resumable)

    async def _check_queued(self, asked: ResponseRequest, history: History, caller: Caller) -> Checked:
        """Validate the request as far as possible. The dispatcher prepares it again later."""
        catalog, allowed = self.catalog, caller.allowed_models
        model = asked.model or catalog.only_name(allowed)
        if (allowed is None or model in allowed) and self.queue.takes(model) and not catalog.is_served(model):
            view = await self.builder.view_without_model(asked, history, caller)
            return Checked(model, view, await offload(history.weight, history.as_turn, 0, sees_images=True))
        if model and not catalog.is_served(model) and self.roster.is_complete:
            raise catalog.unknown(model, allowed)
        generation = await self.builder.generation(asked, history, caller, with_turn=True)
        return Checked(model, generation.view, generation.turn, len(generation.prompts[0]))

    def _admit(self, start: Start, new: NewStream | None, caller: Caller) -> None:
        if start.queued is not None:
            self.queue.check_room(caller.key_name)
        elif self.directory.is_spent(caller.key_name):
            raise ApiError.from_failure(BUDGET_SPENT)
        if new:
            self.store.database.check_usable()
        sizes = (new.size, new.turn.image_bytes) if new and new.turn else (0, 0)
        self.keyring.allowance(caller.key_name).pay_for_request(start.head.prompt_tokens, *sizes)
