"""Turns a Responses API request into a generation request."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tailrace_gateway.api.common.constraints import ANY_OBJECT, OutputFormat
from tailrace_gateway.api.common.counting import token_count
from tailrace_gateway.api.common.errors import invalid, required
from tailrace_gateway.api.common.generation import Draft, chat_generation, opening_digest
from tailrace_gateway.api.common.headers import is_resumable, priority
from tailrace_gateway.api.common.images import ChatPrompts
from tailrace_gateway.api.common.mirroring import allow_mirror
from tailrace_gateway.api.common.moderation import ask_for_moderation, moderation_view
from tailrace_gateway.api.common.operations import ApiRequest, JsonBody, Outcome, Replay, WholeAnswer
from tailrace_gateway.api.common.sampling import fit_prompt
from tailrace_gateway.api.responses.history import Histories, History
from tailrace_gateway.api.responses.items import Item, chat_messages, is_lasting
from tailrace_gateway.api.responses.tools import ToolIndex
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import offload
from tailrace_gateway.prompting import Conversation, Prompt
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.streams.queue import LONGEST_WAIT_MS, WorkQueue
from tailrace_gateway.types import Caller, GenerationRequest, ServedModel
from tailrace_runtime.database.digests import user_digests
from tailrace_runtime.membership.roster import Roster
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.api.responses import (
    ConfigurationUpdate,
    ReasoningOptions,
    ResponseRequest,
    TextFormat,
    TextOptions,
)
from tailrace_schemas.records.job import Sampling
from tailrace_schemas.records.results import Head, Start

_ECHOED = {
    "instructions",
    "previous_response_id",
    "parallel_tool_calls",
    "max_output_tokens",
    "max_tool_calls",
    "top_logprobs",
    "truncation",
    "store",
    "background",
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
    "user",
}
# Open Responses defines fewer effort levels than OpenAI.
_NEAREST_EFFORT = {"minimal": "low", "max": "xhigh"}


class _Request(NamedTuple):
    asked: ResponseRequest
    history: History
    tool_index: ToolIndex
    draft: Draft


class ResponseCreator:
    def __init__(
        self,
        settings: StreamSettings,
        catalog: ModelCatalog,
        roster: Roster,
        histories: Histories,
        queue: WorkQueue,
    ) -> None:
        self._settings = settings
        self._catalog = catalog
        self._roster = roster
        self._histories = histories
        self._queue = queue

    async def create_response(self, request: ApiRequest) -> Outcome:
        """Create a response."""
        if request.body.fields.get("background") is True and self._queue.is_served:
            return await self._enqueue(request)
        return await self.prepare(request.body, request.caller)

    async def _enqueue(self, request: ApiRequest) -> Outcome:
        """Validate the request as far as possible, and queue it. The dispatcher prepares it again later."""
        body, caller = request.body, request.caller
        asked = await body.parse(ResponseRequest)
        model = asked.model or self._catalog.only_name(caller.allowed_models)
        is_allowed = caller.allowed_models is None or model in caller.allowed_models
        if is_allowed and self._queue.takes(model) and not self._catalog.is_served(model):
            read = await self._read(body, caller)
            weight, users = read.history.weight, read.history.users
            turn = await offload(weight, read.history.as_turn, 0, sees_images=True)
            view, prompt_tokens = _view(read, read.asked) | moderation_view(asked.moderation, caller), 0
        elif model and not self._catalog.is_served(model) and self._roster.is_complete:
            raise self._catalog.unknown(model, caller.allowed_models)
        else:
            generation = await self.prepare(body, caller)
            assert generation.turn is not None
            turn, weight, users = generation.turn, generation.weight, generation.earlier_users
            view, prompt_tokens = generation.view, len(generation.prompts[0])
        created = int(caller.arrived_ms / 1000)
        response_id = self._queue.new_response_id(model)
        asked_priority = priority(request.headers, asked.priority or 0)
        head = Head(
            id=response_id,
            api="responses",
            model=model,
            created=created,
            prompt_tokens=prompt_tokens,
            view=view,
        )
        start = Start(
            head=head,
            deadline=caller.arrived_ms + LONGEST_WAIT_MS + self._settings.request_timeout * 1000,
            key_name=caller.key_name,
            resumable=is_resumable(request.headers),
            background=True,
            has_turn=True,
            queued=body.fields | {"input": None, "model": model, "priority": asked_priority},
            input_hits=dict(caller.input_hits),
        )
        stored = await self._queue.add_response(
            start, turn, user_digests(asked.users) | users, weight, caller
        )
        return Replay(stored, 0) if asked.stream else WholeAnswer(head, [[]], stored.footprint)

    async def count_input_tokens(self, request: ApiRequest) -> Outcome:
        """Count the tokens of the prompt that the same request for a response would get."""
        read = await self._read(request.body, request.caller)
        model, _, prompt = await self._prompt(read, request.caller)
        asked = read.asked
        if asked.truncate_prompt_tokens is not None and not prompt.images:
            prompt = replace(
                prompt, tokens=fit_prompt(prompt.tokens, asked, asked.max_output_tokens, model.card, "input")
            )
        return token_count(model, prompt, read.history.weight, object="response.input_tokens")

    async def prepare(
        self, body: JsonBody, caller: Caller, history: History | None = None
    ) -> GenerationRequest:
        """Build the request. A queued response passes `history`, which is its stored input."""
        read = await self._read(body, caller, history)
        model, first_kept, prompt = await self._prompt(read, caller)
        generation = await chat_generation(read.draft, model, prompt)
        generation.view = _view(read, generation.sampling)
        ask_for_moderation(generation, read.asked.moderation, caller)
        generation.store, generation.background = read.asked.store is not False, bool(read.asked.background)
        generation.weight, generation.earlier_users = read.history.weight, read.history.users
        if history is None and (generation.store or generation.background):
            generation.turn = await offload(
                generation.weight, read.history.as_turn, first_kept, model.sees_images
            )
        return allow_mirror(generation, body.fields, partial(self.prepare, body, history=read.history))

    async def _read(self, body: JsonBody, caller: Caller, history: History | None = None) -> _Request:
        asked = await body.parse(ResponseRequest)
        history = history or await self._histories.gather(asked, body.weight, caller)
        if not history.items and not asked.instructions:
            raise invalid("input", "`input` is required.", "missing_required_parameter")
        return await offload(history.weight, _request, asked, history)

    async def _prompt(self, read: _Request, caller: Caller) -> tuple[ServedModel, int, Prompt]:
        """Return the model, the index of the first item that truncation keeps, and the prompt."""
        asked, conversation = read.asked, read.draft.conversation
        model = await self._catalog.model(
            asked.model, caller.allowed_models, conversation=conversation, opening=read.draft.opening
        )
        prompts = ChatPrompts(model, self._settings, caller, asked.cache_salt)
        first_kept = 0
        if asked.truncation == "auto":
            first_kept = await _first_to_keep(read, prompts, model.card.max_model_len)
        return model, first_kept, await _render(read, prompts, first_kept)


def _opening_digest(items: list[Item], tool_index: ToolIndex) -> str:
    """Hash the conversation's start without `instructions`, which do not carry over to the next turn."""
    first_by_user = next((index for index, item in enumerate(items) if item.get("role") == "user"), 0)
    return opening_digest(chat_messages(items[: first_by_user + 1], tool_index.shown_name))


def _apply_updates(asked: ResponseRequest, items: list[Item]) -> None:
    """Override the request's settings with the conversation's `configuration_update` items."""
    for item in items:
        if item["type"] != "configuration_update":
            continue
        update = ConfigurationUpdate.model_validate(item)
        if update.reasoning and update.reasoning.effort:
            asked.reasoning = asked.reasoning or ReasoningOptions()
            asked.reasoning.effort = update.reasoning.effort
        if update.text and update.text.format:
            asked.text = asked.text or TextOptions()
            asked.text.format = update.text.format


def _request(asked: ResponseRequest, history: History) -> _Request:
    items = history.items
    _apply_updates(asked, items)
    tool_index = ToolIndex(asked, items)
    wants_logprobs = asked.top_logprobs or "message.output_text.logprobs" in (asked.include or ())
    draft = Draft(
        api="responses",
        id_prefix="resp_",
        options=asked,
        prompt_param="input",
        max_tokens=asked.max_output_tokens,
        logprobs=(asked.top_logprobs or 0) if wants_logprobs else None,
        shape=_shape(asked.text.format if asked.text else None),
        tool_config=tool_index.tool_config,
        conversation=_opening_digest(items, tool_index),
        prewarm=asked.generate is False,
    )
    return _Request(asked, history, tool_index, draft)


async def _render(read: _Request, prompts: ChatPrompts, first_kept: int) -> Prompt:
    asked, history, tool_index, _ = read
    items = [*filter(is_lasting, history.items[:first_kept]), *history.items[first_kept:]]
    messages = [{"role": "system", "content": asked.instructions}] if asked.instructions else []
    messages += await offload(history.weight, chat_messages, items, tool_index.shown_name)
    if not messages:
        raise invalid("input", "`input` holds nothing to answer.")
    conversation = Conversation(
        messages=messages,
        tools=tool_index.tool_config.shown(),
        template_kwargs=asked.chat_template_kwargs or {},
        reasoning_effort=asked.reasoning.effort if asked.reasoning else None,
        verbosity=asked.text.verbosity if asked.text else None,
    )
    try:
        return await prompts.render(conversation)
    except ApiError as error:
        if error.param and error.param.startswith("messages"):
            error.param = "input"
        raise


async def _first_to_keep(read: _Request, prompts: ChatPrompts, context: int) -> int:
    """Find the fewest old turns whose removal makes room for an answer."""
    prompt_limit = context - min(read.asked.max_output_tokens or context // 8 or 1, context // 2)
    items = read.history.items
    starts = [0, *(index for index, item in enumerate(items) if index and item.get("role") == "user")]

    async def fits(first_kept: int) -> bool:
        try:
            return len((await _render(read, prompts, first_kept)).tokens) <= prompt_limit
        except ApiError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    # Most histories fit whole, so the search tries that first.
    low, high, turn = 0, len(starts) - 1, 0
    while low < high:
        if await fits(starts[turn]):
            high = turn
        else:
            low = turn + 1
        turn = (low + high) // 2
    return starts[low]


def _shape(asked: TextFormat | None) -> OutputFormat | None:
    if asked is None or asked.type == "text":
        return None
    if asked.type == "json_object":
        return OutputFormat("json_schema", ANY_OBJECT, "text.format")
    return OutputFormat("json_schema", required(asked.schema_, "text.format.schema"), "text.format.schema")


def _view(read: _Request, sampling: Sampling | ResponseRequest) -> dict[str, Any]:
    """Build the renderer's view. If no model is available, `sampling` is the request, without defaults."""
    asked, tool_index = read.asked, read.tool_index
    echo = {name: value for name in sorted(_ECHOED) if (value := getattr(asked, name)) is not None}
    echo |= sampling.model_dump(
        include={"temperature", "top_p", "presence_penalty", "frequency_penalty"}, exclude_none=True
    )
    echo |= {"tools": tool_index.echoed_tools(), "tool_choice": tool_index.echoed_choice()}
    if asked.text:
        echo["text"] = _echoed_text(asked.text)
    if reasoning := asked.reasoning:
        echo["reasoning"] = {
            "effort": _NEAREST_EFFORT.get(reasoning.effort or "", reasoning.effort),
            "summary": None if reasoning.summary == "none" else reasoning.summary,
        }
    view: dict[str, Any] = {"echo": echo, "calls": tool_index.calls()}
    if asked.include_reasoning is False:
        view["hide_reasoning"] = True
    if read.draft.prewarm:
        view["prewarm"] = True
    return view


def _echoed_text(text: TextOptions) -> dict[str, Any]:
    asked = text.format
    shown: dict[str, Any] = {"type": asked.type if asked else "text"}
    if asked and asked.type == "json_schema":
        shown |= {
            "name": asked.name or "response",
            "description": asked.description,
            "schema": asked.schema_,
            "strict": bool(asked.strict),
        }
    return {"format": shown} | ({"verbosity": text.verbosity} if text.verbosity else {})
