"""Checks the JSON Schemas in a request before an engine sees them. Nothing is ever fetched."""

import asyncio
import copy
import hashlib
import re
import warnings
from typing import Any
from urllib.parse import unquote

import orjson
from jsonschema import Draft7Validator, FormatChecker
from pydantic_core import SchemaError, SchemaValidator, core_schema

from tailrace_gateway.api.common.errors import invalid
from tailrace_schemas.api.base import MAX_SCHEMA_BYTES

_REMEMBERED = 8192
_LONGEST_PATTERN = 16384
# Agents send the same tools on every turn, and checking one takes about a millisecond.
_passed: dict[tuple[bytes, bool], None] = {}


def _meta_schema() -> dict[str, Any]:
    """Draft 7, widened by what clients send from drafts 4 and 2020-12, mostly without saying which."""
    meta: dict[str, Any] = copy.deepcopy(dict(Draft7Validator.META_SCHEMA))
    del meta["$id"], meta["$schema"]
    keywords = meta["properties"]
    keywords["$defs"] = keywords["dependentSchemas"] = keywords["definitions"]
    keywords["prefixItems"] = keywords["allOf"]
    keywords["exclusiveMinimum"] = keywords["exclusiveMaximum"] = {"type": ["number", "boolean"]}
    keywords["$ref"] = {"type": "string", "format": "reference"}
    # Uniqueness is checked in quadratic time, and repeats do no harm.
    keywords["enum"] = {"type": "array", "minItems": 1}
    meta["definitions"]["stringArray"] = {"type": "array", "items": {"type": "string"}}
    types = meta["definitions"]["simpleTypes"]
    keywords["type"] = {"if": {"type": "array"}, "then": {"items": types, "minItems": 1}, "else": types}
    return meta


_META_SCHEMA = _meta_schema()


async def check_schema(schema: dict[str, Any], param: str, *, enforced: bool) -> None:
    """An enforced schema becomes a grammar, so its references and patterns must be usable too."""
    text = orjson.dumps(schema)
    if len(text) > MAX_SCHEMA_BYTES:
        raise invalid(param, f"`{param}` has {len(text)} bytes; a schema may have {MAX_SCHEMA_BYTES}.")
    key = hashlib.blake2b(text, digest_size=16).digest(), enforced
    if key in _passed:
        return
    if fault := await asyncio.to_thread(_fault, schema, enforced):
        raise invalid(param, f"`{param}` is not a valid JSON Schema: {fault}.", "invalid_json_schema")
    _passed[key] = None
    if len(_passed) > _REMEMBERED:
        del _passed[next(iter(_passed))]


def is_regex(pattern: object) -> bool:
    """Grammar engines speak Rust's dialect, which has `\\p{L}`; Python's adds look-around."""
    if not isinstance(pattern, str) or len(pattern) > _LONGEST_PATTERN:
        return True
    try:
        SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError:
        try:
            with warnings.catch_warnings(action="ignore"):
                re.compile(pattern)
        except (re.error, OverflowError, RecursionError):
            return False
    return True


def _fault(schema: dict[str, Any], enforced: bool) -> str | None:
    formats = FormatChecker(formats=())
    if enforced:
        formats.checks("regex")(is_regex)
        formats.checks("reference")(lambda reference: _resolves(schema, reference))
    try:
        error = next(Draft7Validator(_META_SCHEMA, format_checker=formats).iter_errors(schema), None)
    except RecursionError:
        return "it is nested too deeply"
    if error is None:
        return None
    message = error.message[:300]
    if error.validator == "format" and error.validator_value == "reference":
        message = f"{error.instance[:200]!r} does not point into this schema"
    return f"at {error.json_path[:200]}, {message}"


def _resolves(schema: Any, reference: object) -> bool:
    if not isinstance(reference, str) or reference == "#":
        return True
    if not reference.startswith("#/"):
        return False
    for step in unquote(reference[2:]).split("/"):
        try:
            schema = schema[
                int(step) if isinstance(schema, list) else step.replace("~1", "/").replace("~0", "~")
            ]
        except (LookupError, TypeError, ValueError):
            return False
    return isinstance(schema, dict | bool)
