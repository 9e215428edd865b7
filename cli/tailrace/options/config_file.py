"""Reads the YAML file of `--config`, without YAML's guesses that `1.10` is 1.1 and `0123` is 83."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from tailrace_runtime.encoding.text import read_text
from tailrace_runtime.errors import UserError

_TAG = "tag:yaml.org,2002:"
_DECIMAL = re.compile(r"[-+]?((0|[1-9][0-9]*(_[0-9]+)*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?$")
# The value of a nested key that ends in one of these keeps its spelling.
_TEXT_KEYS = ("name", "path", "model", "revision", "version")


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """A YAML loader that also reads `1e-5` as a number, as JSON does."""


_Loader.add_implicit_resolver(f"{_TAG}float", _DECIMAL, list("+-.0123456789"))


class _BadValue(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def as_flag(key: str) -> str:
    """Convert a key to a flag. Underscores become dashes, except in the path after a dot."""
    name, dot, path = key.lstrip("-").partition(".")
    return f"--{name.replace('_', '-')}{dot}{path}"


def read_config(path: Path, text_flags: Collection[str]) -> dict[str, str | list[str] | bool]:
    """Return each flag's value as a command line would have it. `text_flags` are never switches."""
    try:
        root = yaml.compose(read_text(path), _Loader)
        if root is None or _kind(root) == "null":
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} must give one option a line, such as `max-model-len: 8192`.")
        nodes = {as_flag(key): node for key, node in _entries(root).items() if _kind(node) != "null"}
        return {flag: _value(flag, node, flag in text_flags) for flag, node in nodes.items()}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML: {' '.join(str(error).split())}.") from None
    except RecursionError:
        raise UserError(f"{path} has a value that contains itself, or is nested too deeply.") from None
    except _BadValue as error:
        raise UserError(f"{path}, {error}") from None


def _kind(node: yaml.Node) -> str:
    if node.tag not in _Loader.yaml_constructors:
        raise _BadValue(node, f"the tag {node.tag} is not supported.")
    return str(node.tag).removeprefix(_TAG)


def _entries(mapping: yaml.MappingNode) -> dict[str, yaml.Node]:
    _Loader("").flatten_mapping(mapping)  # This resolves `<<`.
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _BadValue(key, "a key must be text.")
    return {key.value: value for key, value in mapping.value}


def _value(flag: str, node: yaml.Node, is_text: bool) -> str | list[str] | bool:
    if "." in flag:
        return json.dumps(_as_json(node, flag))
    if isinstance(node, yaml.SequenceNode):
        return [_word(item) for item in node.value]
    if _kind(node) == "bool" and not is_text:
        return bool(_Loader.bool_values[node.value.lower()])
    return _word(node)


def _word(node: yaml.Node) -> str:
    is_nested = _kind(node) in ("map", "seq", "set", "omap", "pairs")
    return json.dumps(_as_json(node)) if is_nested else str(node.value)


def _as_json(node: yaml.Node, key: str = "") -> Any:
    """Convert a nested value. Its type is unknown, so its spelling decides."""
    if isinstance(node, yaml.MappingNode):
        return {name: _as_json(value, name) for name, value in _entries(node).items()}
    if isinstance(node, yaml.SequenceNode):
        return [_as_json(item) for item in node.value]
    kind, text = _kind(node), node.value
    if kind == "bool":
        value = _Loader.bool_values[text.lower()]
        if text.lower() != json.dumps(value):
            raise _BadValue(node, f'`{text}` is ambiguous. Write {json.dumps(value)}, or "{text}" in quotes.')
        return value
    if kind in ("int", "float") and _DECIMAL.match(text):
        number = int(text) if kind == "int" else float(text)
        is_name = key.endswith("revision") or (key.endswith(_TEXT_KEYS) and str(number) != text)
        return text if is_name else number
    return None if kind == "null" else text
