"""Ids that contain their lanes, so that finding a stream or an engine needs no database."""

import base64
import re
import secrets
from typing import NamedTuple

MAX_LANES = 1024
_STREAM_ID = re.compile(r"[a-z]{1,16}[-_]([a-z2-7]{32})")
_ENGINE_ID = re.compile(rb"engine-([0-9]{1,4})-[0-9a-f]{12}")


class StreamAddress(NamedTuple):
    created_ms: int
    tokens_lane: int
    clean_lane: int


def new_stream_id(prefix: str, address: StreamAddress) -> str:
    """Return a prefix such as `chatcmpl-`, then in base 32: 44 bits of time, 10 per lane and 96 random."""
    packed = address.created_ms << 20 | address.tokens_lane << 10 | address.clean_lane
    return prefix + base64.b32encode(packed.to_bytes(8) + secrets.token_bytes(12)).decode().lower()


def stream_address(stream_id: str) -> StreamAddress | None:
    """Return the time and lanes in a stream id, or None if it is not a Tailrace id."""
    if not (match := _STREAM_ID.fullmatch(stream_id)):
        return None
    packed = int.from_bytes(base64.b32decode(match[1][:16].upper())[:8])
    return StreamAddress(packed >> 20, packed >> 10 & 1023, packed & 1023)


def new_member_id(role: str, lane: int) -> str:
    return f"{role}-{lane}-{secrets.token_hex(6)}"


def member_lane(member_id: str) -> int:
    return int(member_id.split("-")[1])


def is_engine_of(key: bytes, lane: int) -> bool:
    """Return whether a record's key has the form of an engine id for this lane."""
    match = _ENGINE_ID.fullmatch(key)
    return match is not None and int(match[1]) == lane
