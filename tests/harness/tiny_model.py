"""A model folder for the `script` engine, so small that a process loads it in no time."""

import json
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tailrace_agents.backends.script import FILLER
from tests.harness.models import SCRIPT_CONTEXT, TAGS


def make_tokenizer():
    """Each word of the filler text is about one token, and any other text has a token for each byte."""
    pieces, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), []
    for word in sorted({*re.findall(r"\w+", FILLER + FILLER.lower())}):
        spelling = f"Ġ{word}"
        for length in range(2, len(spelling) + 1):
            if spelling[:length] not in pieces:
                pieces.append(spelling[:length])
                merges.append((spelling[: length - 1], spelling[length - 1]))
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(TAGS)
    return tokenizer


def write_model(folder, tokenizer):
    template = (Path(__file__).with_name("script_model.jinja")).read_text()
    config = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": SCRIPT_CONTEXT}
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|im_end|>", "chat_template": template})
    )
    return folder
