"""Decides a run's next step from its journal alone, and takes it."""

import math
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Any

from tailrace_gateway.api.common.errors import quoted
from tailrace_gateway.api.guarding.input import InputGuard
from tailrace_gateway.api.mcp.failures import McpFailure
from tailrace_gateway.api.mcp.request import Listings, McpRequest, may_repeat
from tailrace_gateway.api.mcp.servers import McpServers
from tailrace_gateway.api.mcp.toolbox import Toolbox
from tailrace_gateway.api.responses.builder import ResponseBuilder
from tailrace_gateway.api.responses.compaction import is_too_long, summary_generation
from tailrace_gateway.api.responses.history import History
from tailrace_gateway.api.responses.items import Item
from tailrace_gateway.api.responses.summaries import Summaries
from tailrace_gateway.api.runs.journal import Journal, RunFailed
from tailrace_gateway.api.runs.turns import EndedTurn, Turns
from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.limits.pools import Hold
from tailrace_gateway.retries import is_retryable, pause_after, retry_forever
from tailrace_gateway.streams.run_reader import TEXT_KINDS, text_before_calls
from tailrace_gateway.teams.directory import Directory
from tailrace_gateway.types import Caller, GenerationRequest, Queued
from tailrace_runtime.clock import now_ms
from tailrace_schemas.api.base import MAX_TOOLS
from tailrace_schemas.api.responses import ResponseRequest
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.results import Start
from tailrace_schemas.records.runs import McpCall, TurnEnd
from tailrace_schemas.records.tokens import BUDGET_SPENT, Failure

MAX_TOOL_CALLS = 100
# A run that is not queued tries this long to start a turn that is refused for now.
PATIENCE_MS = 60_000
# A result may fill about half of the context, at four characters to a token.
RESULT_CHARACTERS_PER_TOKEN = 2
_UNKNOWN_OUTCOME = McpFailure(
    "The server that made this call stopped before the result came. The tool may or may not have run."
)
_NO_SUMMARY = Failure(code="compaction_failed", message="The model wrote no summary.")
_BLOCKED_SUMMARY = Failure(
    code="content_filter", message="A guard has blocked the model's summary.", status=400
)


@dataclass(frozen=True)
class RunServices:
    builder: ResponseBuilder
    summaries: Summaries
    servers: McpServers
    guard: InputGuard
    keyring: Keyring
    turns: Turns
    directory: Directory


@dataclass(frozen=True)
class RunInput:
    start: Start
    asked: ResponseRequest
    mcp: McpRequest
    history: History
    caller: Caller
    # It outlives its client and this process.
    is_detached: bool


class ToolLoop:
    def __init__(self, services: RunServices, given: RunInput, journal: Journal) -> None:
        self._services, self._given, self._journal, self._progress = (
            services,
            given,
            journal,
            journal.progress,
        )
        self._mcp, self._head = given.mcp, given.start.head
        team = given.caller.key_name
        self._toolbox = Toolbox(given.mcp, services.servers, services.guard, team, self._head.model)
        self._max_calls = min(given.asked.max_tool_calls or MAX_TOOL_CALLS, MAX_TOOL_CALLS)
        self._max_result = math.inf

    async def run(self) -> None:
        """Take steps until the response is complete. Raise `RunFailed` or `ApiError` if it fails."""
        journal, progress = self._journal, self._progress
        if not journal.event_count:
            await journal.save((0, "start", None))
        if journal.open_turn and (ended := await self._services.turns.resume(journal, self._given.caller)):
            await self._save_turn(ended)
        if call := progress.open_call:
            await self._repeat(call)
        for label in self._mcp.tools:
            if label not in progress.listed and not self._head.view.get("compacts"):
                await self._list(label)
        while True:
            last = progress.last_turn
            if last and last.error:
                raise RunFailed(last.error)
            if progress.waiting_calls and progress.calls_made < self._max_calls:
                await self._call(progress.waiting_calls[0])
            elif last and last.finish:
                return
            else:
                await self._save_turn(await self._turn())

    @property
    def _history(self) -> History:
        return self._given.history.followed_by(self._progress.renderer.output)

    def _latest_lists(self) -> dict[str, Item]:
        items = (*self._given.history.items, *self._progress.renderer.output)
        return {item["server_label"]: item for item in items if item["type"] == "mcp_list_tools"}

    @property
    def _listings(self) -> Listings:
        lists = self._latest_lists()
        return {label: lists[label]["tools"] for label in self._mcp.tools if label in self._progress.listed}

    def _tool(self, call: McpCall) -> dict[str, Any] | None:
        return next(
            (one for one in self._listings.get(call.server_label, ()) if one["name"] == call.name), None
        )

    async def _list(self, label: str) -> None:
        """Ask a server for its tools. The response shows them only if the conversation does not have them."""
        own_tools = sum(len(tool.tools or [tool]) for tool in self._given.asked.tools or ())
        item = await self._toolbox.listing(
            label, MAX_TOOLS - own_tools - sum(map(len, self._listings.values()))
        )
        known = self._latest_lists().get(label, {})
        is_new = "error" in item or "error" in known or known.get("tools") != item["tools"]
        await self._journal.save(*([(0, "item", item)] if is_new else []), (0, "listed", label))

    async def _call(self, call: McpCall) -> None:
        tool, fields = self._tool(call), call.model_dump(exclude_none=True)
        if tool and not call.approval_request_id and self._mcp.needs_approval(call.server_label, tool):
            await self._journal.save((0, "item", {"type": "mcp_approval_request", **fields}))
            return
        async with self._services.turns.shutdown.postponed():
            await self._journal.save((0, "mcp_call", fields))
            if tool:
                result = await self._toolbox.call(call, self._max_result)
            else:
                result = {
                    "error": McpFailure(
                        "The server has no such tool, or the request does not allow it."
                    ).as_error()
                }
            await self._journal.save((0, "mcp_result", result))

    async def _repeat(self, call: McpCall) -> None:
        """End a call that an earlier process had begun."""
        result = {"error": _UNKNOWN_OUTCOME.as_error()}
        if (tool := self._tool(call)) and may_repeat(tool):
            result = await self._toolbox.call(call, self._max_result)
        await self._journal.save((0, "mcp_result", result))

    async def _turn(self) -> EndedTurn:
        start, since_ms = self._given.start, now_ms()
        # A client that is still there can retry by itself, unless that would repeat a call.
        is_patient = self._progress.calls_made or self._given.is_detached
        while True:
            try:
                return await self._try_turn()
            except ApiError as error:
                may_wait = (
                    is_patient and error.code != BUDGET_SPENT.code and now_ms() < since_ms + PATIENCE_MS
                )
                if not (is_retryable(error) and (may_wait or start.queued is not None)):
                    raise
                await pause_after(error)

    async def _try_turn(self) -> EndedTurn:
        given, services, progress = self._given, self._services, self._progress
        hits = self._toolbox.hits.copy()
        hits.update({} if progress.turns else given.start.input_hits)
        with Hold(services.keyring.allowance(given.caller.key_name).memory) as memory:
            caller = services.directory.authorize(given.caller)
            caller = replace(caller, arrived_ms=now_ms(), hold_memory=memory.grow, input_hits=hits)
            generation, is_summary = await self._generation(caller)
            generation.response_id, generation.background = self._head.id, False
            generation.store, generation.resumable = self._journal.is_stored, given.is_detached
            if given.start.queued is not None:
                generation.queued = Queued(given.start.deadline)
            if "turns" in generation.engine_options:
                generation.engine_options["turn"] = progress.turns
            self._max_result = generation.model.card.max_model_len * RESULT_CHARACTERS_PER_TOKEN
            ended = await services.turns.run(self._journal, generation, caller, is_summary=is_summary)
        self._toolbox.hits.clear()
        return ended

    async def _generation(self, caller: Caller) -> tuple[GenerationRequest, bool]:
        """Return the next turn, and whether it is to write a summary."""
        builder, progress, history = self._services.builder, self._progress, self._history
        if not self._head.view.get("compacts"):
            listings = self._listings if progress.calls_made < self._max_calls else {}
            asked = self._mcp.for_turn(listings, has_called=progress.calls_made > 0)
            if asked.max_output_tokens:
                asked = asked.model_copy(update={"max_output_tokens": max(self._tokens_left(), 1)})
            try:
                generation = await builder.generation(asked, history, caller)
            except ApiError as error:
                raise (self._failed_listing() if error.param == "tool_choice" else None) or error from None
            if not is_too_long(asked, generation) or (progress.last_turn and progress.last_turn.is_summary):
                return generation, False
        return await summary_generation(builder, self._given.asked, history, caller), True

    def _failed_listing(self) -> ApiError | None:
        """Return why the tool that the request demands may be missing."""
        for label, item in self._latest_lists().items():
            if label in self._mcp.tools and item.get("error"):
                message = f"The MCP server {quoted(label)} did not list its tools. {item['error']}"
                return ApiError(502, message, code="mcp_server_failed")
        return None

    def _tokens_left(self) -> int:
        return (self._given.asked.max_output_tokens or 1 << 62) - self._progress.answer_tokens

    async def _save_turn(self, ended: EndedTurn) -> None:
        if ended.error:
            await self._journal.save(*failed_turn_events(ended))
            return
        end = TurnEnd(usage=ended.usage, is_summary=ended.is_summary)
        (reason,) = (finish["reason"] for finish in ended.payloads("finish"))
        events = (
            await self._summary(ended, end, reason) if ended.is_summary else self._answer(ended, end, reason)
        )
        await self._journal.save(*events, (0, "turn", end.model_dump()))

    async def _summary(self, ended: EndedTurn, end: TurnEnd, reason: str) -> list[Event]:
        view, summary = self._head.view, "".join(ended.payloads("text")).strip()
        if reason == "content_filter" or not summary:
            end.error = _BLOCKED_SUMMARY if reason == "content_filter" else _NO_SUMMARY
            return []
        end.finish = "stop" if view.get("compacts") else None
        keeps_users = bool(view.get("compacts")) and self._head.api == "responses"
        item_for, team = self._services.summaries.item_for, self._given.caller.key_name
        return [
            (
                0,
                "item",
                await retry_forever(item_for, summary, self._history.items, team, keeps_users=keeps_users),
            )
        ]

    def _answer(self, ended: EndedTurn, end: TurnEnd, reason: Any) -> list[Event]:
        """Return the events that readers get, and put the MCP calls and the response's fate into `end`."""
        events, call, is_clients_turn = text_before_calls(ended.events), None, False
        for event in dropwhile(lambda one: one[1] != "call", ended.events):
            _, kind, payload = event
            if kind == "call":
                named, call = ended.view.get("calls", {}).get(payload["name"], {}), None
                if named.get("namespace") in self._mcp.tools:
                    end.calls.append(
                        call := McpCall(server_label=named["namespace"], name=named["name"], arguments="")
                    )
                else:
                    events.append(event)
                    is_clients_turn = True
            elif kind == "arguments" and call:
                call.arguments += payload
            elif kind in ("arguments", *TEXT_KINDS):
                events.append(event)
        del end.calls[self._max_calls - self._progress.calls_made :]
        if reason in ("length", "content_filter"):
            end.calls, end.finish = [], reason
        elif is_clients_turn or not end.calls or any(map(self._needs_approval, end.calls)):
            end.finish = "stop"
        elif self._tokens_left() <= end.usage.completion_tokens:
            end.finish = "length"
        moderated = [event for event in ended.events if event[1] == "moderation"]
        return events + [event for event in moderated if end.finish or event[2].get("flagged")]

    def _needs_approval(self, call: McpCall) -> bool:
        return self._mcp.needs_approval(call.server_label, self._tool(call) or {"name": call.name})


def failed_turn_events(ended: EndedTurn) -> list[Event]:
    end = TurnEnd(usage=ended.usage, is_summary=ended.is_summary, error=ended.error)
    return [*([] if ended.is_summary else text_before_calls(ended.events)), (0, "turn", end.model_dump())]
