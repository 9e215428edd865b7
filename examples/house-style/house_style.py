"""A stage that spells words as the house does. A guards file turns it on:

[house-style]
stage = "house_style"
spellings = { color = "colour", center = "centre" }
"""

import re

from tailrace_runtime.stages import Hit, Output, Piece, Stage

WORD = re.compile(r"\w{1,64}")


class HouseStyle(Stage):
    def __init__(self, spellings: dict[str, str]) -> None:
        self._spellings = spellings
        # The content's last word waits here, since the next token may continue it.
        self._word = ""

    @property
    def held(self) -> int:
        return len(self._word)

    def feed(self, piece: Piece) -> list[Output]:
        kind, payload = piece
        if kind != "text":
            return [*self._release(len(self._word)), piece]
        self._word += payload
        unfinished = (word.start() for word in WORD.finditer(self._word) if word.end() == len(self._word))
        return self._release(next(unfinished, len(self._word)))

    def finish(self, reason: str) -> list[Output]:
        return self._release(len(self._word))

    def _release(self, length: int) -> list[Output]:
        text, self._word = self._word[:length], self._word[length:]
        hits = [Hit("redact") for word in WORD.findall(text) if word in self._spellings]
        return [("text", WORD.sub(lambda word: self._spellings.get(word[0], word[0]), text)), *hits]
