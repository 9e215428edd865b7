"""Counters in memory-mapped files, with which the workers of one gateway enforce limits together."""

import hashlib
import mmap
import os
from collections.abc import MutableSequence
from dataclasses import dataclass
from pathlib import Path

# The file name prefixes for counts of what is currently held, and for counts that only grow.
_HELD, _TOTALS = "held", "totals"


class SharedCounter:
    """A count with a cell for each worker. Each writes only its own, so none needs a lock."""

    __slots__ = ("_cells", "_own")

    def __init__(self, cells: "MutableSequence[int] | memoryview | None" = None, own: int = 0) -> None:
        self._cells, self._own = [0] if cells is None else cells, own

    @property
    def own(self) -> int:
        return self._cells[self._own]

    @property
    def total(self) -> int:
        return sum(self._cells)

    @property
    def others(self) -> int:
        return sum(self._cells[: self._own]) + sum(self._cells[self._own + 1 :])

    def add(self, amount: int) -> None:
        self._cells[self._own] += amount


@dataclass(frozen=True)
class WorkerGroup:
    """The worker processes of one gateway. The default is a single process."""

    folder: Path | None = None
    number: int = 0
    size: int = 1

    @property
    def name(self) -> str | None:
        return self.folder.name if self.folder else None

    def live_counters(self, owner: str, count: int) -> list[SharedCounter]:
        """Return counters that reset when their worker dies, such as open requests."""
        return self._counters(_HELD, owner, count)

    def lasting_counters(self, owner: str, count: int) -> list[SharedCounter]:
        """Return counters that a restarted worker continues from its predecessor's values."""
        return self._counters(_TOTALS, owner, count)

    def reset_live_counters(self) -> None:
        """Zero the live counters that a dead worker with this number left behind."""
        for file in self.folder.glob(f"{_HELD}-*") if self.folder else ():
            if size := file.stat().st_size:
                cells = _map(file, size)
                for index in range(self.number, len(cells), self.size):
                    cells[index] = 0

    def _counters(self, kind: str, owner: str, count: int) -> list[SharedCounter]:
        if not self.folder:
            return [SharedCounter() for _ in range(count)]
        file = self.folder / f"{kind}-{hashlib.sha256(owner.encode()).hexdigest()[:32]}"
        cells = _map(file, count * self.size * 8)
        starts = range(0, len(cells), self.size)
        return [SharedCounter(cells[start : start + self.size], self.number) for start in starts]


ALONE = WorkerGroup()


def _map(file: Path, size: int) -> memoryview:
    with file.open("a+b") as opened:
        os.truncate(opened.fileno(), size)
        return memoryview(mmap.mmap(opened.fileno(), size)).cast("q")
