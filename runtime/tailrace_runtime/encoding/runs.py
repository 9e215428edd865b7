"""The form in which a stream's events are stored: one line of JSON for each `Run`.

A run keeps the boundaries of its pieces of text, since each piece is an event with a number of its own.
"""

from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from itertools import accumulate, groupby, islice, pairwise
from typing import Any

from tailrace_runtime.encoding.json_values import dumps, loads
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.results import Run

# This bounds the work of decoding one run.
MAX_PIECES = 1024


def text_run(choice: int, kind: str, pieces: list[str]) -> Run:
    if len(pieces) == 1:
        return choice, kind, pieces[0]
    return choice, kind, "".join(pieces), list(map(len, pieces))


def runs_of(events: Iterable[Event]) -> Iterator[Run]:
    for (choice, kind, is_text), alike in groupby(events, lambda one: (one[0], one[1], type(one[2]) is str)):
        while is_text and (pieces := [payload for _, _, payload in islice(alike, MAX_PIECES)]):
            yield text_run(choice, kind, pieces)
        yield from alike


def events_of(run: Sequence[Any]) -> list[Event]:
    choice, kind, payload, *lengths = run
    if not lengths:
        return [(choice, kind, payload)]
    return [(choice, kind, payload[start:end]) for start, end in pairwise(accumulate(*lengths, initial=0))]


def encode_runs(runs: Iterable[Run]) -> bytes:
    return b"\n".join(map(dumps, runs))


def decode_runs(encoded: bytes) -> Iterator[list[Any]]:
    return map(loads, BytesIO(encoded))
