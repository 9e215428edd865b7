"""A stream's events, kept compactly for readers who come late or read slowly.

Decoded, a token with its logprobs takes about ten kilobytes. Here it takes a few hundred bytes, shared by all
readers, and each reader decodes one small block at a time.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cramjam

from tailrace_runtime.encoding.json_values import dumps, loads
from tailrace_schemas.records.clean import Event

BLOCK_BYTES = 16 << 10
# Events are added in small groups, so that a block never grows much beyond `BLOCK_BYTES`.
_EVENTS_AT_ONCE = 16


class LogPosition(NamedTuple):
    block: int
    # The offset is into the block's uncompressed JSON, so it stays valid when the block is compressed.
    offset: int


START = LogPosition(0, 0)


class EventLog:
    __slots__ = ("_block_bytes", "_blocks", "_open", "json_bytes")

    def __init__(self, block_bytes: int = BLOCK_BYTES) -> None:
        self._block_bytes = block_bytes
        self._blocks: list[bytes] = []
        # The JSON of the newest events, each followed by a comma.
        self._open = bytearray()
        self.json_bytes = 0

    @property
    def end(self) -> LogPosition:
        return LogPosition(len(self._blocks), len(self._open))

    def add(self, events: Sequence[Event]) -> int:
        """Append the events, and return the compressed size of the blocks that they completed."""
        filled = 0
        for start in range(0, len(events), _EVENTS_AT_ONCE):
            items = dumps(events[start : start + _EVENTS_AT_ONCE])[1:-1] + b","
            self._open += items
            self.json_bytes += len(items)
            if len(self._open) >= self._block_bytes:
                block = bytes(cramjam.zstd.compress(self._open, level=1))
                self._blocks.append(block)
                self._open = bytearray()
                filled += len(block)
        return filled

    def read(self, position: LogPosition) -> tuple[list[Event], LogPosition]:
        """Return the events from `position` to the end of its block, and the position after them."""
        if position.block < len(self._blocks):
            items = bytes(cramjam.zstd.decompress(self._blocks[position.block]))
            after = LogPosition(position.block + 1, 0)
        else:
            items, after = bytes(self._open), self.end
        return loads(b"[%b]" % items[position.offset : -1]), after

    def forget(self, position: LogPosition) -> int:
        """Free the block at `position`, which nobody will read again, and return its size."""
        if position.block >= len(self._blocks):
            return 0
        block, self._blocks[position.block] = self._blocks[position.block], b""
        return len(block)

    def __iter__(self) -> Iterator[Event]:
        position = START
        while position != self.end:
            events, position = self.read(position)
            yield from events
