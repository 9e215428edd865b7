"""A request's tools and its tool choice, in a form that is independent of the API."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tailrace_gateway.api.common.errors import invalid, quoted, unsupported
from tailrace_gateway.api.common.json_schemas import check_schema, check_size
from tailrace_runtime.encoding.json_schema import without_null_keywords
from tailrace_runtime.encoding.json_values import dumps
from tailrace_schemas.api.base import MAX_ALL_SCHEMAS_BYTES, MAX_SCHEMA_BYTES, MAX_TOOLS
from tailrace_schemas.records.job import Tool

# Codex and Claude Code add these hosted tools to their functions by default, and work without them.
DISPENSABLE = ("web_search", "tool_search", "advisor")


@dataclass(frozen=True, slots=True)
class ToolDefinition:
    # The template receives this: `name`, and any of `description`, `parameters` and `strict`.
    function: dict[str, Any]
    # Errors use this path to the tool's schema in the request.
    param: str
    strict: bool = False

    @classmethod
    def of(
        cls,
        name: str,
        description: str | None,
        parameters: dict[str, Any] | None,
        param: str,
        strict: bool | None,
    ) -> "ToolDefinition":
        function = {"name": name, "description": description, "parameters": parameters}
        return cls({key: value for key, value in function.items() if value is not None}, param, bool(strict))

    def tool(self) -> Tool:
        return Tool(
            name=self.function["name"], parameters=self.function.get("parameters"), strict=self.strict
        )


@dataclass(slots=True)
class ToolConfig:
    offers: list[ToolDefinition] = field(default_factory=list)
    mode: Literal["none", "auto", "required", "named"] = "auto"
    # Only these tools may be called. None allows all of them.
    allowed: list[str] | None = None
    parallel: bool = True

    def __post_init__(self) -> None:
        if len(self.offers) > MAX_TOOLS:
            raise invalid("tools", f"A request may offer {MAX_TOOLS} tools, not {len(self.offers)}.")
        names: set[str] = set()
        for offer in self.offers:
            if (name := offer.function["name"]) in names:
                raise invalid("tools", f"Two tools are named {quoted(name)}.")
            names.add(name)
        for name in self.allowed or ():
            if name not in names:
                raise invalid(
                    "tool_choice", f"`tool_choice` names {quoted(name)}, which is not among the tools."
                )
        if not self.callable():
            if self.forced:
                raise invalid("tool_choice", "`tool_choice` demands a call, but there is no tool to call.")
            self.mode = "none"
        for offer in self.visible():
            # Some clients write every empty list of a schema as null.
            schema = offer.function.get("parameters")
            if schema and len(text := dumps(schema)) <= MAX_SCHEMA_BYTES and b":null" in text:
                offer.function["parameters"] = without_null_keywords(schema)

    def refuse_hosted(self, hosted: dict[str, str]) -> None:
        """Raise if the answer depends on a hosted tool. `hosted` maps request fields to tool types.

        Ignoring such a tool would pass off the model's own words as the result of a search or a program.
        """
        for param, kind in hosted.items():
            if not kind.startswith(DISPENSABLE):
                message = f"`{param}` has the type {quoted(kind)}, which is not supported."
                raise unsupported(param, message)
            if not self.offers:
                message = f"`{param}` has the type {quoted(kind)} and no function beside it."
                raise unsupported(param, f"{message} This server cannot search the web.")

    def check_sizes(self) -> None:
        """Limit the schemas' size, since they go to the stream's pipeline workers and into each snapshot."""
        total = sum(
            check_size(offer.function.get("parameters") or {}, offer.param) for offer in self.visible()
        )
        if total > MAX_ALL_SCHEMAS_BYTES:
            raise invalid(
                "tools", f"The tools' schemas have {total} bytes, and may have {MAX_ALL_SCHEMAS_BYTES}."
            )

    @property
    def forced(self) -> bool:
        return self.mode in ("required", "named")

    def visible(self) -> list[ToolDefinition]:
        """Return the tools for the prompt. Mode `none` hides them, since a model calls the tools it sees."""
        return [] if self.mode == "none" else self.offers

    def shown(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": offer.function} for offer in self.visible()]

    def callable(self) -> list[ToolDefinition]:
        if self.allowed is None:
            return self.visible()
        allowed = set(self.allowed)
        return [offer for offer in self.visible() if offer.function["name"] in allowed]

    def needs_grammar(self) -> bool:
        return self.mode != "none" and (
            self.forced or self.allowed is not None or any(offer.strict for offer in self.offers)
        )

    async def check_schemas(self, in_grammar: bool) -> None:
        enforced = {offer.function["name"] for offer in self.callable()} if in_grammar else set()
        for offer in self.visible():
            if schema := offer.function.get("parameters"):
                await check_schema(schema, offer.param, enforced=offer.function["name"] in enforced)
