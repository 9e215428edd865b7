"""Values larger than a Kafka record.

Each part is a record with the header `chunk: TOKEN INDEX COUNT`. Its key is the value's key and `#INDEX`, so
that compaction keeps every part.
"""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

Headers: TypeAlias = list[tuple[str, bytes]]
HEADER = "chunk"
# With room to spare under the 1 MiB that brokers allow by default.
CHUNK_BYTES = 900_000
MAX_PARTIAL_VALUES = 256
MAX_INTERLEAVED_BYTES = 512 << 20


class Message(NamedTuple):
    """A whole value. `first` is the offset to read it from, and `offset` that of its last part."""

    key: bytes
    value: bytes
    offset: int
    first: int
    timestamp: int


def split(key: bytes | None, value: bytes) -> list[tuple[bytes | None, bytes, Headers]]:
    if len(value) <= CHUNK_BYTES:
        return [(key, value, [])]
    token = hashlib.sha256(value).hexdigest()[:24].encode()
    starts = range(0, len(value), CHUNK_BYTES)
    return [
        (
            b"%s#%d" % (key or b"", index),
            value[start : start + CHUNK_BYTES],
            [(HEADER, b"%s %d %d" % (token, index, len(starts)))],
        )
        for index, start in enumerate(starts)
    ]


@dataclass(slots=True)
class _Partial:
    first: int
    interleaved_before: int
    parts: dict[int, bytes] = field(default_factory=dict)


class Assembler:
    """Joins parts in any order, with repeats. Those of a writer that died are dropped in the end."""

    def __init__(self) -> None:
        self._partial: dict[tuple[bytes, bytes], _Partial] = {}
        self._bytes_seen = 0

    @property
    def oldest(self) -> int | None:
        """The first offset of the oldest unfinished value."""
        return next((partial.first for partial in self._partial.values()), None)

    def add(self, message: Message, headers: Headers) -> Message | None:
        self._bytes_seen += len(message.value)
        if self._partial:
            self._drop_abandoned()
        if not headers:
            return message
        try:
            token, index, count = dict(headers)[HEADER].split()
            part, parts = int(index), int(count)
        except (KeyError, ValueError, AttributeError):
            return message
        key = message.key.rpartition(b"#")[0]
        partial = self._partial.setdefault((key, token), _Partial(message.offset, self._bytes_seen))
        if part not in partial.parts:
            partial.parts[part] = message.value
            partial.interleaved_before += len(message.value)
        if len(partial.parts) < parts:
            return None
        del self._partial[key, token]
        value = b"".join(data for _, data in sorted(partial.parts.items()))
        return message._replace(key=key, value=value, first=partial.first)

    def _drop_abandoned(self) -> None:
        name, oldest = next(iter(self._partial.items()))
        interleaved = self._bytes_seen - oldest.interleaved_before
        if len(self._partial) > MAX_PARTIAL_VALUES or interleaved > MAX_INTERLEAVED_BYTES:
            del self._partial[name]
