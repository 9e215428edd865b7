"""Checks the JSON Schemas in a request before an engine sees them. Nothing is ever fetched."""

import asyncio
import hashlib
from typing import Any

from tailrace_gateway.api.common.errors import invalid
from tailrace_runtime.json.schema_check import schema_fault
from tailrace_runtime.json.values import dumps
from tailrace_schemas.api.base import MAX_SCHEMA_BYTES

_REMEMBERED = 8192
# Agents send the same tools on every turn, and checking one takes about a millisecond.
_passed: dict[tuple[bytes, bool], None] = {}


async def check_schema(schema: dict[str, Any], param: str, *, enforced: bool) -> None:
    """An enforced schema becomes a grammar, so its references and patterns must be usable too."""
    text = dumps(schema)
    if len(text) > MAX_SCHEMA_BYTES:
        raise invalid(param, f"`{param}` has {len(text)} bytes; a schema may have {MAX_SCHEMA_BYTES}.")
    key = hashlib.blake2b(text, digest_size=16).digest(), enforced
    if key in _passed:
        return
    if fault := await asyncio.to_thread(schema_fault, schema, enforced=enforced):
        raise invalid(param, f"`{param}` is not a valid JSON Schema: {fault}.", "invalid_json_schema")
    _passed[key] = None
    if len(_passed) > _REMEMBERED:
        del _passed[next(iter(_passed))]
