"""Small tokenizers, trained here, laid out like those of the major model families."""

import json
import random
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]"]
FRAGMENTS = [
    *["the", "quick", "brown", "fox", "it's", "I'LL", "we've", "HTTPServer", "naïve", "e\u0301"],
    *["\u212b", "ſ", "Привет", "你好", "世界", "こんにちは", "안녕", "🌍", "▁", "½", "٣"],
    *["1", "23", "4567", " ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\x00", "\x85"],
    *[".", ",", "!?", "/", "_", "<", ">", "<|", "|>", "<|im_", "{", '"', "<think>", "<mask>", "[INST]x"],
    # Regular expression engines disagree over this former space and this recent digit.
    *["\u180e", "\U00011de0"],
]
_GPT4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def random_text(rng, fragments):
    return "".join(rng.choices(FRAGMENTS + SPECIALS, k=fragments))


def _byte_level(pre_tokenizer, normalizer=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, trainers.BpeTrainer, {"initial_alphabet": pre.ByteLevel.alphabet()}


def _split_bytes(normalizer=None, pattern=_GPT4):
    steps = [pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]
    return _byte_level(pre.Sequence(steps), normalizer)


def _sentencepiece(normalizer, pre_tokenizer):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer, trainers.BpeTrainer, {"limit_alphabet": 50, "max_token_length": 8}


def _unigram():
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer, trainers.UnigramTrainer, {"unk_token": "<unk>"}


_UNDERLINE = normalizers.Replace(" ", "▁")
FAMILIES = {
    "gpt2": lambda: _byte_level(pre.ByteLevel(add_prefix_space=False)),
    "prefix_space": lambda: _byte_level(pre.ByteLevel(add_prefix_space=True)),
    "smollm": lambda: _byte_level(pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)])),
    "llama3": _split_bytes,
    "qwen": lambda: _split_bytes(normalizers.NFC()),
    "own_pattern": lambda: _split_bytes(pattern=r" ?\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"),
    "llama2": lambda: _sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), _UNDERLINE]), None),
    "mistral": lambda: _sentencepiece(None, pre.Metaspace(prepend_scheme="first", split=False)),
    "gemma": lambda: _sentencepiece(_UNDERLINE, pre.Split(" ", "merged_with_previous")),
    "t5": _unigram,
}


@cache
def trained(family, awkward=False):
    """The text of a tokenizer.json. With `awkward`, added tokens strip spaces and overlap one another."""
    tokenizer, trainer, options = FAMILIES[family]()
    rng = random.Random(0)
    corpus = ["".join(rng.choices(FRAGMENTS, k=12)) for _ in range(500)]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)] if "limit_alphabet" in options else []
    specials = SPECIALS + byte_tokens
    tokenizer.train_from_iterator(
        corpus, trainer(vocab_size=700, special_tokens=specials, show_progress=False, **options)
    )
    # Byte tokens belong to the model's vocabulary, not to the added tokens.
    layout = json.loads(tokenizer.to_str())
    layout["added_tokens"] = layout["added_tokens"][: len(SPECIALS)]
    tokenizer = Tokenizer.from_str(json.dumps(layout))
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    if awkward:
        tokenizer.add_special_tokens(
            [
                AddedToken("<mask>", lstrip=True, normalized=False),
                AddedToken("<|im_end|>", rstrip=True, normalized=False),
                AddedToken("fox", single_word=True, normalized=False),
                AddedToken(".[IN", normalized=False),
                AddedToken("</s>", normalized=True),
            ]
        )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return tokenizer.to_str()
