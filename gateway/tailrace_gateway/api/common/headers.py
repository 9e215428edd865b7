"""The headers that change what is done with a request."""

import re
from collections.abc import Mapping

from tailrace_gateway.errors import ApiError

_PRIORITY = re.compile(r"[-+]?[0-9]{1,18}")


def is_resumable(headers: Mapping[str, str]) -> bool:
    resumable = headers.get("Tailrace-Resumable", "false").strip().lower()
    if resumable not in ("true", "false", "1", "0"):
        raise ApiError(400, "`Tailrace-Resumable` is `true` or `false`.", param="Tailrace-Resumable")
    return resumable in ("true", "1")


def priority(headers: Mapping[str, str], of_body: int) -> int:
    """As in vLLM, it beats the body's, and counts only if it is a number."""
    sent = headers.get("X-Vllm-Priority", "")
    return int(sent) if _PRIORITY.fullmatch(sent) else of_body
