"""Checks a request's JSON Schemas and patterns before an engine sees them.

Twenty kilobytes of pattern can take a quarter of a minute to compile, with the GIL held. So all but the
smallest checks run in another process, which is killed when its time is up.
"""

import asyncio
import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from cachetools import LRUCache

from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.offload import TooCostly, current_key, in_process
from tailrace_runtime.encoding.json_schema import is_regex, schema_fault
from tailrace_runtime.encoding.json_values import dumps
from tailrace_schemas.api.base import MAX_SCHEMA_BYTES

T = TypeVar("T")
# Without patterns, a schema of this size takes a few milliseconds.
SMALL_SCHEMA_BYTES = 2048
# A check gets one second of CPU time, plus one second for each multiple of this size.
BYTES_PER_CPU_SECOND = 64 << 10
# Successful checks are cached, because agents send the same tools on every turn.
_passed: LRUCache[tuple[str | None, bytes], bool] = LRUCache(8192)


def check_size(schema: dict[str, Any], param: str) -> int:
    """Return the schema's size in bytes, or raise if it is too large."""
    if (size := len(dumps(schema))) > MAX_SCHEMA_BYTES:
        raise invalid(param, f"`{param}` has {size} bytes; a schema may have {MAX_SCHEMA_BYTES}.")
    return size


async def check_schema(schema: dict[str, Any], param: str, *, enforced: bool) -> None:
    """Raise if the schema is invalid. Call `check_size` first."""
    text = dumps(schema)
    key = _key("enforced" if enforced else "shown", text)
    if _passed.get(key):
        return
    check = partial(schema_fault, schema, enforced=enforced)
    if len(text) <= SMALL_SCHEMA_BYTES and not (enforced and b'"pattern' in text):
        # Yield to the event loop, since a request may have hundreds of schemas.
        await asyncio.sleep(0)
        fault = check()
    else:
        fault = await _check_in_process(check, len(text), param)
    if fault:
        raise invalid(param, f"`{param}` is not a valid JSON Schema: {fault}.", "invalid_json_schema")
    _passed[key] = True


async def check_regex(pattern: str, param: str) -> None:
    key = _key("regex", pattern.encode())
    if not (_passed.get(key) or await _check_in_process(partial(is_regex, pattern), len(pattern), param)):
        raise invalid(param, f"`{param}` is not a valid regular expression.")
    _passed[key] = True


async def _check_in_process(check: Callable[[], T], size: int, param: str) -> T:
    seconds = 1 + size // BYTES_PER_CPU_SECOND
    try:
        return await in_process(check, seconds)
    except TooCostly:
        message = f"`{param}` is too complex: checking it takes more than {seconds} s, or too much memory."
        raise invalid(param, message) from None


def _key(kind: str, text: bytes) -> tuple[str | None, bytes]:
    """Include the API key's name, since a cache hit's timing would reveal that another key sent the same."""
    return current_key(), hashlib.blake2b(text, digest_size=16, person=kind.encode()).digest()
