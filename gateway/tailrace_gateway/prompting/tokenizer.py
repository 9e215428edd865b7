"""A model's tokenizer. It uses `fastokens` if that agrees with the reference library, `tokenizers`."""

import ctypes
import os
import re
import sys
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import orjson
import tokenizers

from tailrace_gateway.prompting.budget import Budget
from tailrace_gateway.prompting.fast import load_fast_tokenizer
from tailrace_gateway.prompting.framing import Framing
from tailrace_runtime.encoding.json_values import well_formed
from tailrace_schemas.records.job import TokenIds

# By default `tokenizers` starts a thread for every core, although each batch here has only one text.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# `BREAK` forces a token boundary and yields no token. A client's text cannot contain such lone surrogates.
BREAK = "\udfde\udfdf"
_MAX_CUT_TOKENS = 16
_DECODE_STEP = 2048
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")


class Untokenizable(Exception):
    """The tokenizer library failed on this text."""


class Tokenizer:
    """Keeps only one of the two libraries' tokenizers loaded. Both release the GIL while they encode."""

    def __init__(self, tokenizer_json: str, sample_prompt: str) -> None:
        reference = tokenizers.Tokenizer.from_str(tokenizer_json)
        reference.no_truncation()
        reference.no_padding()
        added = list(reference.get_added_tokens_decoder().values())
        self.added_tokens: list[str] = [token.content for token in added]
        normalizes = _normalizes(reference)
        # A prompt may be cut before these tokens, and its pieces still give the same ids as the whole.
        self.cut_tokens = _cut_tokens(added, normalizes, sample_prompt)
        self.framing = Framing(reference)
        fast = load_fast_tokenizer(tokenizer_json, reference, added, normalizes)
        self.is_fast = fast is not None
        self._library = reference if fast is None else fast

    def encode(self, text: str) -> TokenIds:
        first, *others = map(well_formed, text.split(BREAK))
        try:
            tokens = self._encode(first)
            for other in others:
                tokens += self._encode_in_mid_line(other)
            return tokens
        except Exception as error:  # `tokenizers` raises no narrower type.
            raise Untokenizable(str(error)) from None

    def _encode_in_mid_line(self, text: str) -> TokenIds:
        """Encode text after a dummy line, because SentencePiece adds a space at the start of its input."""
        lead, tokens = self._encode("a\n"), self._encode("a\n" + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self._encode(text)

    def _encode(self, text: str) -> TokenIds:
        if self.is_fast:
            tokens = array("I", self._library.encode_batch_flat([text])[0])
            if sys.byteorder == "big":
                tokens.byteswap()
            return tokens
        # The plain `encode` of `tokenizers` holds the GIL, but the batch version does not.
        return array("I", self._library.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def decode(self, ids: Sequence[int], budget: Budget) -> str:
        """Decode in steps, because decoding holds the GIL. Ids that have no token produce no text."""

        def text(start: int, end: int) -> str:
            # The array raises `OverflowError` for an impossible id, which `fastokens` would skip.
            return str(self._library.decode(array("I", ids[start:end]).tolist(), skip_special_tokens=False))

        pieces, start = [], 0
        while start < len(ids):
            end = start + _DECODE_STEP
            # A step ends on a token of whole characters, which the next step repeats as its context.
            while end < len(ids) and not self._stands_alone(ids[end - 1], text(end - 1, end)):
                budget.check()
                end += 1
            context = max(start - 1, 0)
            pieces.append(text(context, end)[len(text(context, start)) :])
            start = end
            budget.check()
        return "".join(pieces)

    def _stands_alone(self, token_id: int, text: str) -> bool:
        return bool(text) and "\ufffd" not in text and not _BYTE_TOKEN.fullmatch(self.token(token_id))

    def token(self, token_id: int) -> str:
        return self._library.id_to_token(token_id) or ""


def release_free_memory() -> None:
    """Return freed memory to the OS. glibc keeps tens of MB after a tokenizer loads or reads a huge text."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def _normalizes(reference: Any) -> bool:
    normalizer = reference.normalizer
    return normalizer is not None and orjson.loads(normalizer.__getstate__()).get("normalizers") != []


def _cut_tokens(added: list[Any], normalizes: bool, sample_prompt: str) -> list[str]:
    """Return the added tokens that the template writes and that match wherever their text appears.

    A tokenizer extracts added tokens first and encodes the text between them separately, so a cut just before
    such a token changes nothing. Cutting before it, and not after, also keeps the following text from being
    treated as the start of the prompt, where SentencePiece adds a space.
    """

    def always_matches(token: Any) -> bool:
        text = token.content
        if token.lstrip or token.single_word or (token.normalized and normalizes):
            return False
        # An earlier token may swallow white space, or look for the end of a word.
        if not re.match(r"[<\[]", text):
            return False
        return not any(_can_overlap(text, other.content) for other in added)

    used = sorted(
        (t for t in added if t.content in sample_prompt), key=lambda t: sample_prompt.find(t.content)
    )
    return [token.content for token in used[:_MAX_CUT_TOKENS] if always_matches(token)]


def _can_overlap(one: str, other: str) -> bool:
    if one != other and (one in other or other in one):
        return True
    sizes = range(1, min(len(one), len(other)))
    return any(one.endswith(other[:size]) or other.endswith(one[:size]) for size in sizes)
