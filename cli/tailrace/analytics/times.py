"""Parses and formats the times in options and reports."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

from tailrace_runtime.clock import now_ms

_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SPAN = re.compile(r"(\d{1,9}(?:\.\d+)?) *([smhdw]) *")


def parse_duration(text: str) -> float | None:
    """Return the seconds in a text such as 1h30m, or None if it is no duration."""
    if not text or _SPAN.sub("", text):
        return None
    return sum(float(count) * _UNIT_S[unit] for count, unit in _SPAN.findall(text))


def parse_time(text: Any) -> Any:
    """Return milliseconds since 1970. A duration counts back from now; a time with no zone is local."""
    if not isinstance(text, str):
        return text
    text = text.strip()
    if (seconds := 0 if text == "now" else parse_duration(text)) is not None:
        return now_ms() - 1000 * seconds
    try:
        return datetime.fromisoformat(text.upper()).timestamp() * 1000
    except (ValueError, OverflowError):
        message = "{text} is neither a time such as 2026-03-01T14:00Z nor a duration such as 15m, 2h or 7d"
        raise PydanticCustomError("time", message, {"text": repr(text)}) from None


def show_time(ms: float) -> str:
    try:
        return datetime.fromtimestamp(ms / 1000, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    except (ValueError, OverflowError, OSError):
        return f"{ms:g} ms"


Time: TypeAlias = Annotated[float | None, BeforeValidator(parse_time)]
