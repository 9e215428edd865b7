"""Reads a job from `requests`, with the earlier requests that hold the start of its prompt."""

import contextlib

from tailrace_runtime.encoding.records import BadRecord, decode, validate
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import SMALL_FETCH_BYTES, Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.records.job import TokenIds, pack_tokens, unpack_tokens
from tailrace_schemas.records.requests import Generate, PromptPrefix
from tailrace_schemas.records.tokens import Pointer


async def read_request(cluster: Cluster, pointer: Pointer, stream_id: str) -> Generate | None:
    """Return a stream's request with its whole prompt, or None if the log lacks any part of it."""
    reader = Reader(cluster, Topic.REQUESTS, pointer.lane, SMALL_FETCH_BYTES)
    request = await _read_one(reader, pointer.offset, stream_id)
    if request and request.prefix:
        if (earlier := await read_prefix(cluster, pointer.lane, request.prefix)) is None:
            return None
        complete(request, earlier)
    return request


async def read_prefix(cluster: Cluster, lane: int, prefix: PromptPrefix) -> "TokenIds | None":
    """Return the whole prompt of the request that a prefix names, or None if the log lacks any part of it."""
    reader = Reader(cluster, Topic.REQUESTS, lane, SMALL_FETCH_BYTES)
    parts: list[tuple[int, TokenIds]] = []
    link: PromptPrefix | None = prefix
    while link:
        request = await _read_one(reader, link.offset, link.id)
        if request is None or (request.prefix and request.prefix.offset >= link.offset):
            return None
        link = request.prefix
        parts.append((link.tokens if link else 0, unpack_tokens(request.job.prompts[0])))
    _, prompt = parts.pop()
    for kept, rest in reversed(parts):
        prompt[kept:] = rest
    return prompt


def complete(request: Generate, earlier: TokenIds) -> None:
    """Give a request its whole prompt. `earlier` is that of the request that its prefix names."""
    assert request.prefix is not None
    prompts = request.job.prompts
    prompts[0] = pack_tokens(earlier[: request.prefix.tokens] + unpack_tokens(prompts[0]))
    request.prefix = None


async def _read_one(reader: Reader, offset: int, stream_id: str) -> Generate | None:
    # If Kafka has lost the lane, the offset may hold a different record.
    with contextlib.suppress(BadRecord):
        if message := await reader.read_at(offset):
            request = validate(Generate, decode(message.value))
            return request if request.opened.id == stream_id else None
    return None
