"""The grammar of a tool's arguments in each model family's syntax, built from a simplified schema."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tailrace_agents.grammar.nodes import (
    JsonValue,
    Node,
    Prose,
    Regex,
    Unenforceable,
    either,
    exactly,
    joined,
    optional,
    repeat,
    seq,
    unanchored,
)
from tailrace_agents.grammar.schemas import Schema, type_of
from tailrace_runtime import formats

_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBERS = {"integer": _INTEGER, "number": _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?"}
_DATE = "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = "[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
_HOURS = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOURS})"
_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_SINGLE_QUOTED = Regex(r"""'([^'\\\x00-\x1f]|\\['"\\nrt])*'""")
_FREE_KEY = Regex("[A-Za-z_][A-Za-z0-9_]*")
_ANY_OBJECT: Schema = {"type": "object", "properties": {}, "required": [], "additionalProperties": True}
_ANY: list[Schema] = [
    *({"type": kind} for kind in ("string", "number", "boolean", "null")),
    {"type": "array", "items": {}},
    _ANY_OBJECT,
]
# A tree cannot refer to itself, so a recursive schema, or one that admits anything, is unrolled this far.
_MAX_UNROLLING = 3
_MAX_VALUES = 20_000


class _TooDeep(Unenforceable):
    """A branch of the schema cannot be written. The branch is left out if it is optional."""


def arguments_grammar(row: formats.ToolFormat, schema: Schema) -> Node:
    syntax, definitions = row.arguments, schema.get("$defs", {})
    if isinstance(syntax, formats.Tagged):
        return _Tagged(syntax, _call_ends(row), definitions).arguments(schema)
    if isinstance(syntax, formats.Nested):
        return _Nested(syntax, definitions).arguments(schema)
    if isinstance(syntax, formats.Literals):
        return _Literals(syntax, definitions).arguments(schema)
    return JsonValue(schema)


def _call_ends(row: formats.ToolFormat) -> tuple[str, ...]:
    """Return the markers that end a call. A call with no closer of its own ends with its message."""
    reasoning = formats.reasoning_in_force(None, row.name)
    if row.call_close or not (reasoning and reasoning.frames):
        return formats.markers_of(row.call_close)[:1]
    return (*reasoning.frames.ends, reasoning.frames.start)


# The names of the definitions that enclose a subschema, with "" for a value of any type.
Path = tuple[str, ...]
Member = Callable[[Node, Schema, Path], Node]


class _Writer(ABC):
    def __init__(self, definitions: Schema) -> None:
        self._definitions = definitions
        self._budget = _MAX_VALUES

    @abstractmethod
    def top(self, schema: Schema, path: Path) -> Node:
        """Return the grammar of the arguments for one object schema."""

    def arguments(self, schema: Schema) -> Node:
        return self.each(schema, (), self._top_object)

    def _top_object(self, schema: Schema, path: Path) -> Node:
        if schema.get("type") != "object":
            raise _TooDeep("its arguments are not an object")
        return self.top(schema, path)

    def each(self, schema: Schema, path: Path, write: Callable[[Schema, Path], Node]) -> Node:
        """Return a grammar for any of the schema's alternatives. `write` gets one `type` or one `const`."""
        nodes, reason = [], "it is nested too deeply"
        for option, within in self._options(schema, path):
            self._spend(1)
            try:
                nodes.append(write(option, within))
            except _TooDeep as error:
                reason = str(error)
        if not nodes:
            raise _TooDeep(reason)
        return either(*nodes)

    def _spend(self, nodes: int) -> None:
        self._budget -= nodes
        if self._budget < 0:
            raise Unenforceable("it is too large")

    def _options(self, schema: Schema, path: Path) -> Iterator[tuple[Schema, Path]]:
        if "$ref" in schema or not schema:
            name = schema.get("$ref", "").rpartition("/")[2]
            if path.count(name) < _MAX_UNROLLING:
                yield from self._options(self._definitions[name] if name else {"anyOf": _ANY}, (*path, name))
        elif "anyOf" in schema:
            for option in schema["anyOf"]:
                yield from self._options(option, path)
        elif "enum" in schema:
            yield from ((_constant(value), path) for value in schema["enum"])
        else:
            yield schema, path

    def members(self, schema: Schema, path: Path, member: Member, separator: Node = "") -> Node:
        """Write the named keys in order. Allow free keys only if none is named, so no named key repeats."""
        found: list[tuple[Node, bool]] = []
        for key, value in schema["properties"].items():
            required = key in schema["required"]
            if (node := _unless_too_deep(required, member, key, value, path)) is not None:
                found.append((node, required))
        if not schema["properties"] and (others := schema["additionalProperties"]):
            other = _unless_too_deep(False, member, _FREE_KEY, {} if others is True else others, path)
            return "" if other is None else joined(other, separator, least=0)
        later = [
            seq(separator, node) if required else optional(seq(separator, node)) for node, required in found
        ]
        if separator == "":
            return seq(*later)
        # The first member that is written has no separator before it.
        starts: list[Node] = []
        for index, (node, required) in enumerate(found):
            self._spend(len(found) - index)
            starts.append(seq(node, *later[index + 1 :]))
            if required:
                return either(*starts)
        return either("", *starts)

    def items(
        self, schema: Schema, path: Path, item: Callable[[Schema, Path], Node], separator: Node
    ) -> Node:
        if "prefixItems" in schema:
            listed = enumerate(schema["prefixItems"])
            return seq(*(seq(separator if n else "", item(each, path)) for n, each in listed))
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if (node := _unless_too_deep(least > 0, item, schema["items"], path)) is None:
            return ""
        return joined(node, separator, least, most) if separator != "" else repeat(node, least, most)

    def as_json(self, schema: Schema) -> Node:
        if "const" in schema:
            return json.dumps(schema["const"], ensure_ascii=False)
        if len(schema) == 1 and schema["type"] != "string":
            words = {"boolean": either("true", "false"), "null": "null"}
            return words.get(schema["type"]) or Regex(_NUMBERS[schema["type"]])
        refers = self._definitions and schema["type"] in ("object", "array")
        return JsonValue(schema | {"$defs": self._definitions} if refers else schema)


def _unless_too_deep(required: bool, write: Callable[..., Node], *arguments: Any) -> Node | None:
    try:
        return write(*arguments)
    except _TooDeep:
        if required:
            raise
        return None


def _constant(value: Any) -> Schema:
    """Return a constant's schema. Containers list their parts, for syntaxes that do not use JSON."""
    schema = {"type": type_of(value), "const": value}
    if isinstance(value, dict):
        properties = {key: {"enum": [each]} for key, each in value.items()}
        return schema | {"properties": properties, "required": list(value), "additionalProperties": False}
    if isinstance(value, list):
        return schema | {"prefixItems": [{"enum": [each]} for each in value]}
    return schema


def _raw_string(schema: Schema, closer: str, padding: str = "", avoid: tuple[str, ...] = ()) -> Node:
    """Return the grammar of a string without quotes or escapes, followed by its closer."""
    end = padding + closer
    if "const" in schema:
        return str(schema["const"] + end)
    if pattern := schema.get("pattern") or _FORMATS.get(schema.get("format", "")):
        return Regex(unanchored(pattern), end)
    if "minLength" in schema or "maxLength" in schema:
        counts = f"{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}"
        return Regex(f"[^{exactly(closer[0])}]{counts}", end)
    return Prose(closer, avoid)


class _Tagged(_Writer):
    def __init__(self, syntax: formats.Tagged, call_ends: tuple[str, ...], definitions: Schema) -> None:
        super().__init__(definitions)
        self._syntax = syntax
        # The parser forgives a missing closer, so it may take these for the end of a value.
        self._avoid = (syntax.key_open.removesuffix('"'), *call_ends)

    def top(self, schema: Schema, path: Path) -> Node:
        return self.members(schema, path, self._member)

    def _member(self, key: Node, schema: Schema, path: Path) -> Node:
        syntax = self._syntax
        if syntax.escaped_attributes and isinstance(key, str):
            key = escape_attribute(key)
        return seq(syntax.key_open, key, self.each(schema, path, self._value), optional(syntax.gap))

    def _value(self, schema: Schema, path: Path) -> Node:
        syntax = self._syntax
        opening = dict(syntax.typed_key_close).get(schema["type"], syntax.key_close) + syntax.padding
        if schema["type"] != "string":
            return seq(opening, self.as_json(schema), syntax.padding, syntax.value_close)
        return seq(opening, _raw_string(schema, syntax.value_close, syntax.padding, self._avoid))


def escape_attribute(text: str) -> str:
    return text.replace("&", "&amp;").replace('"', "&quot;")


class _Nested(_Writer):
    def __init__(self, syntax: formats.Nested, definitions: Schema) -> None:
        super().__init__(definitions)
        self._syntax = syntax
        # The prefix is one lexeme, so that llguidance can follow a child tag and a string in parallel.
        self._prefix = Regex(exactly(syntax.prefix[:-1]), syntax.prefix[-1])

    def top(self, schema: Schema, path: Path) -> Node:
        # Here the prefix competes with the call's closer instead, which is a plain literal.
        return self.members(schema, path, partial(self._element, self._syntax.prefix))

    def _element(self, prefix: Node, key: Node, schema: Schema, path: Path) -> Node:
        value = self.each(schema, path, self._value)
        return seq(prefix, "<", key, ">", value, "</", key, ">")

    def _value(self, schema: Schema, path: Path) -> Node:
        """Return the value's grammar, including the closing tag's prefix, which is what ends a string."""
        prefix = self._prefix
        if schema["type"] == "string":
            return _raw_string(schema, self._syntax.prefix)
        if schema["type"] == "object":
            return seq(self.members(schema, path, partial(self._element, prefix)), prefix)
        if schema["type"] == "array":
            item = partial(self._element, prefix, self._syntax.item)
            return seq(self.items(schema, path, item, ""), prefix)
        return seq(self.as_json(schema), prefix)


class _Literals(_Writer):
    def __init__(self, syntax: formats.Literals, definitions: Schema) -> None:
        super().__init__(definitions)
        self._syntax = syntax

    def top(self, schema: Schema, path: Path) -> Node:
        syntax = self._syntax
        return seq(syntax.open, self.members(schema, path, self._argument, syntax.comma), syntax.close)

    def _argument(self, key: Node, schema: Schema, path: Path) -> Node:
        return seq(key, self._syntax.assign, self._any(schema, path))

    def _entry(self, key: Node, schema: Schema, path: Path) -> Node:
        if self._syntax.quote:
            return self._argument(key, schema, path)
        quoted = json.dumps(key, ensure_ascii=False) if isinstance(key, str) else seq('"', key, '"')
        return seq(quoted, ": ", self._any(schema, path))

    def _any(self, schema: Schema, path: Path) -> Node:
        return self.each(schema, path, self._value)

    def _value(self, schema: Schema, path: Path) -> Node:
        syntax, kind = self._syntax, schema["type"]
        if kind == "object":
            return seq("{", self.members(schema, path, self._entry, syntax.comma), "}")
        if kind == "array":
            return seq("[", self.items(schema, path, self._any, syntax.comma), "]")
        if syntax.quote and kind == "string":
            return seq(syntax.quote, _raw_string(schema, syntax.quote))
        if not syntax.quote and kind in ("boolean", "null"):
            values = [True, False] if kind == "boolean" else [None]
            return repr(schema["const"]) if "const" in schema else either(*map(repr, values))
        value = self.as_json(schema)
        if syntax.quote and syntax.quotes_any_type:
            return either(value, seq(syntax.quote, value, syntax.quote))
        if kind == "string" and "const" in schema:
            return either(value, repr(schema["const"]))
        return either(value, _SINGLE_QUOTED) if schema == {"type": "string"} else value
