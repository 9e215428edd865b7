"""Writes the JSON Schemas and the page of formats from the source: `python docs/generate.py`."""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tailrace.recordings.format import PAYLOADS, Recording
from tailrace_runtime import formats
from tailrace_runtime.formats.reasoning import REASONING_FORMATS
from tailrace_runtime.formats.tools import TOOL_FORMATS
from tailrace_schemas.records.clean import CleanFrame
from tailrace_schemas.records.cluster import OwnDatabase, Retention, TrimPoints, TrimRequest
from tailrace_schemas.records.dead_letters import DeadLetter
from tailrace_schemas.records.guards import GuardRules
from tailrace_schemas.records.heartbeats import Heartbeat
from tailrace_schemas.records.metrics import RequestMetrics
from tailrace_schemas.records.model_card import ModelCard
from tailrace_schemas.records.prefixes import CacheReport
from tailrace_schemas.records.receipts import Receipt
from tailrace_schemas.records.requests import Abort, Generate, Probe, Retry
from tailrace_schemas.records.snapshots import Snapshot
from tailrace_schemas.records.tokens import TokensFrame

MODELS: dict[str, Any] = {
    "requests": Generate | Retry | Abort | Probe,
    "tokens": TokensFrame,
    "clean": CleanFrame,
    "metrics": RequestMetrics,
    "cluster": OwnDatabase | Retention | TrimPoints | TrimRequest,
    "snapshots": Snapshot,
    "models": ModelCard | GuardRules,
    "heartbeats": Heartbeat,
    "prefixes": CacheReport,
    "dead-letters": DeadLetter,
    "recording": Recording,
    "receipt": Receipt,
}
SYNTAXES = {
    formats.Envelope: "JSON envelope",
    formats.Json: "header and JSON",
    formats.Tagged: "tagged",
    formats.Nested: "tagged, nested",
    formats.Literals: "literals",
}
FORMATS_PAGE = """# Formats

These are the names for `--tool-call-parser` and `--reasoning-parser`. Letter case does not count, and `-` is
the same as `_`. The other names are those of vLLM, SGLang and Dynamo, and of families that share a format.
[Parsing](parsing.md#formats) has notes on some. `python docs/generate.py` writes this page.

| Tool format | Other names | Syntax | Begins with |
|---|---|---|---|
{tools}
| Reasoning format | Other names | Opener |
|---|---|---|
{reasoning}"""


def schema(name: str) -> dict[str, Any]:
    whole = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | TypeAdapter(
        MODELS[name]
    ).json_schema()
    for part in (whole, *whole.get("$defs", {}).values()):
        # The models fill these in, but every writer writes them.
        if always := [field for field in ("v", "type") if field in part.get("properties", {})]:
            part["required"] = list(dict.fromkeys([*always, *part.get("required", [])]))
    if events := whole.get("properties", {}).get("events"):
        _describe_payloads(events["items"], whole.setdefault("$defs", {}))
    return whole


def _describe_payloads(event: dict[str, Any], definitions: dict[str, Any]) -> None:
    """An event ends in its kind and its payload. A kind that is not listed may have any."""
    before = [True] * (len(event["prefixItems"]) - 2)
    event["allOf"] = []
    for kind, model in PAYLOADS.items():
        payload = TypeAdapter(model).json_schema()
        definitions.update(payload.pop("$defs", {}))
        is_kind = {"prefixItems": [*before, {"const": kind}]}
        event["allOf"].append({"if": is_kind, "then": {"prefixItems": [*before, True, payload]}})


def formats_page() -> str:
    tools = [
        _row(one, SYNTAXES[type(one.arguments)], _code(one.frame_open + one.section_open + one.call_open))
        for one in TOOL_FORMATS
    ]
    reasoning = [_row(one, _code(one.open)) for one in REASONING_FORMATS]
    return FORMATS_PAGE.format(tools="".join(sorted(tools)), reasoning="".join(sorted(reasoning)))


def _row(one: formats.ToolFormat | formats.ReasoningFormat, *cells: str) -> str:
    return f"| {' | '.join([_code(one.name), ', '.join(map(_code, one.aliases)), *cells])} |\n"


def _code(text: str) -> str:
    text = text.replace(formats.NAME, "NAME").replace(formats.INDEX, "N").replace(formats.CALL_ID, "ID")
    shown = text.strip().replace("\n", "⏎").replace("|", r"\|")
    return f"`{shown}`" if shown else "No marker"


if __name__ == "__main__":
    docs = Path(__file__).parent
    for name in MODELS:
        (docs / "schemas" / f"{name}.json").write_text(json.dumps(schema(name), indent=2) + "\n")
    (docs / "formats.md").write_text(formats_page())
