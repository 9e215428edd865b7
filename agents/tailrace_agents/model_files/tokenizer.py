"""A tokenizer.json that encodes as transformers' AutoTokenizer does, without importing transformers."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from tailrace_agents.model_files.conversion import convert_tokenizer, wants_tekken
from tailrace_agents.model_files.folders import first_line, read_json
from tailrace_runtime.encoding.text import read_text
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in config:
        return config
    # Older checkpoints keep their special tokens in a file of their own.
    return config | read_json(folder / "special_tokens_map.json")


def special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Return the `*_token` variables that transformers gives a chat template."""
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    return {key: text for key, value in named.items() if (text := _content(value))}


def load_tokenizer(
    folder: Path, config: dict[str, Any], model_type: str | None, settings: EngineSettings
) -> tuple[Tokenizer, dict[str, str]]:
    path = folder / "tokenizer.json"
    if path.exists() and not wants_tekken(settings):
        text = read_text(path)
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # `tokenizers` raises plain Exception.
            raise UserError(f"{path} is not a valid tokenizer: {first_line(error)}.") from None
        named = special_tokens(config)
        if model_type in (None, "llama", "gpt2"):
            _apply_class(tokenizer, config)
        _add_tokens(tokenizer, config, named)
    else:
        tokenizer, named_by_class = convert_tokenizer(settings, config)
        named = special_tokens(named_by_class)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, named


def _content(token: Any) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _apply_class(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    """Replace the file's way of splitting text, as transformers does for two tokenizer classes."""
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    if name == "GPT2Tokenizer":
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
            add_prefix_space=bool(config.get("add_prefix_space"))
        )
    elif name == "LlamaTokenizer" and getattr(tokenizer.model, "byte_fallback", False):
        tokenizer.model.unk_token = None
        prefixed = config.get("add_prefix_space") is not False
        scheme = ("always" if config.get("legacy") else "first") if prefixed else "never"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefixed else steps)


def _add_tokens(tokenizer: Tokenizer, config: dict[str, Any], named: dict[str, str]) -> None:
    """Apply tokenizer_config.json, which may add tokens to tokenizer.json and change their flags."""
    listed = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
    known = {token.content: repr(token) for token in tokenizer.get_added_tokens_decoder().values()}
    tokens = [
        AddedToken(entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry})
        for _, entry in listed
    ]
    tokenizer.add_tokens([token for token in tokens if known.get(token.content) != repr(token)])

    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    texts = [*named.values(), *(map(_content, extra) if isinstance(extra, list) else ())]
    present = {*known, *(token.content for token in tokens)}
    tokenizer.add_special_tokens([text for text in dict.fromkeys(texts) if text and text not in present])
