"""Reads a Messages request's turns and tools."""

from typing import Any

from tailrace_gateway.api.chat.conversation import assistant_message, tool_call
from tailrace_gateway.api.common.content import ImageLink, Piece, joined, not_text, note_for, only_text
from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.tools import Offer, Toolbox
from tailrace_gateway.prompting import Conversation
from tailrace_schemas.api.messages import Block, CountTokensRequest

# Claude Code changes this block with every request, which would defeat the engines' prefix caches.
_BILLING_HEADER = "x-anthropic-billing-header"
# What only Anthropic's servers can read or have done.
_SKIPPED = ("redacted_thinking", "server_tool_use", "mcp_tool_use", "container_upload", "fallback")


def read_messages(asked: CountTokensRequest) -> tuple[Conversation, Toolbox]:
    messages: list[dict[str, Any]] = []
    if system := _system(asked.system or "", "system"):
        messages.append({"role": "system", "content": system})
    for index, turn in enumerate(asked.messages):
        param = f"messages[{index}].content"
        if turn.role == "system":
            messages.append({"role": "system", "content": _system(turn.content, param)})
        elif isinstance(turn.content, str):
            messages.append({"role": turn.role, "content": turn.content})
        else:
            messages += (_user if turn.role == "user" else _assistant)(turn.content, param)
    prefilled = _is_prefill(messages[-1])
    if prefilled and not messages[-1]["content"]:
        prefilled, messages = False, messages[:-1] or messages
    toolbox = _toolbox(asked)
    conversation = Conversation(
        messages=messages,
        tools=toolbox.shown(),
        template_kwargs=asked.chat_template_kwargs or {},
        add_generation_prompt=not prefilled,
        continue_final_message=prefilled,
        reasoning_effort=asked.output_config.effort if asked.output_config else None,
        thinking=asked.thinking.type != "disabled" if asked.thinking else None,
    )
    return conversation, toolbox


def _is_prefill(last: dict[str, Any]) -> bool:
    return last["role"] == "assistant" and "tool_calls" not in last


def _system(content: str | list[Block], param: str) -> str:
    if isinstance(content, str):
        return content.partition("\n")[2] if content.startswith(_BILLING_HEADER) else content
    return "\n".join(text for text in _texts(content, param) if not text.startswith(_BILLING_HEADER))


def _texts(content: str | list[Block] | dict[str, Any] | None, param: str) -> list[str]:
    return only_text(_pieces(content, param))


def _pieces(
    content: str | list[Block] | dict[str, Any] | None, param: str, is_result: bool = False
) -> list[Piece]:
    if isinstance(content, dict):
        raise invalid(param, f"`{param}` must be text or a list of blocks.")
    if content is None or isinstance(content, str):
        return [content] if content else []
    return [_piece(block, f"{param}[{index}]", is_result) for index, block in enumerate(content)]


def _piece(block: Block, param: str, is_result: bool = False) -> Piece:
    if block.type == "image":
        return ImageLink(_url(block.source), param)
    if block.type == "text":
        return _required(block.text, f"{param}.text")
    if block.type == "tool_reference":
        return _required(block.tool_name, f"{param}.tool_name")
    if block.type in ("search_result", "compaction"):
        return "\n".join(_texts(block.content, f"{param}.content"))
    source = block.source if block.type == "document" and isinstance(block.source, dict) else {}
    if source.get("type") == "text" and isinstance(text := source.get("data"), str):
        return text
    if is_result:
        return note_for(block.type, param)
    raise not_text(block.type, param)


def _url(source: dict[str, Any] | str | None) -> str:
    match source:
        case {"type": "base64", "data": str(data)}:
            return f"data:;base64,{data}"
        case {"type": "url", "url": str(url)}:
            return url
    return ""


def _required(value: str | None, param: str) -> str:
    if value is None:
        raise invalid(param, f"`{param}` is required.", "missing_required_parameter")
    return value


def _is_skipped(block: Block) -> bool:
    return block.type in _SKIPPED or block.type.endswith("_tool_result")


def _user(blocks: list[Block], param: str) -> list[dict[str, Any]]:
    """Results become tool messages, which must follow their calls directly."""
    results, pieces = [], []
    for index, block in enumerate(blocks):
        at = f"{param}[{index}]"
        if block.type != "tool_result":
            if not _is_skipped(block):
                pieces.append(_piece(block, at))
            continue
        output = joined(_pieces(block.content, f"{at}.content", is_result=True))
        if block.is_error and isinstance(output, list):
            output = ["Error:", *output]
        elif block.is_error and isinstance(output, str) and "error" not in output[:40].lower():
            output = f"Error: {output}"
        call_id = _required(block.tool_use_id, f"{at}.tool_use_id")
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
                tool_call(_required(block.id, f"{at}.id"), _required(block.name, f"{at}.name"), block.input)
            )
        elif not _is_skipped(block):
            texts += only_text([_piece(block, at)])
    return [assistant_message(texts, thoughts, calls)]


def _toolbox(asked: CountTokensRequest) -> Toolbox:
    offers = []
    for index, tool in enumerate(asked.tools or ()):
        if tool.type in (None, "custom"):
            name, param = _required(tool.name, f"tools[{index}].name"), f"tools[{index}].input_schema"
            offers.append(Offer.of(name, tool.description, tool.input_schema, param, tool.strict))
    if (choice := asked.tool_choice) is None:
        return Toolbox(offers)
    parallel = not choice.disable_parallel_tool_use
    if choice.type == "tool":
        return Toolbox(offers, "named", [_required(choice.name, "tool_choice.name")], parallel)
    return Toolbox(offers, "required" if choice.type == "any" else choice.type, None, parallel)
