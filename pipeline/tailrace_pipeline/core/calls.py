"""A digest of a stream's tool calls, by which a request and its mirror are compared.

Metrics records hold no output, and short arguments could be guessed from a plain hash. So the digest has a
salt, which is only in the log.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import orjson


class Calls:
    """One choice's calls, each with its name and the pieces of its arguments."""

    def __init__(self) -> None:
        self.made: list[tuple[str, list[str]]] = []

    def note(self, kind: str, payload: Any) -> None:
        if kind == "call":
            self.made.append((payload["name"], []))
        elif kind == "arguments" and self.made:
            self.made[-1][1].append(payload)


def calls_digest(salt: str, choices: Iterable[Calls]) -> str | None:
    """Return None without any call. Ids, spacing, and the order of calls and of keys make no difference."""
    calls = sorted((name, _canonical("".join(pieces))) for one in choices for name, pieces in one.made)
    return hashlib.sha256(orjson.dumps([salt, calls])).hexdigest()[:16] if calls else None


def _canonical(arguments: str) -> str:
    try:
        return orjson.dumps(orjson.loads(arguments), option=orjson.OPT_SORT_KEYS).decode()
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return arguments
