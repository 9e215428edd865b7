"""The ids of files, batches and conversations. They sort by time."""

import re
import secrets

from tailrace_runtime.clock import now_ms

_ID = re.compile(r"[a-z]{1,8}[-_][0-9a-f]{35}")


def new_id(prefix: str) -> str:
    return f"{prefix}{int(now_ms()):011x}{secrets.token_hex(12)}"


def is_id(text: str, prefix: str) -> bool:
    return text.startswith(prefix) and _ID.fullmatch(text) is not None


def id_time_ms(item_id: str) -> int:
    return int(item_id[-35:-24], 16)


def as_cursor(text: str) -> str:
    """Return text that a client gave as a position in a list, in a form that any database can compare."""
    return re.sub(r"[^!-~]", "~", text[:64])
