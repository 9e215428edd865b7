"""The forms that answers share: JSON, server-sent events, times and pages of lists."""

import time
from typing import Any

from tailrace_runtime.encoding.json_values import dumps, loads


def encode(value: Any) -> bytes:
    return without_line_breaks(dumps(value))


def without_line_breaks(data: bytes) -> bytes:
    """Escape the three characters that JSON allows in a string but some clients treat as line breaks."""
    if data.isascii():
        return data
    return (
        data.replace(b"\xe2\x80\xa8", b"\\u2028")
        .replace(b"\xe2\x80\xa9", b"\\u2029")
        .replace(b"\xc2\x85", b"\\u0085")
    )


def data_event(value: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named_event(value: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), encode(value))


def json_object(text: str) -> dict[str, Any] | None:
    """Parse text. Return None unless it is an object that an answer or a record can hold."""
    try:
        value = loads(text.encode())
        dumps([[[[value]]]])  # The parser accepts deeper nesting than the encoder does.
    except (ValueError, TypeError):
        return None
    return value if isinstance(value, dict) else None


def rfc_3339(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def page(data: list[dict[str, Any]], has_more: bool, no_id: str | None = None) -> dict[str, Any]:
    first, last = (data[0]["id"], data[-1]["id"]) if data else (no_id, no_id)
    return {"data": data, "first_id": first, "last_id": last, "has_more": has_more}
