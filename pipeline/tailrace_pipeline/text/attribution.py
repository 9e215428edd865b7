"""Finds what each token wrote, so that its logprobs go with the right part of the answer."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tailrace_pipeline.text.jail import Jail
from tailrace_schemas.records.clean import Part


@dataclass(slots=True)
class _Token:
    # The token's offsets in the jail. A partial character has no text yet, and counts as the next character.
    start: int
    end: int
    # Where the token's text begins in the content, if any of that text is content.
    content_at: int | None = None
    is_reasoning: bool = False


class TokenParts(Protocol):
    """Gives each token's part in order. A token that a client must not see has None."""

    def drain(self) -> Sequence[Sequence[Part | None]]: ...

    def rest(self) -> Sequence[Part | None]: ...


class Attribution:
    """Releases tokens in order, each with the piece that holds its text or with a later piece."""

    def __init__(self, jail: Jail, content_held: int) -> None:
        self._jail = jail
        self._tokens: deque[_Token] = deque()
        # Characters of content so far. Those that may begin a stop string are not shown yet.
        self._written, self._shown = content_held, 0
        self._last_kind = ""
        self._released: list[list[Part]] = []

    def add_token(self) -> None:
        self._tokens.append(_Token(self._jail.end, self._jail.end + 1))

    def add_text(self) -> None:
        """Assign the text that the jail has just received to the newest token."""
        if self._tokens:
            self._tokens[-1].end = max(self._tokens[-1].end, self._jail.end)

    def wrote_content(self, length: int) -> None:
        """Mark the last `length` characters that the jail released as content."""
        start = self._jail.offset - length
        for token in self._tokens:
            if token.start >= self._jail.offset:
                break
            if token.end > start and token.content_at is None:
                token.content_at = self._written + max(token.start - start, 0)
        self._written += length

    def wrote_reasoning(self, start: int = 0) -> None:
        """Mark the text from `start` to the jail's read offset as reasoning, markers included."""
        for token in self._tokens:
            if token.start >= self._jail.offset:
                break
            if token.end > start:
                token.is_reasoning = True

    def note_piece(self, kind: str, length: int) -> None:
        # Adjacent pieces of one kind are merged, except for calls.
        if kind != self._last_kind or kind == "call":
            self._released.append([])
        self._last_kind = kind
        if kind == "text":
            self._shown += length
        for _ in range(self._count_shown() if kind == "text" else self._count_read()):
            self._released[-1].append(self._part(self._tokens.popleft()))

    def drain(self) -> list[list[Part]]:
        """Return, for each piece since the last call, the parts of the tokens released with it."""
        released, self._released, self._last_kind = self._released, [], ""
        return released

    def rest(self) -> list[Part]:
        """Return the parts of the tokens that were released with no piece, once the stream has ended."""
        return [self._part(self._tokens.popleft()) for _ in range(len(self._tokens))]

    def _count_shown(self) -> int:
        count = 0
        for number, token in enumerate(self._tokens, 1):
            if token.start >= self._jail.offset:
                break
            if self._part(token) == "text":
                count = number
        return count

    def _count_read(self) -> int:
        unread = (number for number, token in enumerate(self._tokens) if token.end > self._jail.offset)
        return next(unread, len(self._tokens))

    def _part(self, token: _Token) -> Part:
        if token.content_at is not None and token.content_at < self._shown:
            return "text"
        return "reasoning" if token.is_reasoning else "other"
