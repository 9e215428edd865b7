"""Encodes JSON and server-sent events."""

from typing import Any

from tailrace_runtime.encoding.json_values import dumps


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
