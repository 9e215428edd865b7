"""Finds the texts in the body of any API. The body has not been validated yet."""

import base64
from collections.abc import Callable
from typing import Any, NamedTuple

from tailrace_gateway.api.common.content import IMAGE_TYPES, file_text
from tailrace_runtime.encoding.json_values import dumps, loads

CONVERSATION_FIELDS = frozenset(
    {"messages", "input", "instructions", "prompt", "system", "documents", "chat_template_kwargs"}
    | {"query", "queries", "text_1", "text_2", "data_1", "data_2", "items"}
)
_DEFINITION_FIELDS = frozenset(
    {"tools", "functions", "tool_choice", "function_call", "response_format", "text", "output_config"}
    | {"output_format", "structured_outputs", "guided_json", "guided_choice"}
)
# A string under one of these keys is a keyword or an id, and no text.
_PROTOCOL_KEYS = frozenset(
    {"type", "role", "status", "phase", "id", "call_id", "tool_call_id", "tool_use_id", "signature"}
    | {
        "encrypted_content",
        "media_type",
        "format",
        "syntax",
        "effort",
        "verbosity",
        "ttl",
        "execution",
        "mode",
    }
    | {"tool_choice", "function_call", "clear_at", "$ref", "$id", "$schema"}
    | {"approval_request_id"}
)


class Text(NamedTuple):
    text: str
    is_json: bool
    # This is the body's top-level field that holds the text.
    field: str


Change = Callable[[Text], str]


def with_changed_texts(body: dict[str, Any], change: Change) -> dict[str, Any]:
    """Return a copy of the body in which each text has been passed through `change`."""
    fields = (CONVERSATION_FIELDS | _DEFINITION_FIELDS).intersection(body)
    return body | {field: _Walk(field, change).member(field, body[field], {}) for field in sorted(fields)}


class _Walk(NamedTuple):
    field: str
    change: Change

    def member(self, key: str, value: Any, holder: dict[str, Any]) -> Any:
        if isinstance(value, str):
            return self._string(key, value, holder)
        if isinstance(value, list):
            return value if key == "required" else [self.member(key, item, {}) for item in value]
        if not isinstance(value, dict):
            return value
        is_tool_input = key == "input" and "type" in holder
        if is_tool_input or key in ("arguments", "documents", "chat_template_kwargs", "tabs"):
            return self._data(value)
        if value.get("type") in IMAGE_TYPES:
            return value
        if key == "tools" and value.get("type") == "mcp":
            # The model sees only this. The other fields choose a server, and may be its credentials.
            return value | {"server_description": self.member("", value.get("server_description"), {})}
        return {name: self.member(name, item, value) for name, item in value.items()}

    def _string(self, key: str, value: str, holder: dict[str, Any]) -> str:
        if key == "file_data" or (key == "data" and holder.get("type") == "base64"):
            return self._file(value)
        is_json = key in ("arguments", "guided_json", "json")
        return value if key in _PROTOCOL_KEYS else self.change(Text(value, is_json, self.field))

    def _data(self, value: dict[str, Any]) -> Any:
        """Check an object in which any key and any number may be the user's own."""
        text = dumps(value).decode()
        changed = self.change(Text(text, True, self.field))
        return value if changed == text else loads(changed.encode())

    def _file(self, value: str) -> str:
        header, separator, encoded = value.rpartition(";base64,")
        if (text := file_text(header, encoded)) is None:
            return value
        changed = self.change(Text(text, False, self.field))
        return value if changed == text else header + separator + base64.b64encode(changed.encode()).decode()
