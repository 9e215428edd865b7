"""Builds the constraint that an engine enforces from the various structured-output and tool options."""

from typing import Any, NamedTuple

from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.json_schemas import check_regex, check_schema, check_size
from tailrace_gateway.api.common.tools import ToolConfig
from tailrace_gateway.api.common.validation import refuse
from tailrace_gateway.api.common.wire import json_object
from tailrace_schemas.api.generation import Generation, ResponseFormat, StructuredOutputs
from tailrace_schemas.records.job import Constraint

ANY_OBJECT = {"type": "object"}


class OutputFormat(NamedTuple):
    """A constraint on the answer's text, such as a JSON Schema or a regex."""

    # `kind` names the field of `Constraint` that receives the value.
    kind: str
    value: Any
    param: str


def requested_output_format(asked: ResponseFormat | None) -> OutputFormat | None:
    if asked is None or asked.type == "text":
        return None
    if asked.type == "json_object":
        return OutputFormat("json_schema", ANY_OBJECT, "response_format")
    if asked.type == "structural_tag":
        return OutputFormat("structural_tag", asked.model_dump(exclude_none=True), "response_format")
    if asked.json_schema is None:
        raise invalid("response_format.json_schema", "`response_format.json_schema` is required.")
    return OutputFormat("json_schema", asked.json_schema.schema_, "response_format.json_schema.schema")


async def constraint_for(
    shape: OutputFormat | None, tool_config: ToolConfig, has_tool_format: bool
) -> Constraint | None:
    """Return the constraint, or None if nothing needs enforcing. Raise `ApiError` for a bad schema."""
    if shape and shape.kind == "regex":
        await check_regex(shape.value, shape.param)
    elif shape and shape.kind == "json_schema":
        await check_schema(shape.value, shape.param, enforced=True)
    if tool_config.needs_grammar() and not has_tool_format:
        raise invalid(
            "tool_choice", "This model is served without a tool-call parser, so calls cannot be enforced."
        )
    constrained = shape is not None or tool_config.needs_grammar()
    await tool_config.check_schemas(constrained)
    if not constrained:
        return None
    constraint = Constraint(
        tools=[offer.tool() for offer in tool_config.callable()] if has_tool_format else [],
        require_call=tool_config.forced,
        parallel_calls=tool_config.parallel and tool_config.mode != "named",
    )
    if shape is not None and not tool_config.forced:
        setattr(constraint, shape.kind, shape.value)
    return constraint


def single_output_format(options: Generation, own: OutputFormat | None) -> OutputFormat | None:
    """Return the shape set in the API's own field or in one of vLLM's. Reject a request with several."""
    asked = [
        ("json_schema", options.guided_json, "guided_json"),
        ("regex", options.guided_regex, "guided_regex"),
        ("choice", options.guided_choice, "guided_choice"),
        ("grammar", options.guided_grammar, "guided_grammar"),
    ]
    if outputs := options.structured_outputs:
        refuse(StructuredOutputs.refused, outputs.model_extra or {}, "structured_outputs.")
        asked += [
            ("json_schema", outputs.json_, "structured_outputs.json"),
            ("json_schema", ANY_OBJECT if outputs.json_object else None, "structured_outputs.json_object"),
            ("regex", outputs.regex, "structured_outputs.regex"),
            ("choice", outputs.choice, "structured_outputs.choice"),
            ("grammar", outputs.grammar, "structured_outputs.grammar"),
            ("structural_tag", outputs.structural_tag, "structured_outputs.structural_tag"),
        ]
    shapes = ([own] if own else []) + [
        OutputFormat(kind, value, param) for kind, value, param in asked if value is not None
    ]
    if len(shapes) > 1:
        raise invalid(shapes[1].param, f"Give either `{shapes[0].param}` or `{shapes[1].param}`, not both.")
    if not shapes:
        return None
    (shape,) = shapes
    if shape.kind in ("json_schema", "structural_tag"):
        if isinstance(shape.value, str):
            shape = shape._replace(value=json_object(shape.value))
        if shape.value is None:
            raise invalid(shape.param, f"`{shape.param}` is not a JSON object.", "invalid_json_schema")
        check_size(shape.value, shape.param)
    if shape.kind == "structural_tag":
        shape = shape._replace(value=_tag_format(shape.value, shape.param))
    return shape


def _tag_format(tag: dict[str, Any], param: str) -> dict[str, Any]:
    """Return the tag's `format`, or build one from the legacy `structures`. Engines validate the rest."""
    if isinstance(whole := tag.get("format"), dict):
        return whole
    try:
        tags = [
            {
                "type": "tag",
                "begin": structure["begin"],
                "content": {"type": "json_schema", "json_schema": structure.get("schema") or {}},
                "end": structure["end"],
            }
            for structure in tag["structures"]
        ]
        return {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}
    except (KeyError, TypeError):
        message = (
            f"`{param}` needs a `format`, or `triggers` and `structures` that have a `begin` and an `end`."
        )
        raise invalid(param, message) from None
