"""Writes a history in the dialect of one chat template, so that the template shows all of it."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal

from tailrace_gateway.prompting import tools as tool_text
from tailrace_gateway.prompting.budget import Budget
from tailrace_gateway.prompting.conversation import Message, Tool
from tailrace_gateway.prompting.turns import EarlierCall, HistoryTurn, merged, paragraphs, read_turns

_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_INSTRUCTING = ("system", "developer")


@dataclass(frozen=True, slots=True)
class Dialect:
    """A template's features. The defaults assume only alternating user and assistant turns."""

    # `tools` must be a list even when there are none.
    tools_always: bool = False
    content_as_parts: bool = False
    # Every assistant message must have the reasoning field.
    reasoning_always: bool = False
    empty_answer: str = ""
    system: bool = False
    # The template moves the system prompt into the last message, if that is the user's, or else drops it.
    system_needs_user_last: bool = False
    several_systems: bool = False
    late_system: bool = False
    developer: bool = False
    repeated_roles: bool = False
    opens_without_user: bool = False

    tools: bool = False
    tools_need_system: bool = False
    bare_tools: bool = False
    # This example call goes into the text that describes tools to a template without `tools`.
    call_example: str = tool_text.HERMES_EXAMPLE
    # This is the type of the arguments in `tool_calls`. With `text`, calls go into the content instead.
    calls: Literal["object", "string", "text"] = "text"
    calls_without_tools: bool = False
    # With `text`, this opens a JSON array of calls, for a model family that does not write hermes blocks.
    array_opener: str | None = None
    tool_role: bool = False
    call_ids: str = "opaque"
    content_beside_calls: str | None = ""
    text_beside_calls: Literal["same", "before", "result"] = "same"
    parallel_calls: bool = False
    user_after_result: bool = False
    ends_with_calls: bool = True
    # This names the message field for reasoning. `parts` and `blocks` put it in the content instead.
    reasoning: str | None = "reasoning_content"


def template_input(
    messages: list[Message],
    tools: list[Tool],
    dialect: Dialect,
    budget: Budget,
    instruction: str | None = None,
) -> dict[str, Any]:
    turns = read_turns(messages, budget)
    dialect = _narrowed(dialect, turns, bool(tools))
    if turns and not dialect.ends_with_calls:
        for call in turns[-1].calls:
            call.result = call.result or ""
    if tools and not dialect.tools:
        turns, tools = _with_instruction(turns, tool_text.describe(tools, dialect.call_example, budget)), []
    elif not dialect.bare_tools:
        tools = [tool_text.completed(tool) for tool in tools]
    if instruction or (tools and dialect.tools_need_system):
        turns = _with_instruction(turns, instruction or "")
    _assign_ids(turns, dialect.call_ids, budget)
    if not dialect.tool_role:
        turns = list(_results_as_user_turns(turns, budget))
    turns = _in_order(_with_known_roles(turns, dialect), dialect, budget)
    written = []
    for turn in turns:
        for part in _split(turn, dialect):
            budget.check()
            written.append(_message(part, dialect))
            written.extend(_result(call, dialect) for call in part.calls if call.result is not None)
    return {"messages": written, "tools": tools or ([] if dialect.tools_always else None)}


def _narrowed(dialect: Dialect, turns: list[HistoryTurn], has_tools: bool) -> Dialect:
    """Adjust the dialect for the features that depend on this particular conversation."""
    if not has_tools and not dialect.calls_without_tools:
        dialect = replace(dialect, calls="text")
    if dialect.system_needs_user_last and turns and turns[-1].role == "assistant":
        dialect = replace(dialect, system=False)
    # Once one assistant message is made of blocks, all must be.
    if dialect.reasoning == "blocks" and any(turn.reasoning for turn in turns):
        dialect = replace(dialect, reasoning_always=True)
    return dialect


def _with_instruction(turns: list[HistoryTurn], text: str) -> list[HistoryTurn]:
    if turns and turns[0].role in _INSTRUCTING:
        return [replace(turns[0], text=paragraphs(turns[0].text, text)), *turns[1:]]
    return [HistoryTurn("system", text), *turns]


def _assign_ids(turns: list[HistoryTurn], rule: str, budget: Budget) -> None:
    """Give each call a valid id. It depends only on earlier calls, so a growing history keeps its prefix."""
    seen = set()
    for index, call in enumerate(call for turn in turns for call in turn.calls):
        budget.check()
        if rule == "kimi":
            call.id = f"functions.{call.name}:{index}"
        elif not call.id or call.id in seen or (rule == "mistral" and not _MISTRAL_ID.fullmatch(call.id)):
            call.id = hashlib.sha256(f"{index}:{call.id!a}".encode()).hexdigest()[:9]
        seen.add(call.id)


def _results_as_user_turns(turns: list[HistoryTurn], budget: Budget) -> Iterator[HistoryTurn]:
    for turn in turns:
        budget.check()
        results = [tool_text.hermes_result(call.result) for call in turn.calls if call.result is not None]
        for call in turn.calls:
            call.result = None
        yield turn
        if results:
            yield HistoryTurn("user", "\n".join([*results, tool_text.AFTER_RESULTS]))


def _with_known_roles(turns: list[HistoryTurn], dialect: Dialect) -> list[HistoryTurn]:
    leading = len(list(takewhile(lambda turn: turn.role in _INSTRUCTING, turns)))
    for index, turn in enumerate(turns):
        if turn.role == "tool":
            turn.role, turn.text = "user", f"The result of a tool call:\n{turn.text}"
        elif turn.role in _INSTRUCTING:
            if not (dialect.system if index < leading else dialect.late_system):
                turn.role = "user"
            elif not dialect.developer:
                turn.role = "system"
    if leading and not (dialect.system and dialect.several_systems):
        return [merged(turns[:leading]), *turns[leading:]]
    return turns


def _in_order(turns: list[HistoryTurn], dialect: Dialect, budget: Budget) -> list[HistoryTurn]:
    """Merge and insert turns, for templates that require a particular order of roles."""
    groups: list[list[HistoryTurn]] = []
    opened = dialect.opens_without_user
    for turn in turns:
        budget.check()
        last = groups[-1][-1] if groups else HistoryTurn("")
        after_result = any(call.result is not None for call in last.calls)
        if turn.role == "assistant" and not opened:
            groups.append([HistoryTurn("user")])
        elif turn.role == "user" and last.calls and not dialect.user_after_result and dialect.calls != "text":
            groups.append([HistoryTurn("assistant")])
        opened = opened or turn.role not in _INSTRUCTING
        repeats = turn.role == last.role and turn.role not in _INSTRUCTING and not after_result
        if repeats and not dialect.repeated_roles:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [merged(group) for group in groups] + ([] if opened else [HistoryTurn("user")])


def _split(turn: HistoryTurn, dialect: Dialect) -> list[HistoryTurn]:
    """Split a turn if the template's messages cannot hold text beside calls, or more than one call."""
    if not turn.calls or dialect.calls == "text":
        return [turn]
    turns = []
    if turn.text and dialect.text_beside_calls != "same":
        if dialect.text_beside_calls == "before":
            turns.append(HistoryTurn("assistant", turn.text, turn.name))
        else:
            first = turn.calls[0]
            first.result = paragraphs(
                f"(With this call, the assistant said: {turn.text})", first.result or ""
            )
        turn = replace(turn, text="")
    if dialect.parallel_calls:
        return [*turns, turn]
    rest = (HistoryTurn("assistant", calls=[call]) for call in turn.calls[1:])
    return [*turns, replace(turn, calls=turn.calls[:1]), *rest]


def _message(turn: HistoryTurn, dialect: Dialect) -> Message:
    message: Message = {"role": turn.role}
    if turn.name:
        message["name"] = turn.name
    if turn.role != "assistant":
        return message | {"content": _content(turn.text, dialect)}
    text: str | None = turn.text
    if not turn.calls:
        text = text or dialect.empty_answer
    elif dialect.calls == "text":
        text = "\n".join(filter(None, (text, tool_text.written_calls(turn.calls, dialect.array_opener))))
    else:
        text = text or dialect.content_beside_calls
        message["tool_calls"] = [_call(call, dialect) for call in turn.calls]
    message["content"] = None if text is None else _content(text, dialect)
    if turn.reasoning or dialect.reasoning_always:
        message |= _reasoning(turn.reasoning, text or "", dialect.reasoning)
    return message


def _content(text: str, dialect: Dialect) -> str | list[dict[str, str]]:
    return [{"type": "text", "text": text}] if dialect.content_as_parts else text


def _reasoning(reasoning: str, text: str, field: str | None) -> Message:
    match field:
        case None:
            return {}
        case "parts":
            return {"content": [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]}
        case "blocks":
            answer = [{"type": "response", "text": text}] if text else []
            thoughts = [{"type": "thoughts", "text": reasoning}] if reasoning else []
            return {"content": {"blocks": thoughts + answer}}
    return {field: reasoning}


def _call(call: EarlierCall, dialect: Dialect) -> dict[str, Any]:
    arguments = (
        json.dumps(call.arguments, ensure_ascii=False) if dialect.calls == "string" else call.arguments
    )
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _result(call: EarlierCall, dialect: Dialect) -> Message:
    content = _content(call.result or "", dialect)
    return {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": content}
