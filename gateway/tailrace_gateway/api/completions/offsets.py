"""Finds where each token begins in a completion's text, for `text_offset`."""

import codecs
import re
from unicodedata import normalize

from tailrace_gateway.types import GenerationRequest

REPLACEMENT = "\ufffd"
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary spells these bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256))


def partial_tokens(generation: GenerationRequest) -> dict[str, str]:
    """Return the bytes, in hex, of the prompts' tokens that may hold part of a character.

    The events give only a prompt token's text, in which such bytes are replaced.
    """
    ids, found = sorted(set().union(*generation.prompts)), {}
    for token_id, spelling in zip(ids, generation.model.prompter.token_strings(ids), strict=True):
        byte = _BYTE_TOKEN.fullmatch(spelling)
        data = (
            bytes.fromhex(byte[1]) if byte else spelling.translate(_UNPRINTABLE).encode("latin-1", "ignore")
        )
        if REPLACEMENT in data.decode(errors="replace"):
            found[str(token_id)] = data.hex()
    return found


class TextOffsets:
    """Follows one choice's tokens through the text that its client gets.

    Adding up the tokens' lengths would drift: a character may take several tokens, a start token or a leading
    space may be missing from the text, and a stop string cuts it short.
    """

    def __init__(self, start: int = 0, *, has_gaps: bool = False) -> None:
        """With `has_gaps`, some text has no tokens, since a guard has written it."""
        self._has_gaps = has_gaps
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # `_text` holds the text from offset `_start` on. The latest token begins at `_position` in it.
        self._text, self._start, self._position = "", start, 0
        self._latest = ""

    def add_text(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._start, self._position = self._start + self._position, 0

    def add_token(self, data: bytes) -> int:
        """Return the token's offset. The text before the token must have been added."""
        if data and not 0x80 <= data[0] < 0xC0:
            # This token begins a new character, so flush any incomplete one before it.
            self._latest += self._decoder.decode(b"", final=True)
        self._position = (
            self._end_of(self._latest) or self._end_of(self._latest.removeprefix(" ")) or self._position
        )
        self._latest = self._decoder.decode(data)
        if self._has_gaps:
            self._position = max(self._text.find(self._latest, self._position), self._position)
        return self._start + self._position

    def _end_of(self, token: str) -> int | None:
        """Return where the token ends, or None if the text does not continue with it."""
        text, position = self._text, self._position
        if text.startswith(token, position):
            return position + len(token)
        # A tokenizer may have normalized the prompt, which is echoed as it was sent.
        rest = normalize("NFKD", token)
        while rest and position < len(text):
            if rest.startswith(character := normalize("NFKD", text[position])):
                rest = rest[len(character) :]
            elif character != REPLACEMENT or position > self._position + 3:
                # Some decoders replace each of the up to three bytes of a broken character.
                return None
            position += 1
        return position
