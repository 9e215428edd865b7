"""Turns a Responses API request and its history into a generation request."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tailrace_gateway.api.common.constraints import ANY_OBJECT, OutputFormat
from tailrace_gateway.api.common.counting import token_count
from tailrace_gateway.api.common.errors import invalid, required
from tailrace_gateway.api.common.generation import Draft, chat_generation, opening_digest
from tailrace_gateway.api.common.images import ChatPrompts
from tailrace_gateway.api.common.mirroring import allow_mirror
from tailrace_gateway.api.common.moderation import ask_for_moderation, moderation_view
from tailrace_gateway.api.common.operations import Outcome
from tailrace_gateway.api.common.sampling import fit_prompt
from tailrace_gateway.api.responses.history import History
from tailrace_gateway.api.responses.items import Item, chat_messages, is_lasting
from tailrace_gateway.api.responses.summaries import Summaries
from tailrace_gateway.api.responses.tools import ToolIndex
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import offload
from tailrace_gateway.prompting import Conversation, Prompt
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.types import Caller, GenerationRequest, ServedModel
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.api.response_items import ConfigurationUpdate
from tailrace_schemas.api.response_options import ReasoningOptions, TextFormat, TextOptions
from tailrace_schemas.api.responses import ResponseRequest
from tailrace_schemas.records.job import Sampling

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
    # These are the history's items as the model is to see them, in the same positions.
    items: list[Item]
    weight: int
    tool_index: ToolIndex
    draft: Draft


class ResponseBuilder:
    def __init__(self, settings: StreamSettings, catalog: ModelCatalog, summaries: Summaries) -> None:
        self._settings, self._catalog, self._summaries = settings, catalog, summaries

    async def generation(
        self, asked: ResponseRequest, history: History, caller: Caller, *, with_turn: bool = False
    ) -> GenerationRequest:
        """Build the request. `with_turn` adds the items that are to be stored with it."""
        read = await self._read(asked, history, caller)
        model, first_kept, prompt = await self._prompt(read, caller)
        generation = await chat_generation(read.draft, model, prompt)
        generation.view = _view(read, generation.sampling)
        ask_for_moderation(generation, asked.moderation, caller)
        generation.store, generation.background = asked.store is not False, bool(asked.background)
        generation.weight, generation.earlier_users = history.weight, history.users
        if with_turn:
            generation.turn = await offload(history.weight, history.as_turn, first_kept, model.sees_images)
        fields = dict(asked) | {"input": None}
        return allow_mirror(generation, fields, partial(self.generation, asked, history))

    async def view_without_model(
        self, asked: ResponseRequest, history: History, caller: Caller
    ) -> dict[str, Any]:
        """Check a request as far as is possible while its model has no engine, and return its view."""
        return _view(await self._read(asked, history, caller), asked) | moderation_view(
            asked.moderation, caller
        )

    async def count(self, asked: ResponseRequest, history: History, caller: Caller) -> Outcome:
        model, _, prompt = await self._prompt(await self._read(asked, history, caller), caller)
        if asked.truncate_prompt_tokens is not None and not prompt.images:
            prompt = replace(
                prompt, tokens=fit_prompt(prompt.tokens, asked, asked.max_output_tokens, model.card, "input")
            )
        return token_count(model, prompt, history.weight, object="response.input_tokens")

    async def _read(self, asked: ResponseRequest, history: History, caller: Caller) -> _Request:
        if not history.items and not asked.instructions:
            raise invalid("input", "`input` is required.", "missing_required_parameter")
        items = await self._summaries.expand(history.items, caller.key_name)
        return await offload(history.weight, _request, asked, history, items)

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


def _request(asked: ResponseRequest, history: History, items: list[Item]) -> _Request:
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
        conversation=asked.conversation_id or _opening_digest(history.items, tool_index),
        prewarm=asked.generate is False,
    )
    return _Request(asked, items, history.weight, tool_index, draft)


async def _render(read: _Request, prompts: ChatPrompts, first_kept: int) -> Prompt:
    asked, items, weight, tool_index, _ = read
    items = [*filter(is_lasting, items[:first_kept]), *items[first_kept:]]
    messages = [{"role": "system", "content": asked.instructions}] if asked.instructions else []
    messages += await offload(weight, chat_messages, items, tool_index.shown_name)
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
    items = read.items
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
    if asked.conversation_id:
        echo["conversation"] = {"id": asked.conversation_id}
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
