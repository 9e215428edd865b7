"""Makes a tokenizer.json for a model that has none, since gateways and pipelines run no model's code."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from tailrace_agents.model_files.folders import ModelSource, first_line
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.extras import install_command
from tailrace_runtime.service.settings import EngineSettings

TEKKEN = "tekken.json"
_VOCABULARIES = ("*.model", "*.tiktoken", "vocab.*", "merges.txt", TEKKEN, "added_tokens.json")
# A conversion that tokenizes this text differently from the original is refused.
_SAMPLE = "Hello, World's 1234567 tides!  潮汐 Ébb\n\n\tdef f(x):\r\n    return x**2  # 🌊 camelCase"


def convert_tokenizer(settings: EngineSettings, config: dict[str, Any]) -> tuple[Tokenizer, dict[str, Any]]:
    """Return the tokenizer and its named special tokens. `config` is its tokenizer_config.json."""
    source = ModelSource.of_tokenizer(settings)
    folder = source.fetch([*_VOCABULARIES, *(["*.py"] if settings.trust_remote_code else [])])
    advice = "name a model or folder that has one with --tokenizer"
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        # While Hugging Face fails, its client silently gives whatever part of a model is cached.
        doubt = ", or Hugging Face is out of reach and it is not in the cache" if source.is_on_hub else ""
        raise UserError(f"{source.name} has no tokenizer.json{doubt}: {advice}.")
    if importlib.util.find_spec("transformers") is None:
        install = install_command("tokenizers")
        raise UserError(f"{source.name} has no tokenizer.json: run `{install}` to convert it, or {advice}.")
    if "auto_map" in config and not settings.trust_remote_code and not (folder / TEKKEN).exists():
        raise UserError(f"The tokenizer of {source.name} is a program, and needs --trust-remote-code.")
    try:
        return _from_tekken(folder) if (folder / TEKKEN).exists() else _from_class(folder, settings)
    except Exception as error:
        reason = first_line(error)
        raise UserError(f"Cannot convert the tokenizer of {source.name} ({reason}): {advice}.") from None


def wants_tekken(settings: EngineSettings) -> bool:
    """Return whether to prefer tekken.json to tokenizer.json. Older Mistral models have only the latter."""
    is_mistral = settings.tokenizer_mode == "mistral"
    return is_mistral and (ModelSource.of_tokenizer(settings).fetch([TEKKEN]) / TEKKEN).exists()


def tekken_template(source: ModelSource) -> str | None:
    """Return a template that renders what Mistral's own library does for this tokenizer version."""
    if not (path := source.fetch([TEKKEN]) / TEKKEN).exists():
        return None
    try:
        from mistral_common.integrations.chat_templates.chat_templates import (
            convert_tokenizer_to_chat_template,
        )

        return str(convert_tokenizer_to_chat_template(path))
    except ImportError:
        install = install_command("tokenizers")
        raise UserError(f"{source.name} has no chat template: run `{install}` to derive one.") from None
    except Exception as error:
        raise UserError(f"Cannot derive a chat template from {path}: {first_line(error)}.") from None


def _from_tekken(folder: Path) -> tuple[Tokenizer, dict[str, Any]]:
    from transformers.integrations.mistral import convert_tekken_tokenizer

    loaded = convert_tekken_tokenizer(str(folder / TEKKEN), chat_template="")
    tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    _begin_with(tokenizer, loaded.bos_token_id)
    return tokenizer, loaded.special_tokens_map


def _from_class(folder: Path, settings: EngineSettings) -> tuple[Tokenizer, dict[str, Any]]:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    if hasattr(loaded, "backend_tokenizer"):
        # Go through JSON, because a tokenizer with parts written in Python cannot be published.
        return Tokenizer.from_str(loaded.backend_tokenizer.to_str()), loaded.special_tokens_map
    tokenizer = _from_python(loaded, folder)
    added = sorted(loaded.added_tokens_decoder.items())
    tokenizer.add_tokens(
        [AddedToken(token.content, special=token.special, normalized=False) for _, token in added]
    )
    plain = loaded.encode(_SAMPLE, add_special_tokens=False)
    if loaded.encode(_SAMPLE) == [loaded.bos_token_id, *plain]:
        _begin_with(tokenizer, loaded.bos_token_id)
    same_ids = all(tokenizer.token_to_id(token.content) == token_id for token_id, token in added)
    if not same_ids or tokenizer.encode(_SAMPLE, add_special_tokens=False).ids != plain:
        raise ValueError("the result gives other ids than the model's own code")
    return tokenizer, loaded.special_tokens_map


def _from_python(loaded: Any, folder: Path) -> Tokenizer:
    """Convert a Python tokenizer class, which wraps either tiktoken, as Kimi's does, or SentencePiece."""
    import tiktoken
    from transformers import LlamaTokenizer
    from transformers.integrations.tiktoken import convert_tiktoken_to_fast

    encoding = next((part for part in vars(loaded).values() if isinstance(part, tiktoken.Encoding)), None)
    if encoding is None:
        return Tokenizer.from_str(LlamaTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
    with tempfile.TemporaryDirectory() as scratch:
        convert_tiktoken_to_fast(encoding, scratch)
        return Tokenizer.from_file(str(Path(scratch, "tokenizer.json")))


def _begin_with(tokenizer: Tokenizer, token_id: int) -> None:
    token = tokenizer.id_to_token(token_id)
    tokenizer.post_processor = processors.TemplateProcessing(
        [token, "$A"], special_tokens=[(token, token_id)]
    )
