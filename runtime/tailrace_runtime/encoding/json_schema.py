"""Validates a client's JSON Schema. Gateways and engines both use this module, so they agree."""

import copy
import re
import warnings
from typing import Any

from jsonschema import Draft7Validator, FormatChecker
from pydantic_core import SchemaError, SchemaValidator, core_schema

from tailrace_runtime.encoding.json_references import resolve
from tailrace_runtime.encoding.json_values import fits_64_bits

# Error messages, keyed by the `format` that the meta-schema gives a keyword.
_FORMAT_ERRORS = {
    "reference": "does not point into this schema",
    "exact": "holds an integer beyond 64 bits, which a grammar would round",
}


def _meta_schema() -> dict[str, Any]:
    """Return draft 7's meta-schema, plus keywords of drafts 4 and 2020-12 that clients send undeclared."""
    meta: dict[str, Any] = copy.deepcopy(dict(Draft7Validator.META_SCHEMA))
    del meta["$id"], meta["$schema"]
    keywords = meta["properties"]
    keywords["$defs"] = keywords["dependentSchemas"] = keywords["definitions"]
    keywords["prefixItems"] = keywords["allOf"]
    keywords["exclusiveMinimum"] = keywords["exclusiveMaximum"] = {"type": ["number", "boolean"]}
    keywords["$ref"] = {"type": "string", "format": "reference"}
    # Uniqueness is checked in quadratic time, and repeats do no harm.
    keywords["enum"] = {"type": "array", "minItems": 1, "format": "exact"}
    keywords["const"] = {"format": "exact"}
    meta["definitions"]["stringArray"] = {"type": "array", "items": {"type": "string"}}
    types = meta["definitions"]["simpleTypes"]
    keywords["type"] = {"if": {"type": "array"}, "then": {"items": types, "minItems": 1}, "else": types}
    return meta


_META_SCHEMA = _meta_schema()
_NEVER_NULL = _META_SCHEMA["properties"].keys() - {"default", "const"}
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")


def schema_fault(schema: dict[str, Any], *, enforced: bool) -> str | None:
    """Return a schema's fault, or None. With `enforced`, also check that it can become a grammar."""
    formats = FormatChecker(formats=())
    if enforced:
        formats.checks("regex")(is_regex)
        formats.checks("reference")(lambda reference: resolve(schema, reference) is not None)
        formats.checks("exact")(_has_only_short_integers)
    try:
        error = next(Draft7Validator(_META_SCHEMA, format_checker=formats).iter_errors(schema), None)
    except RecursionError:
        return "it is nested too deeply"
    if error is None:
        return None
    message = error.message[:300]
    if error.validator == "format" and error.validator_value in _FORMAT_ERRORS:
        message = f"{error.instance!r:.200} {_FORMAT_ERRORS[error.validator_value]}"
    return f"at {error.json_path[:200]}, {message}"


def without_null_keywords(schema: Any) -> Any:
    """Return a copy without the null keywords that must not be null. The schema need not be valid."""
    if isinstance(schema, list):
        return [without_null_keywords(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copied = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            copied[keyword] = {name: without_null_keywords(each) for name, each in value.items()}
        elif value is not None or keyword not in _NEVER_NULL:
            copied[keyword] = without_null_keywords(value) if keyword in _SUBSCHEMAS else value
    return copied


def is_regex(pattern: object) -> bool:
    """Accept Rust's dialect, which grammar engines use, and Python's, which adds look-around.

    A short pattern can take many seconds to compile, and nothing interrupts that.
    """
    if not isinstance(pattern, str):
        return True
    try:
        SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError:
        try:
            with warnings.catch_warnings(action="ignore"):
                re.compile(pattern)
            # A cached pattern would compile at once, and so show one team that another had sent it.
            re.purge()
        except (re.error, OverflowError, RecursionError):
            return False
    return True


def _has_only_short_integers(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return all(map(_has_only_short_integers, value))
    return not isinstance(value, int) or fits_64_bits(value)
