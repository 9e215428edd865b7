"""Reads the headers that change how a request is handled."""

import re
from collections.abc import Mapping

from tailrace_gateway.errors import ApiError

PRIORITY = "X-Vllm-Priority"
_PRIORITY = re.compile(r"[-+]?[0-9]{1,18}")


def is_resumable(headers: Mapping[str, str]) -> bool:
    resumable = headers.get("Tailrace-Resumable", "false").strip().lower()
    if resumable not in ("true", "false", "1", "0"):
        raise ApiError(400, "`Tailrace-Resumable` is `true` or `false`.", param="Tailrace-Resumable")
    return resumable in ("true", "1")


def priority(headers: Mapping[str, str], body_priority: int) -> int:
    """Return the priority. As in vLLM, the header overrides the body, but only if it is an integer."""
    sent = headers.get(PRIORITY, "")
    return int(sent) if _PRIORITY.fullmatch(sent) else body_priority
