"""Converts Responses items to their stored and listed form, and to chat messages."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tailrace_gateway.api.chat.conversation import assistant_message, tool_call
from tailrace_gateway.api.common.content import (
    ImageLink,
    Piece,
    joined,
    note_for_unseen_image,
    pieces_of,
    texts_of,
)
from tailrace_gateway.prompting.turns import text_of
from tailrace_runtime.encoding.json_values import dumps
from tailrace_schemas.api.response_items import (
    AdditionalTools,
    AgentMessage,
    CallOutputItem,
    CompactionItem,
    ConfigurationUpdate,
    CustomCallItem,
    FunctionCallItem,
    InputItem,
    McpApprovalItem,
    McpCallItem,
    McpListItem,
    MessageItem,
    ReasoningItem,
    TimeReminder,
)

Item = dict[str, Any]

_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "additional_tools": "at",
    "tool_search_output": "tso",
    "configuration_update": "cfg",
    "compaction": "cmp",
    "mcp_list_tools": "mcpl",
    "mcp_call": "mcp",
    "mcp_approval_request": "mcpr",
    "mcp_approval_response": "mcpa",
}
TOOL_ITEMS = ("additional_tools", "tool_search_output")
# These items add no message, but apply to every later turn.
SETTING_ITEMS = (*TOOL_ITEMS, "configuration_update")
# This takes the place of an item that was deleted or summarized, so that the others keep their positions.
ABSENT: Item = {"type": "absent"}
_UNSEEN_ITEMS = (*SETTING_ITEMS, ABSENT["type"], "compaction", "mcp_list_tools", "mcp_approval_request")
# The `encrypted_content` of Tailrace's own `compaction` items begins with this.
OWN_COMPACTION = "tailrace1."
_COMPACTED = "[Earlier turns were left out, because only the provider that compacted them can read them.]"
_ITEM_ID = re.compile(r"[a-z]+_([a-z2-7]{32})[io]\d+")


def item_id(kind: str, response_id: str, suffix: str) -> str:
    """Build an item id that contains its response's id, so that `item_reference` needs no index."""
    return f"{_PREFIXES[kind]}_{response_id[-32:]}{suffix}"


def response_of(item: str) -> str | None:
    return f"resp_{match[1]}" if (match := _ITEM_ID.fullmatch(item)) else None


def with_ids(items: list[Item | None], response_id: str, taken: set[str]) -> list[Item]:
    """Give each item whose id is missing or `taken` a new one, based on its position. Add all to `taken`."""
    named = []
    for index, item in enumerate(items):
        if item and (not item.get("id") or item["id"] in taken):
            item = item | {"id": item_id(item["type"], response_id, f"i{index}")}
        if item:
            taken.add(item["id"])
        named.append(item or ABSENT)
    return named


def is_lasting(item: Item) -> bool:
    """Return whether truncation keeps the item, however old it is."""
    return item["type"] in SETTING_ITEMS or item.get("role") in ("system", "developer")


def output_text(text: str, logprobs: list[Any]) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def message_item(role: str, pieces: Sequence[Piece]) -> Item:
    parts = [output_text(str(one), []) if role == "assistant" else _input_part(one) for one in pieces]
    return {"type": "message", "role": role, "status": "completed", "content": parts}


def stored_item(item: InputItem, param: str) -> Item | None:
    """Return the item's stored form, or None if it is not part of the conversation."""
    if isinstance(item, MessageItem):
        read = pieces_of if item.role == "user" else texts_of
        stored = message_item(item.role, read(item.content, f"{param}.content"))
        if item.phase:
            stored["phase"] = item.phase
    elif isinstance(item, ReasoningItem):
        summary = [_part("summary_text", text) for text in texts_of(item.summary, f"{param}.summary")]
        stored = {"type": "reasoning", "summary": summary}
        if texts := texts_of(item.content, f"{param}.content"):
            stored["content"] = [_part("reasoning_text", text) for text in texts]
    elif isinstance(item, CallOutputItem):
        pieces = pieces_of(item.output, f"{param}.output", is_result=True)
        output = item.output if isinstance(item.output, str) else [_input_part(one) for one in pieces]
        stored = item.model_dump(exclude={"output"}, exclude_none=True)
        stored |= {"output": output, "status": "completed"}
    elif isinstance(item, AdditionalTools):
        stored = item.model_dump(exclude_none=True) | {"param": param}
        if item.type == "additional_tools":
            stored["role"] = "developer"
        else:
            stored |= {"execution": item.execution or "server", "status": "completed"}
    elif isinstance(item, FunctionCallItem):
        stored = item.model_dump(exclude_none=True)
        stored |= {"arguments": item.arguments or "", "status": "completed"}
    elif isinstance(item, CustomCallItem):
        stored = item.model_dump(exclude_none=True) | {"status": "completed"}
    elif isinstance(item, ConfigurationUpdate):
        stored = item.model_dump(exclude_none=True, by_alias=True)
    elif isinstance(item, AgentMessage):
        sender = [f"Message from the agent {item.author}:"] if item.author else []
        stored = message_item("user", sender + texts_of(item.content, f"{param}.content", is_result=True))
    elif isinstance(item, TimeReminder):
        stored = message_item("system", [f"The time is now {item.current_time}."])
    elif isinstance(item, CompactionItem):
        is_own = (item.encrypted_content or "").startswith(OWN_COMPACTION)
        stored = item.model_dump(exclude_none=True) if is_own else message_item("user", [_COMPACTED])
    elif isinstance(item, McpListItem | McpCallItem | McpApprovalItem):
        stored = item.model_dump(exclude_none=True)
    else:
        return None
    if item.id:
        stored["id"] = item.id
    return stored


def to_store(items: list[Item], sees_images: bool) -> tuple[list[Item], int]:
    """Return the items to store and their images' bytes. Without vision, a tool's image becomes a note."""
    image_bytes = 0

    def kept(part: dict[str, Any], is_result: bool) -> dict[str, Any]:
        nonlocal image_bytes
        if isinstance(piece := _piece(part), str):
            return part
        if not sees_images:
            return _input_part(note_for_unseen_image(piece, is_result=is_result))
        image_bytes += len(piece.url)
        return _without_param(part)

    stored = []
    for item in items:
        field = "content" if item["type"] == "message" else "output"
        if isinstance(parts := item.get(field), list):
            item = item | {field: [kept(part, field == "output") for part in parts]}
        stored.append(_without_param(item))
    return stored, image_bytes


def _without_param(fields: dict[str, Any]) -> dict[str, Any]:
    """Remove `param`, the path in the request. Only that request's errors use it, not later turns."""
    return {name: value for name, value in fields.items() if name != "param"} if "param" in fields else fields


def chat_messages(items: list[Item], shown_name: Callable[[str, str | None], str]) -> list[dict[str, Any]]:
    """Convert items to chat messages, merging each turn's reasoning, text and calls into one message."""
    messages: list[dict[str, Any]] = []
    turn: list[Item] = []
    for item in _seen_by_model(items):
        kind = item["type"]
        is_output = kind.endswith("_output")
        by_model = not is_output and item.get("role", "assistant") == "assistant"
        if turn and (not by_model or (turn[-1]["type"] == kind == "message")):
            messages += _assistant(turn, shown_name)
            turn = []
        if by_model:
            turn.append(item)
        elif is_output:
            name = shown_name(item["name"], item.get("namespace")) if "name" in item else None
            result = {"tool_call_id": item.get("call_id"), "name": name, "content": _content(item["output"])}
            messages.append({"role": "tool", **result})
        else:
            # A summary carries the system's messages that it has replaced.
            messages += [{"role": "system", "content": rule} for rule in item.get("rules", ())]
            messages.append({"role": item["role"], "content": _content(item["content"])})
    return messages + _assistant(turn, shown_name)


def _seen_by_model(items: list[Item]) -> Iterator[Item]:
    """Leave out what adds no message. An MCP call, or its refusal, becomes a function's call and output."""
    requests = {item.get("id"): item for item in items if item["type"] == "mcp_approval_request"}
    for number, item in enumerate(items):
        if item["type"] == "mcp_call":
            call, result = item, _mcp_result(item)
        elif item["type"] == "mcp_approval_response":
            call = {} if item["approve"] else requests.get(item["approval_request_id"], {})
            result = f"The user did not approve this call. {item.get('reason', '')}".strip()
        else:
            if item["type"] not in _UNSEEN_ITEMS:
                yield item
            continue
        if call.get("name"):
            named = {"call_id": f"mcp_{number}", "name": call["name"], "namespace": call["server_label"]}
            yield {"type": "function_call", "arguments": call["arguments"], **named}
            yield {"type": "function_call_output", "output": result, **named}


def _mcp_result(call: Item) -> str:
    if error := call.get("error"):
        reason = error if isinstance(error, str) else error.get("message") or error.get("content")
        return f"The call failed: {reason}"
    return "The call did not finish." if call.get("output") is None else str(call["output"])


def _assistant(turn: list[Item], shown_name: Callable[[str, str | None], str]) -> list[dict[str, Any]]:
    texts, thoughts, calls = [], [], []
    for item in turn:
        if item["type"] == "message":
            texts.append(text_of(item["content"]))
        elif item["type"] == "reasoning":
            thoughts.append(text_of(item.get("content") or item["summary"]))
        else:
            custom = item["type"] == "custom_tool_call"
            arguments = dumps({"input": item["input"]}).decode() if custom else item["arguments"]
            calls.append(
                tool_call(item["call_id"], shown_name(item["name"], item.get("namespace")), arguments)
            )
    return [assistant_message(texts, thoughts, calls)] if texts or any(thoughts) or calls else []


def _part(kind: str, text: str) -> dict[str, str]:
    return {"type": kind, "text": text}


def _input_part(piece: Piece) -> dict[str, str]:
    if isinstance(piece, str):
        return _part("input_text", piece)
    return {"type": "input_image", "image_url": piece.url, "detail": "auto", "param": piece.param}


def _piece(part: dict[str, Any]) -> Piece:
    """Convert a part to a piece. A stored image has no `param`, so its errors name `input`."""
    return ImageLink(part["image_url"], part.get("param", "input")) if "image_url" in part else part["text"]


def _content(content: str | list[dict[str, Any]]) -> str | list[Piece]:
    return content if isinstance(content, str) else joined([_piece(part) for part in content])
