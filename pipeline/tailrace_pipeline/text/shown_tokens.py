"""Decides which tokens a client may see in logprobs and token ids, when stages can change the text.

It compares what went into the stages with what came out. A token is shown only once its text has come out
unchanged, so no stage has to know about tokens.
"""

from collections import deque
from dataclasses import dataclass, field

from tailrace_runtime.stages import Piece
from tailrace_runtime.stages.interface import TEXT_KINDS
from tailrace_schemas.records.clean import Part


@dataclass(slots=True)
class _Input:
    """A piece that went into the stages."""

    kind: str
    undecided: str
    tokens: list["_Token"] = field(default_factory=list)
    is_changed: bool = False


@dataclass(slots=True)
class _Token:
    # These of its bytes have not been found in a piece. A token that keeps any has written other text too.
    missing: bytes
    part: Part = "other"
    pieces: list[_Input] = field(default_factory=list)

    @property
    def shown_part(self) -> Part | None:
        return None if self.missing or any(piece.is_changed for piece in self.pieces) else self.part


def _text_of(piece: Piece) -> str:
    kind, payload = piece
    return str(payload) if kind in TEXT_KINDS else "\0" if kind == "call" else ""


def _common_length(one: str, other: str) -> int:
    differences = (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))


class ShownTokens:
    """This has the `drain` and `rest` of an `Attribution`, for the pieces that leave the stages."""

    def __init__(self) -> None:
        self._unattributed: deque[_Token] = deque()
        # The last piece has ended within this token, as it does before half a character.
        self._continued: list[_Token] = []
        self._inputs: deque[_Input] = deque()
        self._decided: list[_Input] = []
        self._released: list[list[Part | None]] = []

    def add_token(self, data: bytes) -> None:
        self._unattributed.append(_Token(data))

    def add_input(self, pieces: list[Piece], parts_by_piece: list[list[Part]]) -> None:
        for piece, parts in zip(pieces, parts_by_piece, strict=True):
            entered = _Input(piece[0], _text_of(piece), self._continued)
            for part in parts:
                entered.tokens.append(token := self._unattributed.popleft())
                token.part = part
            rest = entered.undecided.encode()
            self._continued = []
            for token in entered.tokens:
                if token.missing in rest:
                    rest, token.missing = rest[rest.index(token.missing) + len(token.missing) :], b""
                elif rest and token is entered.tokens[-1] and token.missing.startswith(rest):
                    token.missing, self._continued = token.missing[len(rest) :], [entered.tokens.pop()]
                token.pieces.append(entered)
            self._inputs.append(entered)

    def add_output(self, pieces: list[Piece], held: int) -> None:
        entered = "".join(one.undecided for one in self._inputs)
        decided, left = entered[: max(len(entered) - held, 0)], "".join(map(_text_of, pieces))
        same_start = _common_length(decided, left)
        same_end = _common_length(decided[same_start:][::-1], left[same_start:][::-1])
        self._decide(same_start, is_changed=False)
        self._decide(len(decided) - same_start - same_end, is_changed=True)
        self._decide(same_end, is_changed=False)
        for number, (kind, _) in enumerate(pieces):
            # Tokens go with the last piece of their kind, so that none is ahead of its text.
            is_last = all(later != kind for later, _ in pieces[number + 1 :])
            own = [place for place, one in enumerate(self._decided, 1) if one.kind == kind and is_last]
            self._released.append(self._pop(max(own, default=0)))

    def drain(self) -> list[list[Part | None]]:
        released, self._released = self._released, []
        return released

    def rest(self) -> list[Part | None]:
        return self._pop(len(self._decided))

    def _decide(self, length: int, *, is_changed: bool) -> None:
        while self._inputs and (length or not self._inputs[0].undecided):
            first = self._inputs[0]
            first.is_changed |= is_changed
            length, first.undecided = max(length - len(first.undecided), 0), first.undecided[length:]
            if not first.undecided:
                self._decided.append(self._inputs.popleft())

    def _pop(self, count: int) -> list[Part | None]:
        parts = [token.shown_part for one in self._decided[:count] for token in one.tokens]
        del self._decided[:count]
        return parts
