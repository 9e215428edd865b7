"""A model folder for the `script` engine, so small that a simulated process loads it in no time."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.harness.models import TAGS
from tests.system.faults.scripts import WORDS


def make_tokenizer():
    """Each of `WORDS` is about one token, and any other text has a token for each byte."""
    pieces, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), []
    for word in sorted(set(WORDS)):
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
    template = (Path(__file__).parents[1] / "harness/script_model.jinja").read_text()
    config = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 4096}
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": template}))
    return folder
