"""Turns a stream's tokens into pieces of text that add up to the tokenizer's own decoding."""

import codecs

from tailrace_pipeline.text.vocabulary import Vocabulary

REPLACEMENT = "\ufffd"
MAX_UNFINISHED_TOKENS = 16


class TableDetokenizer:
    """Decodes byte-level and SentencePiece vocabularies, where a token's bytes need no context."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._strips = vocabulary.strips
        self.unfinished = b""

    @property
    def idle(self) -> bool:
        """Return whether the next token's text is simply its entry in `Vocabulary.texts`, if any."""
        return not (self.unfinished or self._strips)

    def add(self, token_id: int) -> str:
        vocabulary = self._vocabulary
        data = vocabulary.token_bytes(token_id)
        if not data:
            return ""
        if self.idle and token_id not in vocabulary.special_ids and token_id not in vocabulary.eos_token_ids:
            try:
                text = vocabulary.texts[token_id] = data.decode()
                return text
            except UnicodeDecodeError:
                pass
        if self._strips == "marks":
            data = vocabulary.piece(token_id).replace(vocabulary.space, "").encode()
        elif self._strips:
            data = data.removeprefix(b" ")
        self._strips = None
        return self._decode(self.unfinished + data, final=False)

    def flush(self) -> str:
        return self._decode(self.unfinished, final=True)

    def _decode(self, data: bytes, final: bool) -> str:
        # Byte fallback replaces each invalid byte, and byte-level decoding replaces each invalid sequence.
        per_byte = self._vocabulary.byte_fallback
        text, used = codecs.utf_8_decode(data, "surrogateescape" if per_byte else "replace", final)
        self.unfinished = data[used:]
        return text.translate(_STRAY_BYTES) if per_byte else text


_STRAY_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), REPLACEMENT)


class WindowDetokenizer:
    """Supports any other decoder, by decoding new tokens after the last ones and taking the added text."""

    idle = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._context: list[str] = []
        self._new: list[str] = []

    @property
    def unfinished(self) -> bytes:
        return "".join(self._new).encode()

    def add(self, token_id: int) -> str:
        if piece := self._vocabulary.piece(token_id):
            self._new.append(piece)
        return self._added(final=len(self._new) >= MAX_UNFINISHED_TOKENS)

    def flush(self) -> str:
        return self._added(final=True)

    def _added(self, final: bool) -> str:
        if not self._new:
            return ""
        decode = self._vocabulary.decode
        text = decode(self._context + self._new)[len(decode(self._context)) :]
        if text.endswith(REPLACEMENT) and not final:
            return ""
        self._context, self._new = self._new, []
        return text


def detokenizer(vocabulary: Vocabulary) -> TableDetokenizer | WindowDetokenizer:
    return WindowDetokenizer(vocabulary) if vocabulary.scheme == "other" else TableDetokenizer(vocabulary)
