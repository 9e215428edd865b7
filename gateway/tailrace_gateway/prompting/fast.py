"""Loads `fastokens`, and checks it against the reference tokenizer."""

import logging
import os
import random
import re
from collections.abc import Iterator
from typing import Any

import orjson

log = logging.getLogger(__name__)

# By default `fastokens` spreads one prompt over every core, which would slow down running streams.
os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
os.environ.setdefault("RAYON_NUM_THREADS", "1")

_CHECK_FRAGMENTS = (
    *["the", "Quick", "HTTPServer", "it's", "I'LL", "naïve", "e\u0301", "\u212b", "Привет"],
    *["你好", "こんにちは", "안녕", "สวัสดี", "مرحبا", "👩‍🔬", "▁", "½", "٣"],
    *("7", "2048", "1234567", " ", " ", "    ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\x00"),
    *(".", ",", "?!", "//", "_", "<", "|>", '{"', ");", "\u180e", "\U00011de0", "\U0010fffd"),
)
_BYTE_LEVEL_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# This merges `Digits` into that pattern: a digit ends the text before it. PCRE2 lacks the newest digits.
_DIGIT = r"\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}"
_DIGITS_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|[#]| ?[^\s\p{L}#]+|\s+(?![^\s#])|\s+".replace(
    "#", _DIGIT
)
_EXACT_SPACES = {r"\s": r"\p{White_Space}", r"\S": r"\P{White_Space}"}


def load_fast_tokenizer(
    tokenizer_json: str, reference: Any, added: list[Any], normalizes: bool
) -> Any | None:
    """Load `fastokens`. Return None if it is missing, rejects the tokenizer or disagrees with `reference`."""
    try:
        import fastokens  # It has no wheels for some platforms.

        if normalizes and any(token.normalized for token in added):
            raise ValueError("it matches normalized added tokens differently")
        for variant in _variants(tokenizer_json, reference):
            fast = fastokens.Tokenizer.from_json_str(variant)
            fast.no_truncation()
            fast.no_padding()
            if all(_agree(fast, reference, text) for text in _check_texts(reference, added)):
                return fast
        raise ValueError("it disagrees with the reference")
    except (ImportError, ValueError) as error:
        log.info("Prompts use the slower reference tokenizer, not fastokens: %s", error)
        return None


def _agree(fast: Any, reference: Any, text: str) -> bool:
    ids = reference.encode(text, add_special_tokens=False).ids
    same_text = all(fast.decode(ids, skip) == reference.decode(ids, skip) for skip in (False, True))
    return same_text and fast.encode(text).ids == ids


def _check_texts(reference: Any, added: list[Any]) -> Iterator[str]:
    """Yield random mixtures of tricky fragments, vocabulary words and every kind of added token."""
    rng = random.Random(0)
    kinds = {(t.lstrip, t.rstrip, t.single_word, t.normalized, t.special): t.content for t in added}
    fragments = [*_CHECK_FRAGMENTS, *kinds.values(), *kinds.values()]
    ids = range(reference.get_vocab_size(with_added_tokens=False))
    for _ in range(200):
        yield "".join(rng.choices(fragments, k=16))
        yield reference.decode(rng.choices(ids, k=8))


def _variants(tokenizer_json: str, reference: Any) -> Iterator[str]:
    """Yield equivalent versions of tokenizer.json that suit `fastokens`, fastest first.

    `fastokens` has scanners for some well-known patterns, which must stay unchanged. Other `Split` patterns
    go to PCRE2, whose `\\s` also matches U+180E. The pattern built into `ByteLevel` is much slower.
    """
    original = reference.pre_tokenizer
    if original is None:
        yield tokenizer_json
        return
    layout = orjson.loads(original.__getstate__())
    steps = layout.get("pretokenizers", [layout])
    match steps:
        case [*before, {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False} as byte_level]:
            to_bytes = byte_level | {"use_regex": False}
            if before == [{"type": "Digits", "individual_digits": True}]:
                yield _with_steps(tokenizer_json, [_split(_DIGITS_PATTERN), to_bytes])
            yield _with_steps(tokenizer_json, [*before, _split(_BYTE_LEVEL_PATTERN), to_bytes])
        case _:
            yield tokenizer_json
            if any(step["type"] == "Split" for step in steps):
                yield _with_steps(tokenizer_json, steps)


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _with_steps(tokenizer_json: str, steps: list[dict[str, Any]]) -> str:
    for step in steps:
        if pattern := step.get("pattern", {}).get("Regex"):
            exact = re.sub(r"\\.", lambda found: _EXACT_SPACES.get(found[0], found[0]), pattern)
            step["pattern"] = {"Regex": exact}
    layout = {"type": "Sequence", "pretokenizers": steps}
    return orjson.dumps(orjson.loads(tokenizer_json) | {"pre_tokenizer": layout}).decode()
