"""Splits values that are larger than a Kafka record into parts, and joins them again.

Each part is a record with the header `chunk: TOKEN INDEX COUNT`. Its key is the value's key and `#INDEX`, so
that compaction keeps every part.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

Headers: TypeAlias = Sequence[tuple[str, bytes]]
HEADER = "chunk"
# This leaves a margin below the 1 MiB that brokers allow by default.
CHUNK_BYTES = 900_000
MAX_PARTIAL_VALUES = 256
MAX_INTERLEAVED_BYTES = 512 << 20


class RawRecord(NamedTuple):
    """One Kafka record: a whole value or a part. A `damaged` record failed its checksum, and is empty."""

    key: bytes
    value: bytes
    offset: int
    timestamp: int
    headers: Headers = ()
    damaged: bool = False


class WholeRecord(NamedTuple):
    """A whole value. `first` is the offset to read it from, and `offset` that of its last part."""

    key: bytes
    value: bytes
    offset: int
    first: int
    timestamp: int


class Outgoing(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: Headers = ()


class _Part(NamedTuple):
    key: bytes
    token: bytes
    number: int
    total: int


def split(key: bytes | None, value: bytes, size: int = CHUNK_BYTES) -> Iterator[Outgoing]:
    if len(value) <= size:
        yield Outgoing(key, value)
        return
    # Two writers may cut one value differently. Their parts must neither be joined nor replace each other.
    cut = b"" if size == CHUNK_BYTES else b"-%d" % size
    token = hashlib.sha256(value).hexdigest()[:24].encode() + cut
    starts = range(0, len(value), size)
    for index, start in enumerate(starts):
        header = (HEADER, b"%s %d %d" % (token, index, len(starts)))
        yield Outgoing(b"%s#%d%s" % (key or b"", index, cut), value[start : start + size], [header])


def _part(record: RawRecord) -> _Part | None:
    if not record.headers:
        return None
    try:
        token, index, count = dict(record.headers)[HEADER].split()
        return _Part(record.key.rpartition(b"#")[0], token, int(index), int(count))
    except (KeyError, ValueError, AttributeError):
        return None


@dataclass(slots=True)
class _Partial:
    first: int
    interleaved_before: int
    parts: dict[int, bytes] = field(default_factory=dict)


class Assembler:
    """Joins parts that arrive in any order or repeatedly. Values that stay incomplete are dropped in time."""

    def __init__(self) -> None:
        self._partial: dict[tuple[bytes, bytes], _Partial] = {}
        self._bytes_seen = 0

    @property
    def oldest(self) -> int | None:
        """Return the first offset of the oldest unfinished value."""
        return next((partial.first for partial in self._partial.values()), None)

    def add(self, record: RawRecord) -> WholeRecord | None:
        self._bytes_seen += len(record.value)
        if self._partial:
            self._drop_abandoned()
        if not (part := _part(record)):
            return WholeRecord(record.key, record.value, record.offset, record.offset, record.timestamp)
        partial = self._partial.setdefault((part.key, part.token), _Partial(record.offset, self._bytes_seen))
        if part.number not in partial.parts:
            partial.parts[part.number] = record.value
            partial.interleaved_before += len(record.value)
        if len(partial.parts) < part.total:
            return None
        del self._partial[part.key, part.token]
        value = b"".join(data for _, data in sorted(partial.parts.items()))
        return WholeRecord(part.key, value, record.offset, partial.first, record.timestamp)

    def add_all(self, records: list[RawRecord]) -> list[WholeRecord]:
        return [message for record in records if (message := self.add(record))]

    def _drop_abandoned(self) -> None:
        name, oldest = next(iter(self._partial.items()))
        interleaved = self._bytes_seen - oldest.interleaved_before
        if len(self._partial) > MAX_PARTIAL_VALUES or interleaved > MAX_INTERLEAVED_BYTES:
            del self._partial[name]
