"""Normalizes a chat history to one canonical form, however the client wrote it."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import LARGE_BYTES
from tailrace_gateway.prompting.budget import Budget
from tailrace_gateway.prompting.conversation import Message
from tailrace_runtime.encoding.json_size import JsonSize
from tailrace_runtime.encoding.json_values import loads, well_formed


@dataclass(slots=True)
class EarlierCall:
    id: str
    name: str
    arguments: dict[str, Any]
    result: str | None = None


@dataclass(slots=True)
class HistoryTurn:
    """One turn. Results are stored on their calls, so the role `tool` marks a result that matches no call."""

    role: str
    text: str = ""
    name: str | None = None
    reasoning: str = ""
    calls: list[EarlierCall] = field(default_factory=list)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def merged(turns: list[HistoryTurn]) -> HistoryTurn:
    """Combine several turns into one that has the role of the first."""
    if len(turns) == 1:
        return turns[0]
    return HistoryTurn(
        turns[0].role,
        paragraphs(*(turn.text for turn in turns)),
        turns[0].name,
        paragraphs(*(turn.reasoning for turn in turns)),
        [call for turn in turns for call in turn.calls],
    )


def text_of(content: str | list[dict[str, Any]] | None) -> str:
    return "\n".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def read_turns(messages: list[Message], budget: Budget) -> list[HistoryTurn]:
    groups: list[list[HistoryTurn]] = []
    unanswered: dict[str, list[EarlierCall]] = {}
    named_ids = {message.get("tool_call_id") for message in messages}
    awaiting_results = False
    _check_arguments(messages, budget)
    for message in messages:
        budget.check()
        turn = HistoryTurn(message["role"], text_of(message.get("content")), message.get("name"))
        if turn.role == "tool":
            awaiting_results = False
            if call := _answered_call(message, unanswered, named_ids):
                call.result = turn.text
                continue
        elif turn.role == "assistant":
            turn.reasoning = message.get("reasoning_content") or ""
            turn.calls = [_read_call(call, budget) for call in message.get("tool_calls") or ()]
            # Some clients give every call the same id. Then results go to the newest turn, in its order.
            for call in reversed(turn.calls):
                unanswered.setdefault(call.id, []).append(call)
        # An assistant message between a call and its result belongs to the turn that made the call.
        if awaiting_results and turn.role == "assistant":
            groups[-1].append(turn)
        else:
            groups.append([turn])
            awaiting_results = bool(turn.calls)
    return [merged(group) for group in groups]


def _answered_call(
    message: Message, unanswered: dict[str, list[EarlierCall]], named_ids: set[str | None]
) -> EarlierCall | None:
    call_id = message.get("tool_call_id") or ""
    if not call_id and call_id not in unanswered and len(unanswered) == 1:
        # A result without an id answers the only open call, unless another result or tool name claims it.
        ((call_id, calls),) = unanswered.items()
        if call_id in named_ids or message.get("name") not in (None, calls[-1].name):
            return None
    if call_id not in unanswered:
        return None
    call = unanswered[call_id].pop()
    if not unanswered[call_id]:
        del unanswered[call_id]
    return call


def _check_arguments(messages: list[Message], budget: Budget) -> None:
    """Apply the body's limits to all calls' JSON arguments before parsing. The body held them as strings."""
    extent = JsonSize()
    for message in messages:
        for call in message.get("tool_calls") or ():
            budget.check()
            if isinstance(arguments := call["function"].get("arguments"), str):
                if len(arguments) > LARGE_BYTES:
                    budget.need_thread()
                if excess := extent.begin_text().add(well_formed(arguments).encode()).excess:
                    problem = f"The arguments of the earlier calls hold {excess}."
                    raise ApiError(400, problem, param="messages")


def _read_call(call: dict[str, Any], budget: Budget) -> EarlierCall:
    budget.check()
    function = call["function"]
    return EarlierCall(call.get("id") or "", function["name"], _read_arguments(function.get("arguments")))


def _read_arguments(arguments: Any) -> dict[str, Any]:
    """Parse arguments. Templates need an object, so keep any other value whole under one key."""
    value = arguments
    if isinstance(arguments, str):
        with suppress(ValueError):
            value = loads(well_formed(arguments).strip().encode() or b"{}", lenient=True)
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"raw_arguments": arguments}
