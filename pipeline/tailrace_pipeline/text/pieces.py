"""Collects what the parsers find, as the pieces that a client is sent."""

import hashlib
import string
from itertools import groupby
from operator import itemgetter
from typing import Any

from tailrace_pipeline.text.attribution import Attribution
from tailrace_pipeline.text.jail import Hidden
from tailrace_pipeline.text.stops import Stops
from tailrace_pipeline.text.values import is_json_object
from tailrace_pipeline.text.wrappers import Unwrapper
from tailrace_runtime.stages import Piece

ALPHANUMERIC = string.ascii_letters + string.digits


def call_id(rule: str, seed: str, name: str, index: int, earlier_calls: int) -> str:
    if rule == "kimi":
        return f"functions.{name}:{earlier_calls + index}"
    digest = hashlib.sha256(f"{seed}/{index}".encode(errors="surrogatepass")).digest()
    letters = "".join(ALPHANUMERIC[byte % len(ALPHANUMERIC)] for byte in digest[:24])
    return letters[:9] if rule == "mistral" else f"call_{letters}"


class Pieces:
    def __init__(
        self, stops: Stops | None = None, seed: str = "", call_ids: str = "opaque", earlier_calls: int = 0
    ) -> None:
        self.stops = stops
        self.pieces: list[Piece] = []
        self.done = False
        self.one_call = False
        self.calls = 0
        self.broken_calls = 0  # Calls whose arguments are not a JSON object.
        self.malformed_calls = 0  # Broken calls, plus calls that were read in spite of a slip.
        self.attribution: Attribution | None = None
        self.newlines = 0  # Trailing newlines of the reasoning. They are sent only if more follows.
        self.untyped: list[str] = []  # A value that cannot be typed until it ends.
        self._unwrapper: Unwrapper | None = None  # This is set only during a call.
        self._ids = call_ids, seed, earlier_calls
        self._arguments: list[str] = []
        self._last_malformed = 0

    @property
    def in_call(self) -> bool:
        return self._unwrapper is not None

    @property
    def wrapped(self) -> list[str]:
        """Return the arguments that are held back because they may be inside a wrapper."""
        return self._unwrapper.held if self._unwrapper else []

    def drain(self) -> list[Piece]:
        pieces, self.pieces = self.pieces, []
        if len(pieces) < 2:
            return pieces
        merged: list[Piece] = []
        for kind, run in groupby(pieces, itemgetter(0)):
            alike = list(run)
            merged.extend(alike if kind == "call" else [(kind, "".join(text for _, text in alike))])
        return merged

    def content(self, text: str) -> None:
        if self.done:
            return
        is_hidden = type(text) is Hidden
        if self.attribution and not is_hidden:
            self.attribution.wrote_content(len(text))
        if self.stops:
            text = self.stops.feed(text)
            self.done = self.stops.match is not None
        elif is_hidden:
            return
        if text:
            self._add("text", text)

    def end_content(self) -> None:
        """Release the text held for a stop string, which cannot span a call or reasoning."""
        if self.stops and (text := self.stops.release()):
            self._add("text", text)

    def reasoning(self, text: str) -> None:
        if type(text) is Hidden:
            return
        if (words := text.rstrip("\n")) and not self.done:
            if self.attribution:
                self.attribution.wrote_reasoning()
            self._add("reasoning", "\n" * self.newlines + words if self.newlines else words)
            self.newlines = 0
        self.newlines += len(text) - len(words)

    def reasoned_since(self, offset: int) -> None:
        """Attribute the text read since `offset` to reasoning, including its markers and layout."""
        if self.attribution:
            self.attribution.wrote_reasoning(offset)

    def begin_call(self, name: str, unwrapper: Unwrapper) -> None:
        if self.done:
            return
        self.end_content()
        rule, seed, earlier_calls = self._ids
        identity = call_id(rule, seed, name, self.calls, earlier_calls)
        self._add("call", {"index": self.calls, "id": identity, "name": name})
        self.calls += 1
        self._unwrapper = unwrapper

    def arguments(self, text: str) -> None:
        if self._unwrapper:
            self._add_arguments(self._unwrapper.feed(text))

    def _add_arguments(self, text: str) -> None:
        if text:
            self._add("arguments", text)
            self._arguments.append(text)

    def slip(self) -> None:
        """Count the latest call as malformed, at most once."""
        if self._last_malformed < self.calls and not self.done:
            self._last_malformed = self.calls
            self.malformed_calls += 1

    def end_call(self) -> None:
        if self._unwrapper:
            self._add_arguments(self._unwrapper.end())
            if self._unwrapper.unwrapped:
                self.slip()
            if not is_json_object("".join(self._arguments)):
                self.broken_calls += 1
                self.slip()
            self._arguments.clear()
            self._unwrapper = None
            self.done = self.one_call

    def _add(self, kind: str, payload: Any) -> None:
        self.pieces.append((kind, payload))
        if self.attribution:
            self.attribution.note_piece(kind, len(payload))
