"""The one policy for JSON values.

- An integer keeps every digit. orjson would round one beyond 64 bits when reading, and refuse to write it.
- NaN, the infinities and numbers beyond a double are errors.
- Half a surrogate pair, as from a client that cut a string, has no UTF-8. It becomes U+FFFD.
  A call's arguments are JSON inside a string, so an escape that a model wrote stays until they are read.
"""

import codecs
import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import orjson

_SURROGATE = re.compile("[\ud800-\udfff]")
_SLICE_CHARS = 1 << 16
# This table turns every digit into 0, and every other byte except the point into a space.
_DIGITS_ONLY = bytes(48 if 48 <= byte <= 57 else byte if byte == ord(".") else 32 for byte in range(256))
_LONG_RUN = b"0" * 19


def loads(data: bytes, *, lenient: bool = False) -> Any:
    """Parse JSON, or raise `ValueError`. `lenient` allows raw control characters, which models write."""
    if not _may_hold_long_integer(data):
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            if not (lenient or _may_hold_surrogate(data)):
                raise
    return loads_slowly(data, lenient=lenient)


def loads_slowly(data: bytes, *, lenient: bool = False) -> Any:
    """Parse like `loads`, but through Python hooks, so a thread that does this lets the event loop run."""
    try:
        value = json.loads(
            data.decode(),
            object_hook=lambda members: members,
            parse_constant=_refuse,
            parse_float=_float,
            parse_int=_int,
            strict=not lenient,
        )
        return _repaired(value) if _may_hold_surrogate(data) else value
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def dumps(value: Any) -> bytes:
    """Return compact UTF-8. Raise `TypeError` if the value is not JSON or is nested more than 255 deep."""
    try:
        return orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError:
        with contextlib.suppress(RecursionError):
            return orjson.dumps(_repaired(value, spell_integers=True), option=orjson.OPT_NON_STR_KEYS)
        raise


def arguments_text(value: Any) -> str:
    """Return JSON for arguments that a model wrote in another notation, or raise `ValueError`/`TypeError`."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text if is_well_formed(text) else json.dumps(value)


def fits_64_bits(number: int) -> bool:
    return -(1 << 63) <= number < (1 << 64)


def is_well_formed(text: str) -> bool:
    return text.isascii() or not any(map(_SURROGATE.search, _slices(text)))


def well_formed(text: str) -> str:
    """Join surrogate pairs, and replace lone surrogates with U+FFFD."""
    if is_well_formed(text):
        return text
    units = (piece.encode("utf-16-le", "surrogatepass") for piece in _slices(text))
    return "".join(codecs.iterdecode(units, "utf-16-le", "replace"))


def _slices(text: str) -> Iterator[str]:
    """Yield slices, so that a thread that works on a huge text lets the event loop run between them."""
    for start in range(0, len(text), _SLICE_CHARS):
        yield text[start : start + _SLICE_CHARS]


def _may_hold_long_integer(data: bytes) -> bool:
    digits = data.translate(_DIGITS_ONLY)
    # The first search is a quick filter. The second skips the long fractions of logprobs.
    return _LONG_RUN in digits and (digits.startswith(_LONG_RUN) or b" " + _LONG_RUN in digits)


def _may_hold_surrogate(data: bytes) -> bool:
    return b"\\ud" in data or b"\\uD" in data


def _repaired(value: Any, spell_integers: bool = False) -> Any:
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, dict):
        return {_repaired(key): _repaired(item, spell_integers) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_repaired(item, spell_integers) for item in value]
    if spell_integers and isinstance(value, int) and not fits_64_bits(value):
        return orjson.Fragment(str(value))
    return value


def _float(text: str) -> float:
    number = float(text)
    return number if math.isfinite(number) else _refuse(text)


def _int(text: str) -> int:
    """Refuse an integer beyond a double's range, which most readers of JSON cannot take."""
    _float(text)
    return int(text)


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text[:40]} is not a finite number")
