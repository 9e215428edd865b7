"""Turns a raw value into JSON, by the types that the tool's schema allows."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Iterator
from json.encoder import encode_basestring
from typing import Any

from tailrace_runtime.encoding.json_references import resolve
from tailrace_runtime.encoding.json_values import arguments_text

MAX_SUBSCHEMAS = 256
STRING = frozenset({"string"})
NON_STRINGS = frozenset({"null", "integer", "number", "boolean", "object", "array"})
NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_JSON_TYPES |= {list: "array", dict: "object"}
quoted = encode_basestring


class Schema:
    """The alternatives that one position in a JSON Schema allows. A malformed node allows nothing."""

    def __init__(self, nodes: list[Any], root: Any) -> None:
        self._root = root
        self.wrappers: tuple[str, ...] = ()  # A model may put the whole object under one of these keys.
        self._nodes: list[dict[str, Any]] = []
        pending = nodes[::-1]
        seen: set[int] = set()
        while pending and len(seen) < MAX_SUBSCHEMAS:
            node = pending.pop()
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                self._nodes.append(node)
                pending.append(resolve(root, node.get("$ref")))
                for keyword in ("anyOf", "oneOf", "allOf"):
                    pending.extend(_listed(node.get(keyword)))

    def types(self) -> frozenset[str]:
        found = frozenset(kind for node in self._nodes for kind in _types_of(node))
        return found & (NON_STRINGS | STRING)

    def lists(self, key: str) -> bool:
        return bool(self._properties(key))

    def requires(self, key: str) -> bool:
        return any(key in _listed(node.get("required")) for node in self._nodes)

    def has_properties(self) -> bool:
        return any("properties" in node for node in self._nodes)

    def keys(self) -> list[str]:
        listings = (node.get("properties") for node in self._nodes)
        return [key for listing in listings if isinstance(listing, dict) for key in listing]

    def member(self, key: str) -> "Schema":
        if key in self.wrappers:
            return _Wrapped(self._nodes, self._root)
        nodes = self._properties(key) or [node.get("additionalProperties") for node in self._nodes]
        return Schema(nodes, self._root)

    def element(self, index: int) -> "Schema":
        nodes = []
        for node in self._nodes:
            fixed = _listed(node.get("prefixItems")) or _listed(node.get("items"))
            nodes.append(fixed[index] if index < len(fixed) else node.get("items"))
        return Schema(nodes, self._root)

    def _properties(self, key: str) -> list[Any]:
        listings = (node.get("properties") for node in self._nodes)
        return [listing[key] for listing in listings if isinstance(listing, dict) and key in listing]


class _Wrapped(Schema):
    """The schema under a wrapper key. Members have the tool's types, but the value itself may be anything."""

    def types(self) -> frozenset[str]:
        return frozenset()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _types_of(node: dict[str, Any]) -> Iterator[str]:
    stated = [kind for kind in _listed(node.get("type")) or [node.get("type")] if isinstance(kind, str)]
    yield from stated
    choices = [node["const"]] if "const" in node else _listed(node.get("enum"))
    yield from (_JSON_TYPES.get(type(choice), "") for choice in choices)
    if node.get("nullable") is True:
        yield "null"
    if not stated:
        yield from (kind for word, kind in (("properties", "object"), ("items", "array")) if word in node)


def escaped(text: str) -> str:
    """Return the text escaped for use inside a JSON string."""
    return quoted(text)[1:-1]


def _reject(constant: str) -> None:
    raise ValueError(constant)


# Numbers are only checked, never converted, so they stay exact and may have any length.
_check_json = json.JSONDecoder(parse_int=len, parse_float=len, parse_constant=_reject).decode


def is_json(text: str) -> bool:
    try:
        _check_json(text)
    except (ValueError, RecursionError):
        return False
    return True


def is_json_object(text: str) -> bool:
    return text.lstrip().startswith("{") and is_json(text)


def object_keys(text: str) -> list[str]:
    """Return the keys of the text, which must be a JSON object."""
    return list(_check_json(text))


class _SetsAsLists(ast.NodeTransformer):
    """Turns set literals into lists. JSON has no sets, and a Python set would lose the written order."""

    def visit_Set(self, node: ast.Set) -> ast.AST:
        return self.generic_visit(ast.List(node.elts))


def python_as_json(text: str) -> str | None:
    """Convert a Python literal to JSON without running any code. Return None if that fails."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return arguments_text(ast.literal_eval(_SetsAsLists().visit(ast.parse(text, mode="eval"))))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        return None


def typed(text: str, types: frozenset[str]) -> str | None:
    """Return the text as JSON of the first allowed type that it fits, other than string."""
    text = text.strip()
    if constant := CONSTANTS.get(text.lower()):
        return constant if ("null" if constant == "null" else "boolean") in types else None
    if text[:1] in ("{", "[", "("):
        if not types & {"object", "array"}:
            return None
        found = text if is_json(text) else python_as_json(text)
        return found if found and {"{": "object", "[": "array"}.get(found[0]) in types else None
    if "string" not in types and (loose := re.fullmatch(r"(?:\+|(-))?(?:0(?=[0-9]))*+([0-9]\S*)", text)):
        text = (loose[1] or "") + loose[2]
    if not (number := NUMBER.fullmatch(text)):
        return None
    if not (number[1] or number[2]):
        return text if types & {"integer", "number"} else None
    value = float(text)
    fits = "number" in types or ("integer" in types and value.is_integer())
    return text if fits and math.isfinite(value) else None


class Value:
    """Writes one raw value as JSON. It streams from the moment that it can only be a string."""

    def __init__(self, emit: Callable[[str], object], waiting: list[str], types: frozenset[str]) -> None:
        self._emit = emit
        self._waiting = waiting
        self._types = types or STRING
        self._length = 0
        self._streaming = self._types == STRING
        if self._streaming:
            emit('"')

    def write(self, text: str) -> None:
        if self._streaming:
            self._emit(quoted(text)[1:-1])
            return
        self._waiting.append(text)
        if "string" in self._types and self._length < 16:
            self._length += len(text)
            if not self._may_be_typed("".join(self._waiting).lstrip().lower()):
                self._streaming = True
                self._emit('"' + escaped(self._release()))

    def close(self) -> None:
        text = self._release()
        self._emit('"' if self._streaming else typed(text, self._types) or quoted(text))

    def cut(self) -> None:
        """Emit what was written, unfinished, because the stream ended inside the value."""
        text = self._release()
        if not self._streaming:
            self._emit('"' + escaped(text) if "string" in self._types else text)

    def _release(self) -> str:
        text = "".join(self._waiting)
        self._waiting.clear()
        return text

    def _may_be_typed(self, start: str) -> bool:
        openings = {"object": "{", "array": "[(", "integer": "-0123456789", "number": "-0123456789"}
        if any(start[:1] in openings[kind] for kind in openings if kind in self._types):
            return True
        return any(constant.startswith(start.rstrip()) for constant in CONSTANTS)
