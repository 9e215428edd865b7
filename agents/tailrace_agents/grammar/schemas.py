"""Rewrites a JSON Schema into the part of the language that every engine enforces.

Grammar libraries skip some keywords in silence. So only what is listed here reaches them, and the result
may admit less than the schema does, but not more: a keyword that cannot be enforced is an error, or, for a
tool that is not strict, left out.
"""

import json
from collections.abc import Callable
from typing import Any

from tailrace_agents.grammar.nodes import MAX_REPEATS, Unenforceable, anchored, check_pattern
from tailrace_runtime.encoding.json_references import resolve
from tailrace_runtime.encoding.json_schema import schema_fault
from tailrace_runtime.encoding.json_values import fits_64_bits

Schema = dict[str, Any]
# A check raises `Unenforceable` for a simplified schema that the grammar library refuses.
Check = Callable[[Schema], None]

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_BY_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": (*_BOUNDS, "multipleOf"),
}
_SUBSCHEMAS = (*_BY_TYPE["object"], "items", "prefixItems")
_UNSUPPORTED = (
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "$dynamicRef", "$recursiveRef"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_CONSTRAINING = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", *_UNSUPPORTED}.union(
    *_BY_TYPE.values()
)
# In JSON Schema, `format` is only an annotation. These formats are enforced anyway.
FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_MAX_DEPTH = 24
_MAX_SUBSCHEMAS = 20_000
# Asking the library about one subschema counts as this many.
_CHECK_COST = 10
_MAX_LENGTH = 1_000_000
_MAX_MULTIPLE = 1000


def simplify(schema: Schema, *, strict: bool, check: Check | None = None) -> Schema:
    """Rewrite each subschema as `{}`, a `$ref` into `$defs`, an `anyOf`, an `enum`, or a single `type`."""
    if fault := schema_fault(schema, enforced=False):
        raise Unenforceable(f"it is not a valid JSON Schema: {fault}")
    rewriter = _Rewriter(schema, strict, check)
    simple = rewriter.rewrite(schema, 0)
    return simple | ({"$defs": rewriter.definitions} if rewriter.definitions else {})


def type_of(value: Any) -> str:
    kinds = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


class _Rewriter:
    def __init__(self, root: Schema, strict: bool, check: Check | None) -> None:
        self._root, self._strict, self._check = root, strict, check
        self._verdicts: dict[str, bool] = {}
        self._names: dict[str, str] = {}
        self._budget = _MAX_SUBSCHEMAS
        self.definitions: Schema = {}

    def rewrite(self, given: Any, depth: int) -> Schema:
        self._budget -= 1
        schema = self._constraints(given)
        if schema and (depth > _MAX_DEPTH or self._budget < 0):
            self._refuse_if_strict("it is too large or nested too deeply")
            schema = {"type": schema["type"]} if "type" in schema else {}
        if "$ref" in schema and len(schema) == 1:
            return self._reference(schema["$ref"])
        if "$ref" in schema or "allOf" in schema:
            parts = [self._resolve(schema.pop("$ref"))] if "$ref" in schema else schema.pop("allOf")
            for part in parts:
                schema = self._merge(schema, part)
            return self.rewrite(schema, depth + 1)
        for keyword in ("anyOf", "oneOf"):
            if options := schema.pop(keyword, None):
                options = [each for each in options if each is not False] or options
                return {"anyOf": [self.rewrite(self._merge(schema, each), depth + 1) for each in options]}
        for keyword in _UNSUPPORTED:
            if keyword in schema:
                self._cannot(f"`{keyword}`")
        if schema.get("patternProperties") and not schema.get("properties"):
            # Without its patterns, the object could otherwise have no key at all.
            schema["additionalProperties"] = True

        kinds = schema.get("type")
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            allowed = kinds and {*kinds, *(["integer"] if "number" in kinds else [])}
            if not (values := [value for value in values if not allowed or type_of(value) in allowed]):
                self._refuse_if_strict("an `enum` has no value of its type")
            elif self._strict or (not _may_be_rounded(values) and self._compiles({"enum": values})):
                return {"enum": values}
        kinds = kinds or [kind for kind, keywords in _BY_TYPE.items() if schema.keys() & keywords]
        typed = [self._typed(kind, schema, depth + 1) for kind in kinds]
        return {"anyOf": typed} if len(typed) > 1 else typed[0] if typed else {}

    def _cannot(self, what: str) -> None:
        self._refuse_if_strict(f"{what} cannot be enforced")

    def _refuse_if_strict(self, reason: str) -> None:
        if self._strict:
            raise Unenforceable(reason)

    def _compiles(self, simple: Schema) -> bool:
        if self._check is None:
            return True
        if (key := json.dumps(simple)) not in self._verdicts:
            self._budget -= _CHECK_COST
            try:
                self._check(simple)
                self._verdicts[key] = True
            except Unenforceable:
                self._verdicts[key] = False
        return self._verdicts[key]

    def _constraints(self, schema: Any) -> Schema:
        """Return a copy without annotations, and without keywords that constrain nothing."""
        if not isinstance(schema, dict):
            if schema is not True:
                self._refuse_if_strict("a part of it admits no value")
            return {}
        idle = {"uniqueItems": False, "minProperties": 0, "propertyNames": {"type": "string"}, "minLength": 0}
        kept = ((key, value) for key, value in schema.items() if key in _CONSTRAINING)
        return {key: value for key, value in kept if key not in idle or idle[key] != value}

    def _resolve(self, reference: str) -> Any:
        if (target := resolve(self._root, reference)) is None:
            self._refuse_if_strict(f"the `$ref` {reference!r:.200} does not point into the schema")
            return {}
        return target

    def _reference(self, reference: str) -> Schema:
        if reference not in self._names:
            name = self._names[reference] = f"d{len(self._names)}"
            self.definitions[name] = self.rewrite(self._resolve(reference), 0)
            if name in self._leads_to(self.definitions[name], set()):
                self._refuse_if_strict(f"the `$ref` {reference[:200]!r} stands for itself")
                self.definitions[name] = {}
        return {"$ref": f"#/$defs/{self._names[reference]}"}

    def _leads_to(self, schema: Schema, seen: set[str]) -> set[str]:
        """Return the definitions that the schema reaches before any character is written."""
        for option in schema.get("anyOf", ()):
            self._leads_to(option, seen)
        if "$ref" in schema and (name := schema["$ref"].rpartition("/")[2]) not in seen:
            seen.add(name)
            self._leads_to(self.definitions.get(name, {}), seen)
        return seen

    def _merge(self, first: Schema, second: Any) -> Schema:
        """Return one schema with the constraints of both."""
        merged = dict(first)
        for keyword, value in self._constraints(second).items():
            held = merged.setdefault(keyword, value)
            if held == value:
                continue
            if keyword in ("required", "allOf"):
                merged[keyword] = [*held, *value]
            elif keyword == "properties":
                both = {key: {"allOf": [held[key], value[key]]} for key in held.keys() & value.keys()}
                merged[keyword] = held | value | both
            elif keyword == "$ref":
                merged["allOf"] = [*merged.get("allOf", ()), self._resolve(value)]
            elif keyword == "type" and (common := _as_set(held) & _as_set(value)):
                merged[keyword] = sorted(common)
            else:
                self._cannot(f"two different `{keyword}` at once")
        return merged

    def _typed(self, kind: str, schema: Schema, depth: int) -> Schema:
        keywords = [key for key in _BY_TYPE.get("number" if kind == "integer" else kind, ()) if key in schema]
        parts = {keyword: schema[keyword] for keyword in keywords if keyword in _SUBSCHEMAS}
        limits: Schema = {"type": kind}
        for keyword in keywords:
            if keyword not in parts:
                more = limits | {keyword: schema[keyword]}
                limits = more if self._strict or self._can_enforce(more) else limits
        if kind == "object":
            return self._object(parts, depth)
        typed = self._limited(limits)
        return self._array(typed | parts, depth) if kind == "array" else typed

    def _can_enforce(self, limits: Schema) -> bool:
        try:
            simple = self._limited(limits)
        except Unenforceable:
            return False
        return self._compiles(simple | {"items": {"type": "null"}} if simple["type"] == "array" else simple)

    def _limited(self, limits: Schema) -> Schema:
        """Simplify a type and those of its keywords that hold no subschema."""
        typed = dict(limits)
        for keyword, most in (("maxLength", _MAX_LENGTH), ("maxItems", MAX_REPEATS)):
            if keyword in typed:
                typed[keyword] = min(int(typed[keyword]), most)
        if max(typed.get("minLength", 0), typed.get("minItems", 0)) > MAX_REPEATS:
            raise Unenforceable(f"it asks for more than {MAX_REPEATS:,} items or characters")
        check_pattern(typed.get("pattern", ""))
        return self._string(typed) if typed["type"] == "string" else self._number(typed)

    def _object(self, schema: Schema, depth: int) -> Schema:
        # Unnamed keys let a model ramble, so a schema with `properties` must ask for them.
        others = schema.get("additionalProperties", "properties" not in schema)
        required = list(dict.fromkeys(schema.get("required", ())))
        listed = schema.get("properties", {})
        named = {key: value for key, value in listed.items() if value is not False}
        for key in required:
            named.setdefault(key, listed.get(key, schema.get("additionalProperties", {})))
        properties = {key: self.rewrite(value, depth) for key, value in named.items()}
        if not isinstance(others, bool):
            others = self.rewrite(others, depth) or True
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": others,
        }

    def _array(self, schema: Schema, depth: int) -> Schema:
        first, items = schema.pop("prefixItems", None), schema.get("items", {})
        if isinstance(items, list):  # Older drafts write a tuple this way.
            first, items = items, {}
        if not first:
            return schema | (
                {"items": {}, "maxItems": 0} if items is False else {"items": self.rewrite(items, depth)}
            )
        if not schema.get("minItems", 0) <= len(first) <= schema.get("maxItems", len(first)):
            self._cannot("a length other than that of `prefixItems`")
        prefix = [self.rewrite(each, depth) for each in first]
        return {"type": "array", "prefixItems": prefix, "items": False, "minItems": len(prefix)}

    def _string(self, schema: Schema) -> Schema:
        lengths = schema.keys() & {"minLength", "maxLength"}
        if pattern := schema.pop("pattern", None):
            schema["pattern"] = anchored(pattern)
        if "pattern" in schema and lengths:
            self._cannot("`pattern` together with a length")
            return {"type": "string", "pattern": schema["pattern"]}
        if schema.get("format") not in FORMATS or lengths or "pattern" in schema:
            schema.pop("format", None)
        return schema

    def _number(self, schema: Schema) -> Schema:
        for bound, exclusive in zip(_BOUNDS[:2], _BOUNDS[2:], strict=True):
            # Draft 4 has a flag beside the bound.
            if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
                schema[exclusive] = schema.pop(bound)
        for bound in schema.keys() & _BOUNDS:
            # Schema generators write these for wide integers. Grammar libraries read them only as doubles.
            if isinstance(schema[bound], int) and not fits_64_bits(schema[bound]):
                schema[bound] = float(schema[bound])
        if step := schema.get("multipleOf"):
            if isinstance(step, int) and step <= _MAX_MULTIPLE and not schema.keys() & _BOUNDS:
                return schema | {"type": "integer"}
            self._cannot(f"`multipleOf` with bounds, or other than a whole number up to {_MAX_MULTIPLE},")
            del schema["multipleOf"]
        return schema


def _as_set(kinds: str | list[str]) -> set[str]:
    return {kinds} if isinstance(kinds, str) else set(kinds)


def _may_be_rounded(value: Any) -> bool:
    """Detect numbers beyond 64 bits. Grammar libraries round them to doubles, and so demand other digits."""
    if isinstance(value, dict | list):
        return any(map(_may_be_rounded, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) >= 2**63
