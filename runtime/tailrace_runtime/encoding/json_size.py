"""Measures a JSON text without parsing it.

A byte limit is not enough: three bytes can parse to a 60-byte list, and a parser cannot be interrupted.
"""

from array import array
from itertools import accumulate

# This is twice the values in a prompt of a million token ids.
MAX_VALUES = 1 << 21
MAX_HEAVY_VALUES = 1 << 19
MAX_DEPTH = 64

_SLICE_BYTES = 1 << 16
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")
# Opening and closing brackets become 1 and -1, as signed bytes.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class JsonSize:
    """The size of all JSON text added so far. The counts are approximate, but good enough for limits."""

    def __init__(self) -> None:
        self.size = self.values = self.depth = 0
        # Heavy values are keys, and values other than integers and nulls. They cost more to process.
        self.heavy_values = 0
        self.begin_text()

    @property
    def footprint(self) -> int:
        """Estimate the bytes of memory that the text takes once it is parsed."""
        return self.size + 32 * self.values + 128 * self.heavy_values

    @property
    def excess(self) -> str | None:
        """Return the exceeded limit, as a phrase that can follow "holds", or None."""
        if self.heavy_values > MAX_HEAVY_VALUES:
            return f"more than {MAX_HEAVY_VALUES} JSON keys and values other than integers"
        return f"more than {MAX_VALUES} JSON values" if self.values > MAX_VALUES else None

    def begin_text(self) -> "JsonSize":
        """Start a new text, and forget any string or bracket that the previous text left open."""
        self._quotes, self._open_brackets, self._open_escape = 0, 0, b""
        return self

    def reset_counts(self) -> None:
        """Reset the counts in the middle of a text."""
        self.size = self.values = self.heavy_values = 0

    def add(self, more: bytes) -> "JsonSize":
        """Count the text's next bytes in slices, so that a thread that does this lets the event loop run."""
        self.size += len(more)
        for start in range(0, len(more), _SLICE_BYTES):
            if self.excess:
                break
            self._count(self._outside_strings(more[start : start + _SLICE_BYTES]))
        return self

    def _outside_strings(self, piece: bytes) -> bytes:
        """Return the bytes outside strings, and count the strings."""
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
