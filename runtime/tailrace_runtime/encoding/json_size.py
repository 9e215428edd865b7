"""How much a JSON text holds, found without building any of it.

Bytes say little: three of them make a list of sixty, and a parser cannot be interrupted.
"""

from array import array
from itertools import accumulate

# Twice a prompt of a million token ids.
MAX_VALUES = 1 << 21
MAX_HEAVY_VALUES = 1 << 19
MAX_DEPTH = 64

_SLICE_BYTES = 1 << 16
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")
# As signed bytes, 1 and -1.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class Extent:
    """Of all that was added. The counts are exact enough for limits, and no more."""

    def __init__(self) -> None:
        self.size = self.values = self.depth = 0
        # Keys, and values other than integers and nulls. They cost more at every later step.
        self.heavy_values = 0
        self.begin_text()

    @property
    def footprint(self) -> int:
        """About the bytes of memory that it takes once it is parsed."""
        return self.size + 32 * self.values + 128 * self.heavy_values

    @property
    def excess(self) -> str | None:
        """The limit that it is over, to follow "holds"."""
        if self.heavy_values > MAX_HEAVY_VALUES:
            return f"more than {MAX_HEAVY_VALUES} JSON keys and values other than integers"
        return f"more than {MAX_VALUES} JSON values" if self.values > MAX_VALUES else None

    def begin_text(self) -> "Extent":
        """Forgets a string or a bracket that the text before has left open."""
        self._quotes, self._open_brackets, self._open_escape = 0, 0, b""
        return self

    def count_anew(self) -> None:
        """In the middle of a text."""
        self.size = self.values = self.heavy_values = 0

    def add(self, more: bytes) -> "Extent":
        """Takes the text's next bytes, in slices, between which a thread lets the event loop run."""
        self.size += len(more)
        for start in range(0, len(more), _SLICE_BYTES):
            if self.excess:
                break
            self._count(self._outside_strings(more[start : start + _SLICE_BYTES]))
        return self

    def _outside_strings(self, piece: bytes) -> bytes:
        """Counts the strings as it drops them."""
        piece = self._open_escape + piece
        if b"\\" in piece:
            # Without these two escapes, every quote opens or closes a string.
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts, quotes_before = piece.split(b'"'), self._quotes
        self._quotes += len(parts) - 1
        self.heavy_values += self._quotes // 2 - quotes_before // 2
        # After an odd number of quotes, the first part lies inside a string.
        return b"".join(parts[quotes_before % 2 :: 2])

    def _count(self, structure: bytes) -> None:
        steps = structure.translate(_DEPTH_STEPS, _NOT_BRACKETS)
        containers = steps.count(1)
        fractions_and_booleans = len(structure) - len(structure.translate(None, b".eE"))
        self.values += structure.count(b",") + containers
        self.heavy_values += containers + fractions_and_booleans
        depths = list(accumulate(array("b", steps), initial=self._open_brackets))
        self.depth, self._open_brackets = max(self.depth, max(depths)), depths[-1]
