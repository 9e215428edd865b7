"""The tools of a response, and its options for text and reasoning."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from tailrace_schemas.api.base import (
    MAX_TOOLS,
    Body,
    Items,
    JsonSchema,
    Label,
    Name,
    absent_means,
    at_most,
)
from tailrace_schemas.api.generation import (
    Effort,
    Verbosity,
)


class Flat(Body):
    """A body that may also come in Chat's shape, with its fields nested under a key named after the type."""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(kind := value.get("type"), str):
            nested = value.get(kind)
            return value | nested | {"type": kind} if isinstance(nested, dict) else value
        return value


class CustomToolFormat(Flat):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponseTool(Flat):
    """A `function`, a `custom` tool or a `namespace` of those. `McpTool` has the fields of the type `mcp`."""

    type: str = Field(examples=["function"])
    name: Name | None = None
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = absent_means(False)
    format: CustomToolFormat | None = None
    tools: "Annotated[Items[ResponseTool], Field(max_length=MAX_TOOLS)] | None" = None


class McpToolFilter(Body):
    """Matches the tools for which all of its fields hold."""

    tool_names: Annotated[Items[Name], Field(max_length=MAX_TOOLS)] | None = None
    read_only: bool | None = None


class McpApprovalFilters(Body):
    always: McpToolFilter | None = None
    never: McpToolFilter | None = None


class McpTool(Body):
    """The tools of an MCP server that the operator has listed, by its label or its exact URL."""

    type: Literal["mcp"]
    server_label: Name
    server_url: Label | None = None
    server_description: str | None = None
    allowed_tools: Annotated[Items[Name], Field(max_length=MAX_TOOLS)] | McpToolFilter | None = None
    require_approval: Literal["always", "never"] | McpApprovalFilters | None = absent_means("always")
    authorization: Annotated[str, Field(pattern=r"^[ -~]{0,16384}$")] | None = Field(
        default=None, description="A bearer token for the server."
    )
    headers: Annotated[dict[str, Annotated[str, Field(pattern=r"^[ -~]{0,16384}$")]], at_most(1)] | None = (
        Field(default=None, description="It may have only `Authorization`.")
    )

    refused: ClassVar[dict[str, Any]] = dict.fromkeys(["connector_id", "tunnel_id"])


class ToolName(Flat):
    type: str = Field(examples=["function"])
    name: Name | None = None
    namespace: Name | None = None
    server_label: Name | None = None


class ToolChoice(ToolName):
    """One tool by name, the tools of an MCP server, or `allowed_tools` with `mode` and `tools`."""

    mode: Literal["none", "auto", "required"] | None = None
    tools: Annotated[Items[ToolName], Field(max_length=MAX_TOOLS)] | None = None


class TextFormat(Flat):
    type: Literal["text", "json_object", "json_schema"]
    name: Label | None = None
    description: str | None = None
    schema_: JsonSchema | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Body):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
