"""The offsets of a partition that have answers. They may complete in any order."""

import base64
import zlib

from tailrace_schemas.records.queue import Progress


class CompletedSet:
    def __init__(self, progress: Progress) -> None:
        # Every number below the floor is done. Bit 0 of `_bits` stands for the floor itself.
        self.floor = progress.floor
        packed = zlib.decompress(base64.b64decode(progress.done)) if progress.done else b""
        self._bits = int.from_bytes(packed, "little")

    def __contains__(self, number: int) -> bool:
        return number < self.floor or bool(self._bits >> (number - self.floor) & 1)

    def add(self, number: int) -> None:
        self.add_range(number, number + 1)

    def add_range(self, start: int, end: int) -> None:
        if end <= max(start, self.floor):
            return
        if start <= self.floor:
            self._raise_floor(end - self.floor)
        else:
            self._bits |= ((1 << (end - start)) - 1) << (start - self.floor)
        lowest_zero = ~self._bits & (self._bits + 1)
        self._raise_floor(lowest_zero.bit_length() - 1)

    def forget_from(self, number: int) -> None:
        self.floor = min(self.floor, number)
        if (kept := number - self.floor) < self._bits.bit_length():
            self._bits &= (1 << kept) - 1

    def as_progress(self) -> Progress:
        packed = self._bits.to_bytes((self._bits.bit_length() + 7) // 8, "little")
        return Progress(floor=self.floor, done=base64.b64encode(zlib.compress(packed)).decode())

    def _raise_floor(self, by: int) -> None:
        self.floor += by
        self._bits >>= by
