"""Writes the JSON Schemas in this folder from the record models: `python docs/schemas/generate.py`."""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tailrace.recordings.format import PAYLOADS, Recording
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


if __name__ == "__main__":
    for name in MODELS:
        Path(__file__).with_name(f"{name}.json").write_text(json.dumps(schema(name), indent=2) + "\n")
