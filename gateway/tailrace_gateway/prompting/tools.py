"""Writes tools, calls and results as plain text, for templates that do not support them."""

import json
from typing import Any

from tailrace_gateway.prompting.budget import Budget
from tailrace_gateway.prompting.conversation import Tool
from tailrace_gateway.prompting.turns import EarlierCall

HERMES_EXAMPLE = '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
# Without this instruction, a small model repeats its call or echoes the result.
AFTER_RESULTS = "Use this result to answer in plain words."
_TYPES = ("string", "integer", "number", "boolean", "array", "object")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def describe(tools: list[Tool], call_example: str, budget: Budget) -> str:
    lines = ["You may call functions.", "<tools>"]
    for tool in tools:
        budget.check()
        lines.append(_json(tool))
    return "\n".join([*lines, "</tools>", "For each call, reply with:", call_example])


def written_calls(calls: list[EarlierCall], array_opener: str | None) -> str:
    envelopes = [{"name": call.name, "arguments": call.arguments} for call in calls]
    if array_opener:
        return array_opener + _json(envelopes)
    return "\n".join(f"<tool_call>\n{_json(envelope)}\n</tool_call>" for envelope in envelopes)


def hermes_result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"


def completed(tool: Tool) -> Tool:
    """Return the tool with the optional fields that some templates assume are present."""
    function = tool["function"]
    parameters = {"type": "object"} | (function.get("parameters") or {})
    parameters.setdefault("properties", {})
    described = {"name": function["name"], "description": function.get("description") or ""}
    return tool | {"function": described | function | described | {"parameters": parameters}}


def flattened(tool: Tool) -> Tool:
    """Move each parameter's schema into its description, for a template that fails on the full schema."""
    function = completed(tool)["function"]
    schema = dict(function["parameters"])
    properties = schema.pop("properties")
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "required": []}
    if isinstance(properties, dict):
        parameters["properties"] = {
            name: {"type": _main_type(value), "description": f"JSON Schema: {_json(value)}"}
            for name, value in properties.items()
        }
    if isinstance(schema.get("required"), list):
        parameters["required"] = schema.pop("required")
    del schema["type"]
    description = function["description"] + (
        f" JSON Schema of the arguments: {_json(schema)}" if schema else ""
    )
    return tool | {"function": function | {"description": description, "parameters": parameters}}


def _main_type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "string"
    choices = schema.get("anyOf") or schema.get("oneOf")
    if choices and isinstance(choices, list):
        return _main_type(choices[0])
    kind = schema.get("type", "object" if "$ref" in schema else "string")
    kinds = kind if isinstance(kind, list) else [kind]
    return next((kind for kind in kinds if kind in _TYPES), "string")
