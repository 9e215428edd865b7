"""Tokenizes prompts in cached pieces, so that a conversation's next turn does not tokenize its history."""

import re
import sys
import threading
from array import array
from collections.abc import Iterator
from operator import itemgetter

from cachetools import LRUCache

from tailrace_gateway.prompting.budget import Budget
from tailrace_gateway.prompting.tokenizer import Tokenizer, release_free_memory
from tailrace_schemas.records.job import TokenIds

CACHE_BYTES = 32 << 20
MIN_PIECE_CHARS = 256
_ENTRY_BYTES = 256
_HUGE_CHARS = 1 << 20
# One call scans or tokenizes at most this many characters, so that it takes only a few milliseconds.
_SCAN_CHARS = 1 << 16
_INLINE_CHARS_FAST, _INLINE_CHARS_REFERENCE = 8192, 1024

_Key = tuple[str | None, str]


class TooManyTokens(Exception):
    """Tokenizing stopped early, because the text exceeds the token limit."""


class PieceCache:
    """An LRU cache. Keys include the tenant, so that timing does not reveal other tenants' prompts."""

    def __init__(self, max_bytes: int) -> None:
        # Each entry has its tokens and its size.
        self.entries: LRUCache[_Key, tuple[TokenIds, int]] = LRUCache(max_bytes, itemgetter(1))
        self._lock = threading.Lock()

    def get(self, key: _Key) -> "TokenIds | None":
        with self._lock:
            entry = self.entries.get(key)
        return entry[0] if entry else None

    def put(self, key: _Key, tokens: TokenIds) -> None:
        # The string's `getsizeof` would change once a tokenizer makes it cache its UTF-8 form.
        size = len(key[1]) * (1 if key[1].isascii() else 8) + sys.getsizeof(tokens) + _ENTRY_BYTES
        if size <= self.entries.maxsize // 2:
            with self._lock:
                self.entries[key] = tokens, size


class Encoder:
    def __init__(self, tokenizer: Tokenizer, max_tokens: int, cache_bytes: int = CACHE_BYTES) -> None:
        self.tokenizer, self.max_tokens = tokenizer, max_tokens
        self.cache = PieceCache(cache_bytes)
        cuts = tokenizer.cut_tokens
        self._cut = re.compile("|".join(map(re.escape, cuts))) if cuts else None
        self._inline_chars = _INLINE_CHARS_FAST if tokenizer.is_fast else _INLINE_CHARS_REFERENCE

    def encode(self, text: str, add_special_tokens: bool, tenant: str | None, budget: Budget) -> TokenIds:
        """Return the token ids in a new array, which the caller may modify."""
        if len(text) > _HUGE_CHARS:
            budget.need_thread()
        tokens = array("I", self.tokenizer.framing.opening if add_special_tokens else ())
        for piece in self._pieces(text, budget):
            tokens += self._encode_piece(piece, tenant, self.max_tokens - len(tokens), budget)
            if len(tokens) > self.max_tokens:
                raise TooManyTokens
        if add_special_tokens:
            tokens += self.tokenizer.framing.closing
        return tokens

    def _pieces(self, text: str, budget: Budget) -> Iterator[str]:
        """Split the text. A cut depends only on the text up to it, so equal prefixes give equal pieces."""
        start, position = 0, MIN_PIECE_CHARS
        while self._cut and position < len(text):
            budget.check()
            if found := self._cut.search(text, position, position + _SCAN_CHARS):
                yield text[start : found.start()]
                start, position = found.start(), found.start() + MIN_PIECE_CHARS
            else:
                position += _SCAN_CHARS - MIN_PIECE_CHARS  # A token may lie across the window's end.
        yield text[start:]

    def _encode_piece(self, piece: str, tenant: str | None, tokens_left: int, budget: Budget) -> TokenIds:
        if len(piece) < MIN_PIECE_CHARS:
            return self.tokenizer.encode(piece)
        tokens = self.cache.get((tenant, piece))
        if tokens is None:
            if len(piece) > self._inline_chars:
                budget.need_thread()
            self._check_length(piece, tokens_left, budget)
            tokens = self.tokenizer.encode(piece)
            self.cache.put((tenant, piece), tokens)
            if len(piece) > _HUGE_CHARS:
                release_free_memory()
        return tokens

    def _check_length(self, piece: str, tokens_left: int, budget: Budget) -> None:
        """Estimate a huge piece's tokens slice by slice, and raise as soon as there are too many."""
        if len(piece) <= 4 * max(tokens_left, _SCAN_CHARS):
            return
        for start in range(0, len(piece), _SCAN_CHARS):
            budget.check()
            tokens_left -= len(self.tokenizer.encode(piece[start : start + _SCAN_CHARS]))
            if tokens_left < 0:
                raise TooManyTokens
