"""How much a JSON text holds, found without building any of it.

Bytes say little: three of them make a list of sixty, and a parser cannot be interrupted.
"""

from array import array
from dataclasses import dataclass
from itertools import accumulate

# Twice a prompt of a million token ids.
MAX_VALUES = 1 << 21
MAX_HEAVY_VALUES = 1 << 19

_SLICE_BYTES = 1 << 16
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")
# As signed bytes, 1 and -1.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


@dataclass(slots=True)
class Extent:
    """Of all the texts that were added. The counts are exact enough for limits, and no more."""

    size: int = 0
    values: int = 0
    # Keys, and values other than integers and nulls. They cost more at every later step.
    heavy_values: int = 0
    depth: int = 0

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

    def add(self, text: bytes) -> "Extent":
        """Stops once it is over a limit. Works in slices, between which a thread lets the event loop run."""
        self.size += len(text)
        quotes, depth, open_escape = 0, 0, b""
        for start in range(0, len(text), _SLICE_BYTES):
            piece = open_escape + text[start : start + _SLICE_BYTES]
            # Without these two escapes, every quote opens or closes a string.
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            open_escape = b"\\" if piece.endswith(b"\\") else b""
            parts = piece.split(b'"')
            # After an odd number of quotes, the first part lies inside a string.
            structure = b"".join(parts[quotes % 2 :: 2])
            strings = (quotes + len(parts) - 1) // 2 - quotes // 2
            quotes += len(parts) - 1
            depth = self._count(structure, strings, depth)
            if self.excess:
                break
        return self

    def _count(self, structure: bytes, strings: int, depth: int) -> int:
        """Takes what lies outside strings, and returns the depth at its end."""
        steps = structure.translate(_DEPTH_STEPS, _NOT_BRACKETS)
        containers = steps.count(1)
        fractions_and_booleans = len(structure) - len(structure.translate(None, b".eE"))
        self.values += structure.count(b",") + containers
        self.heavy_values += containers + strings + fractions_and_booleans
        depths = list(accumulate(array("b", steps), initial=depth))
        self.depth = max(self.depth, max(depths))
        return depths[-1]
