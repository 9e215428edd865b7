"""Reads a Messages request's turns and tools."""

from typing import Any

from tailrace_gateway.api.chat.conversation import assistant_message, tool_call
from tailrace_gateway.api.common.content import (
    ImageLink,
    Piece,
    file_text,
    joined,
    labelled,
    not_text,
    note_for,
    only_text,
)
from tailrace_gateway.api.common.errors import invalid, required, unsupported
from tailrace_gateway.api.common.tools import ToolConfig
from tailrace_gateway.api.messages.tools import TOOL_CHANGES, messages_tool_config
from tailrace_gateway.prompting import Conversation
from tailrace_runtime.encoding.json_values import dumps
from tailrace_schemas.api.messages import Block, CountTokensRequest, Source

# Claude Code changes this block with every request, which would defeat the engines' prefix caches.
_BILLING_HEADER = "x-anthropic-billing-header"
# Only Anthropic's servers can read or produce these blocks.
_SKIPPED = (
    "redacted_thinking",
    "server_tool_use",
    "mcp_tool_use",
    "mcp_tool_listing",
    "container_upload",
    "fallback",
)


def read_messages(asked: CountTokensRequest) -> tuple[Conversation, ToolConfig]:
    messages: list[dict[str, Any]] = []
    if system := _system(asked.system or "", "system"):
        messages.append({"role": "system", "content": system})
    effort = asked.output_config.effort if asked.output_config else None
    last_by_user = max((index for index, turn in enumerate(asked.messages) if turn.role == "user"), default=0)
    for index, turn in enumerate(asked.messages):
        param = f"messages[{index}].content"
        if turn.role == "system":
            effort = (turn.output_config.effort if turn.output_config else None) or effort
            is_cleared = turn.clear_at == "next_user_message" and index < last_by_user
            if not is_cleared and (system := _system(turn.content or "", param)):
                messages.append({"role": "system", "content": system})
        elif isinstance(content := required(turn.content, param), str):
            messages.append({"role": turn.role, "content": content})
        else:
            messages += (_user if turn.role == "user" else _assistant)(content, param)
    if not messages:
        raise invalid("messages", "`messages` holds nothing to answer.")
    prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    if prefilled and not messages[-1]["content"]:
        prefilled, messages = False, messages[:-1] or messages
    tool_config = messages_tool_config(asked)
    conversation = Conversation(
        messages=messages,
        tools=tool_config.shown(),
        template_kwargs=asked.chat_template_kwargs or {},
        add_generation_prompt=not prefilled,
        continue_final_message=prefilled,
        reasoning_effort=effort,
        thinking=asked.thinking.is_on if asked.thinking else None,
    )
    return conversation, tool_config


def _system(content: str | list[Block], param: str) -> str:
    if isinstance(content, str):
        return content.partition("\n")[2] if content.startswith(_BILLING_HEADER) else content
    texts = only_text(_pieces(content, param))
    return "\n".join(text for text in texts if not text.startswith(_BILLING_HEADER))


def _pieces(
    content: str | list[Block] | dict[str, Any] | None, param: str, is_result: bool = False
) -> list[Piece]:
    if isinstance(content, dict):
        raise invalid(param, f"`{param}` must be text or a list of blocks.")
    if content is None or isinstance(content, str):
        return [content] if content else []
    return [
        piece
        for index, block in enumerate(content)
        for piece in _block(block, f"{param}[{index}]", is_result)
    ]


def _block(block: Block, param: str, is_result: bool = False) -> list[Piece]:
    match block.type:
        case "text":
            return [required(block.text, f"{param}.text")]
        case "image":
            return [ImageLink(_url(block.source), param)]
        case "document":
            labels = {"Title": block.title, "Context": block.context}
            return labelled("document", labels, _document(block.source, param, is_result))
        case "search_result":
            labels = {"Title": block.title, "Source": block.source if isinstance(block.source, str) else None}
            return labelled("search_result", labels, _pieces(block.content, f"{param}.content", is_result))
        case "compaction":
            return _pieces(block.content, f"{param}.content")
        case "tool_reference":
            return [required(block.tool_name, f"{param}.tool_name")]
        case "browser_state":
            return [f"The browser's tabs: {dumps(block.tabs or []).decode()}"]
    if block.type in _SKIPPED or block.type in TOOL_CHANGES or block.type.endswith("_tool_result"):
        return []
    if is_result:
        return [note_for(block.type, param)]
    raise not_text(block.type, param)


def _document(source: Source | str | None, param: str, is_result: bool) -> list[Piece]:
    match source:
        case Source(type="text", data=str(text)):
            return [text]
        case Source(type="content"):
            return _pieces(source.content, f"{param}.source.content", is_result)
        case Source(type="base64", data=str(data)) if decoded := file_text(source.media_type or "", data):
            return [decoded]
    if is_result:
        return [note_for("document", param)]
    raise unsupported(
        param, f"`{param}` is a document. Only text is supported, in a `text` or `content` source."
    )


def _url(source: Source | str | None) -> str:
    match source:
        case Source(type="base64", data=str(data)):
            return f"data:;base64,{data}"
        case Source(type="url", url=str(url)):
            return url
    return ""


def _user(blocks: list[Block], param: str) -> list[dict[str, Any]]:
    """Convert a user turn. Its tool results come first, since tool messages must directly follow calls."""
    results, pieces = [], []
    for index, block in enumerate(blocks):
        at = f"{param}[{index}]"
        if block.type != "tool_result":
            pieces += _block(block, at)
            continue
        output = joined(_pieces(block.content, f"{at}.content", is_result=True))
        if block.is_error and isinstance(output, list):
            output = ["Error:", *output]
        elif block.is_error and isinstance(output, str) and "error" not in output[:40].lower():
            output = f"Error: {output}"
        call_id = required(block.tool_use_id, f"{at}.tool_use_id")
        results.append({"role": "tool", "tool_call_id": call_id, "content": output})
    return [*results, {"role": "user", "content": joined(pieces)}] if pieces or not results else results


def _assistant(blocks: list[Block], param: str) -> list[dict[str, Any]]:
    texts: list[str] = []
    thoughts, calls = [], []
    for index, block in enumerate(blocks):
        at = f"{param}[{index}]"
        if block.type == "thinking":
            thoughts.append(block.thinking or "")
        elif block.type == "tool_use":
            calls.append(
                tool_call(required(block.id, f"{at}.id"), required(block.name, f"{at}.name"), block.input)
            )
        else:
            texts.append("\n".join(only_text(_block(block, at))))
    return [assistant_message(texts, thoughts, calls)]
